"""A copy-on-write view of the file system, made of links, for a machine that allows no overlay.

A path's twin is the same path under `root`. What has not been written to is a link to the original, so a data set is
never copied, and is read from the storage that it really lives on.
"""

import contextlib
import fcntl
import os
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

# Small files near the script are copied at once. That lets writers that the probe cannot see, such as a
# subprocess, change them, and keeps `Path(__file__).resolve()` inside the view.
MAX_COPIED_BYTES = 100_000
MAX_ENTRIES_IN_FOLDER = 200
MAX_ENTRIES = 1000


class View:
    def __init__(self, scratch: Path, home: Path, writable: Sequence[Path]) -> None:
        """`scratch` is shared by the trial's processes on this node, since one often reads what another wrote."""
        scratch = scratch.resolve()
        scratch.mkdir(exist_ok=True)
        self.root = scratch / "view"
        self._writable = tuple(f"{folder.resolve()}/" for folder in (*writable, Path("/dev"), Path("/proc")))
        self._lock = scratch / "view.lock"
        self._guards = os.open(scratch / "view.guards", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._guarded: tuple[str, ...] = ()
        self._guards_size = 0
        with self._locked():
            if not self.root.exists():
                self.root.symlink_to("/")
                self._mirror(home)
        self.guard(home)
        self.home = self._twin(home)

    def guard(self, path: Path) -> None:
        """Absolute paths at or below this one are now redirected too, in every process that shares the view."""
        if not self._covers(str(path)):
            os.write(self._guards, os.fsencode(f"{path}/\0"))

    def to_read(self, path: str) -> str:
        return f"{self.root}{path}" if self._covers(path) else path

    def to_write(self, path: str, keep: bool = True) -> str:
        """Where to write instead. With `keep`, a file that exists is copied there first."""
        twin = self.entry(path)
        if twin.startswith(f"{self.root}/"):
            with self._locked():
                self._detach(Path(twin), keep)
        return twin

    def entry(self, path: str) -> str:
        """As `to_write`, for making, renaming or removing a name: what the name points to is left as it is."""
        original = self.original(path)
        if f"{original}/".startswith(self._writable):
            return path
        self.guard(original)
        with self._locked():
            self._open_up(original.parent)
        return str(self._twin(original))

    def to_save(self, path: str) -> str:
        """Where a framework's save call goes instead, be it a file, a folder or a prefix, and wherever it points."""
        if "://" in path:
            remote = self.root.parent / "remote" / path.replace("://", "/").replace("..", "_")
            remote.parent.mkdir(parents=True, exist_ok=True)
            return str(remote)
        original = self.original(path)
        if f"{original}/".startswith(self._writable):
            return path
        self.guard(original)
        twin = Path(self.to_write(str(original), keep=False))
        # The folder may be newer than its parent's twin.
        if (folder := original if original.is_dir() else original.parent).is_dir():
            self._twin(folder).mkdir(parents=True, exist_ok=True)
        with self._locked():
            for inner in twin.iterdir() if twin.is_dir() else ():
                if inner.is_dir():
                    self._detach(inner, keep=False)
        return f"{twin}/" if path.endswith("/") else str(twin)

    def original(self, path: str) -> Path:
        absolute = Path(os.path.normpath(Path(path).absolute()))
        return "/" / absolute.relative_to(self.root) if absolute.is_relative_to(self.root) else absolute

    def _covers(self, path: str) -> bool:
        if not path.startswith("/"):
            return False
        if (size := os.fstat(self._guards).st_size) != self._guards_size:
            self._guarded = tuple(os.fsdecode(os.pread(self._guards, size, 0)).split("\0")[:-1])
            self._guards_size = size
        return f"{path}/".startswith(self._guarded) and not f"{path}/".startswith(self._writable)

    def _twin(self, original: Path) -> Path:
        return self.root / original.relative_to("/")

    def _mirror(self, home: Path) -> None:
        self._open_up(home)
        waiting, budget = deque([self._twin(home)]), MAX_ENTRIES
        while waiting and budget > 0:
            folder = waiting.popleft()
            with contextlib.suppress(OSError):
                if folder.is_symlink() and _is_crowded(folder):
                    continue
                self._detach(folder, keep=True)
                for entry in sorted(folder.iterdir(), key=lambda entry: entry.suffix != ".py")[:budget]:
                    budget -= 1
                    if entry.is_dir() and not entry.name.startswith((".", "__pycache__")):
                        waiting.append(entry)
                    elif entry.is_file() and entry.stat().st_size <= MAX_COPIED_BYTES:
                        self._detach(entry, keep=True)

    def _open_up(self, folder: Path) -> None:
        """Make the twins of this folder and its parents real folders."""
        for original in (*reversed(folder.parents), folder):
            if (twin := self._twin(original)).is_dir():
                self._detach(twin, keep=True)

    def _detach(self, twin: Path, keep: bool) -> None:
        """Replace a link by a folder of links, by a copy, or by nothing."""
        if not twin.is_symlink():
            return
        source, partial = twin.parent / twin.readlink(), self._lock.with_suffix(".partial")
        if twin.is_dir():
            names = [entry.name for entry in twin.iterdir()] if os.access(twin, os.R_OK) else []
            partial.mkdir()
            for name in names:
                (partial / name).symlink_to(source / name)
            twin.unlink()
            partial.rename(twin)
        elif keep and twin.is_file():
            shutil.copy2(twin, partial)
            partial.replace(twin)
        elif twin.is_file() or not twin.exists():  # A device or a pipe stays what it is.
            twin.unlink()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # A loader process forked meanwhile would hold it for ever.


def _is_crowded(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return any(number >= MAX_ENTRIES_IN_FOLDER for number, _ in enumerate(entries))
