"""What a training process prints: only its end is kept, so that it cannot fill the disk."""

import contextlib
import os
from pathlib import Path

KEPT_BYTES = 200_000
MOST_BYTES = 2**24
CUT = b"[Earlier output was dropped.]\n"


def tail(path: Path, size: int = KEPT_BYTES) -> str:
    """Return the last `size` bytes of a file as text, or an empty string if it does not exist."""
    return _end_of(path, size).decode(errors="replace") if path.exists() else ""


def cap(path: Path) -> None:
    """Cut a long log down to its end. Its writers go on from there, since they append."""
    with contextlib.suppress(OSError):
        if path.stat().st_size > MOST_BYTES:
            end = _end_of(path, KEPT_BYTES)
            os.truncate(path, 0)
            with path.open("ab") as file:
                file.write(CUT + end)


def _end_of(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size)
