"""Finds the size of a checkpoint: that of the files which the saving functions were given."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from types import FrameType
from typing import Any

MOST_FILES = 5000
CLOCK_TICK_S = 0.02  # A file's time comes from a coarser clock.


class CheckpointFiles:
    """Collects the paths that saving functions hold, and weighs those that the step wrote.

    Libraries write from native code, where no hook sees a file being opened, and the bytes that a process writes also
    count its sockets. But whatever saves has its path among its variables.
    """

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._step_began = time.time()
        sys.addaudithook(self._follow_rename)

    def saving(self, frames: Sequence[FrameType]) -> None:
        """Note the paths and open files among the variables of these frames of saving functions."""
        for frame in frames:
            for value in list(frame.f_locals.values()):
                path = value if isinstance(value, str | os.PathLike) else _name_of_file(value)
                if path:
                    self._paths.add(os.fsdecode(path))

    def end_step(self) -> int:
        """Return the bytes in the noted files, and in those under the noted folders, that this step has written."""
        paths, began = self._paths, self._step_began
        self._paths, self._step_began = set(), time.time()
        sizes = {}
        for path in list(paths):
            for file in islice(_files_at(path), MOST_FILES):
                with contextlib.suppress(OSError, ValueError):
                    status = os.stat(file)  # noqa: PTH116
                    if status.st_mtime > began - CLOCK_TICK_S:
                        sizes[status.st_dev, status.st_ino] = status.st_size
        return sum(sizes.values())

    def _follow_rename(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Note the new name of a file that was saved under a temporary one."""
        if event == "os.rename" and self._paths and os.fsdecode(arguments[0]) in self._paths:
            self._paths.add(os.fsdecode(arguments[1]))


def _name_of_file(value: Any) -> str | None:
    name = getattr(value, "name", None) if type(value).__module__ in ("_io", "tempfile") else None
    return name if isinstance(name, str) else None


def _files_at(path: str) -> Iterator[str]:
    if not os.path.isdir(path):  # noqa: PTH112 (any text may come here, which `Path` would refuse)
        yield path
        return
    for folder, _, names in os.walk(path):
        yield from (f"{folder}/{name}" for name in names)
