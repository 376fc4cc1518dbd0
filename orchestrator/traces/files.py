"""Tells traces from other files, and finds those that a path stands for."""

import gzip
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, cast

from orchestrator.errors import InputError
from orchestrator.spec.note import Note

MAX_FILES = 1024
_HEAD_BYTES = 1 << 18
_SMALLEST_BYTES = 100
_DEEPEST = 3
_DATA_SUFFIXES = (".csv", ".json", ".parquet", ".log", ".out")
_LOOKS_LIKE_A_TRACE = re.compile(
    rb'"traceEvents"\s*:|"deviceProperties"\s*:|\A(\xef\xbb\xbf)?\s*\[\s*\{[^\[\]]*?"ph"\s*:'
)
_TENSORBOARDS_NAME = re.compile(r"(?P<worker>.+)\.(?P<time>\d+)\.pt\.trace\.json(\.gz)?")


def unzipped(file: IO[bytes]) -> IO[bytes]:
    """Return a reader of a file's content, which undoes gzip whatever the file's name says."""
    is_zipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_zipped else file


def is_trace(path: Path) -> bool:
    """Return whether a file is meant as a trace, by its first bytes or else its name. It may still be damaged."""
    if not path.is_file():  # Reading from a pipe would take its data away.
        return False
    if path.name.endswith((".trace.json", ".trace.json.gz")):
        return True
    try:
        with path.open("rb") as file:
            return bool(_LOOKS_LIKE_A_TRACE.search(unzipped(file).read(_HEAD_BYTES)))
    except (OSError, EOFError, zlib.error):
        return path.name.endswith(".json.gz")


def trace_files(sources: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Return the traces that these files and folders hold, or an empty list if they hold none."""
    found = {source: _traces_at(Path(source).expanduser()) for source in sources}
    others = [source for source, traces in found.items() if not traces]
    if len(others) == len(found):
        return []
    if others and not os.path.exists(os.path.expanduser(others[0])):  # noqa: PTH110, PTH111
        raise InputError(f"{others[0]}: no such file or folder. Check the path.")
    if others:
        raise InputError(f"{others[0]}: not a profiler trace, as the other sources are. Give one trace for each rank.")
    return list({path.resolve(): path for traces in found.values() for path in traces}.values())


def latest_capture(paths: Sequence[Path]) -> tuple[list[Path], list[Note]]:
    """Keep the last file of each worker, where TensorBoard's handler wrote one for each cycle of the profiler."""
    latest: dict[object, tuple[int, Path]] = {}
    for path in paths:
        named = _TENSORBOARDS_NAME.fullmatch(path.name)
        worker = (path.parent, named["worker"]) if named else path
        written = (int(named["time"]) if named else 0, path)
        latest[worker] = max(latest.get(worker, written), written)
    kept = [path for _, path in latest.values()]
    if len(kept) > MAX_FILES:
        raise InputError(f"{kept[0].parent}: too many traces: {len(kept):,}. Give at most {MAX_FILES:,} ranks.")
    if len(kept) == len(paths):
        return kept, []
    return kept, [Note("trace.earlier_cycles", left_out=len(paths) - len(kept), example=kept[0].name)]


def _traces_at(path: Path) -> list[Path]:
    """Return the file itself, or the traces of a folder. Only a folder with no other data is searched further down."""
    if not path.is_dir():
        return [path] if is_trace(path) or (path.name.endswith(".json.gz") and os.path.isfile(path)) else []  # noqa: PTH113
    for depth in range(_DEEPEST):
        entries = [entry for entry in sorted(path.glob("*/" * depth + "*")) if not entry.name.startswith(".")]
        traces = [entry for entry in entries if entry.name.endswith((".json", ".gz")) and is_trace(entry)]
        if traces or any(entry.suffix in _DATA_SUFFIXES for entry in entries):
            # A rank that died while it wrote leaves a file that only its name gives away.
            names = {_without_numbers(trace) for trace in traces}
            alike = [entry for entry in entries if _without_numbers(entry) in names and entry.is_file()]
            return [entry for entry in alike if entry in traces or entry.stat().st_size < _SMALLEST_BYTES]
    return []


def _without_numbers(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)
