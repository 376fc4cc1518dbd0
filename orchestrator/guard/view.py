"""A copy-on-write view of the file system, made of links, for what cannot take an overlay.

A path's twin is the same path under `root`. What has not been written to is a link to the original, so a data set is
never copied, and is read from the storage that it really lives on.
"""

import contextlib
import fcntl
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

# Small files near the script are copied at once. That lets writers that Python cannot see, such as a
# subprocess, change them, and keeps `Path(__file__).resolve()` inside the view.
MAX_COPIED_BYTES = 100_000
MAX_ENTRIES_IN_FOLDER = 200
MAX_ENTRIES = 1000
PARTIAL = ".orchestrator-partial"


class View:
    """A tree of links to the real files, in which a link is replaced by a copy before it is written to.

    Several processes can share one. Those that change it must hold `locked`.
    """

    def __init__(self, scratch: Path) -> None:
        self.root = scratch / "view"
        self._lock = scratch / "view.lock"
        scratch.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError), self.locked():
            self.root.symlink_to("/")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self._lock.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # A loader process forked meanwhile would hold it for ever.

    def twin(self, original: Path) -> Path:
        """Return the path inside the view that stands for a real, absolute path."""
        return self.root / original.relative_to("/")

    def original(self, twin: Path) -> Path:
        """Return the real path that a path inside the view stands for."""
        return "/" / twin.relative_to(self.root)

    def open_up(self, folder: Path, create: bool = False) -> None:
        """Turn this folder and its parents, in the view, from symlinks into folders of symlinks.

        With `create`, also make those that do not exist.
        """
        for original in (*reversed(folder.parents), folder):
            twin = self.twin(original)
            self.link_if_unlisted(original)
            if twin.is_dir():
                self.detach(twin, keep=True)
            elif create and not os.path.lexists(twin):
                twin.mkdir()

    def link_if_unlisted(self, original: Path) -> None:
        """Add a path's symlink to the view if it is missing because its folder cannot be listed, as with /home."""
        twin = self.twin(original)
        if not os.path.lexists(twin) and not os.access(original.parent, os.R_OK) and os.path.lexists(original):
            twin.symlink_to(original)

    def mirror(self, home: Path, stays_a_link: Callable[[Path], bool]) -> None:
        """Copy into the view the small files in and below `home`, breadth first, except where `stays_a_link`."""
        self.open_up(home)
        waiting, budget = deque([self.twin(home)]), MAX_ENTRIES
        while waiting and budget > 0:
            folder = waiting.popleft()
            with contextlib.suppress(OSError):
                if folder.is_symlink() and _is_crowded(folder):
                    continue
                self.detach(folder, keep=True)
                for entry in sorted(folder.iterdir(), key=lambda entry: entry.suffix != ".py")[:budget]:
                    budget -= 1
                    if stays_a_link(self.original(entry)):
                        continue
                    if entry.is_dir() and not entry.name.startswith((".", "__pycache__")):
                        waiting.append(entry)
                    elif entry.is_file() and entry.stat().st_size <= MAX_COPIED_BYTES:
                        self.detach(entry, keep=True)

    def detach(self, twin: Path, keep: bool) -> None:
        """Replace a symlink in the view so that writing there cannot change the original.

        A link to a folder becomes a folder of links. A link to a file becomes a copy if `keep`, and is otherwise
        removed.
        """
        if not twin.is_symlink():
            return
        source, partial = twin.parent / twin.readlink(), twin.with_name(PARTIAL)
        if twin.is_dir():
            partial.mkdir()
            _link_entries(source, partial)
            twin.unlink()
            partial.rename(twin)
        elif keep and twin.is_file():
            shutil.copy2(twin, partial)
            partial.replace(twin)
        elif twin.is_file() or not twin.exists():  # A device or a pipe stays what it is.
            twin.unlink()

    def restore_links(self, folder: Path) -> None:
        """Recreate the symlinks that were deleted from this folder of the view."""
        _link_entries(self.original(folder), folder)


def _link_entries(source: Path, folder: Path) -> None:
    for entry in source.iterdir() if os.access(source, os.R_OK) else ():
        with contextlib.suppress(FileExistsError):
            (folder / entry.name).symlink_to(entry)


def _is_crowded(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return any(number >= MAX_ENTRIES_IN_FOLDER for number, _ in enumerate(entries))
