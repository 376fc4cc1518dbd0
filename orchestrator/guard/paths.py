"""Says where a path of the script's really leads: to itself, to the trial's view, or to the sweep's view of caches."""

import os
from pathlib import Path

from orchestrator.guard import overlay
from orchestrator.guard.mounts import nearest
from orchestrator.guard.plan import SHARED_MEMORY, Plan
from orchestrator.guard.surroundings import Permissions
from orchestrator.guard.view import View


class Paths:
    """Maps each path that a script uses to the one that it should really open.

    A path leads to itself if the kernel takes the write, and otherwise to its twin: the same path inside a `View`.
    Once a path has been written through its twin, reads of it go there too.
    """

    def __init__(self, plan: Plan, trial: Path, home: Path) -> None:
        """`trial` is shared by the trial's processes on this node, since one often reads what another wrote."""
        self.view = View(trial / "files")
        self._cache_view = View(plan.cache_layer)
        self._plan = plan
        self._home = home
        self._overlays = overlay.overlays_of(trial)
        self._others_memory = Permissions(plan).surroundings.shared_memory
        self._caches = tuple(f"{folder}/" for folder in plan.viewed_caches)
        self._list = os.open(trial / "files" / "redirected", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._listed: tuple[str, ...] = ()
        self._list_size = 0

    def working_folder(self) -> Path:
        """Return the folder to work in: the user's if it can be written directly, or else its copy in the view."""
        if self.is_direct(self._home):
            return self._home
        with self.view.locked():
            if not self._is_redirected(str(self._home)):
                self.view.mirror(self._home, stays_a_link=self._lives_elsewhere)
                self._link_caches()
                self.redirect(self._home)
        return self.view.twin(self._home)

    def redirect(self, original: Path) -> None:
        """Record that paths at or below `original` lead to the trial's view, for all of the trial's processes."""
        if not self._is_redirected(str(original)):
            os.write(self._list, os.fsencode(f"{str(original).rstrip('/')}/\0"))

    def to_read(self, path: str) -> str:
        """Return the path to read: its place in a view if it is cached or was redirected, or else the real one."""
        original, in_a_view = self._original(path)
        if self._is_cached(original):
            twin = f"{self._cache_view.root}{original}"
        elif in_a_view:
            # A twin's neighbours may be missing: they are newer than it, or their folder cannot be listed.
            if not self._is_redirected(original):
                return path if os.path.lexists(path) else original
            if not path.startswith(str(self._cache_view.root)):
                return path
            twin = f"{self.view.root}{original}"
        elif self._is_redirected(original):
            twin = f"{self.view.root}{original}"
        else:
            return path
        return f"{twin}/" if path.endswith("/") else twin

    def to_write(self, path: str, keep: bool = True) -> str:
        """Return the path to write to in place of `path`. With `keep`, an existing file is copied there first."""
        view, target = self._route(path, follows=True)
        if view:
            with view.locked():
                view.detach(Path(target), keep)
        return target

    def to_name(self, path: str) -> str:
        """Return the path at which to create, rename or remove a directory entry. No file's contents are copied."""
        return self._route(path, follows=False)[1]

    def to_save(self, path: str) -> str:
        """Return where a framework's save call goes instead. The path may be a file, folder, prefix or URI."""
        if "://" in path:
            remote = self.view.root.parent / "remote" / path.replace("://", "/").replace("..", "_")
            remote.parent.mkdir(parents=True, exist_ok=True)
            return str(remote)
        view, target = self._route(path, follows=True)
        if not view:
            return target
        twin = Path(target)
        original = view.original(twin)
        with view.locked():
            view.detach(twin, keep=False)
            if original.parent.is_dir():  # The folder may be newer than its parent's twin.
                view.open_up(original if original.is_dir() else original.parent, create=True)
            for inner in twin.iterdir() if twin.is_dir() else ():
                if inner.is_dir():
                    view.detach(inner, keep=False)
        return f"{twin}/" if path.endswith("/") else target

    def is_direct(self, original: Path, follows: bool = True) -> bool:
        """Return whether a write there needs no view, since it is allowed or lands in an overlay."""
        name = original.parent.resolve() / original.name
        real = name.resolve() if follows else name
        if self._is_writable(name) and (nearest(name, [Path("/dev"), Path("/proc")]) or self._is_writable(real)):
            return True
        if follows and self._is_writable(real):
            return True
        if self._is_redirected(str(original)) or self._is_cached(str(original)):
            return False
        return overlay.takes_write(real if follows or name in self._overlays else name.parent, self._overlays)

    def _route(self, path: str, follows: bool) -> tuple[View | None, str]:
        """Return the view that takes a write to this path, if it needs one, and the path to use."""
        text, in_a_view = self._original(path)
        original = Path(text)
        if self.is_direct(original, follows):
            return None, text if in_a_view else path
        if self._is_cached(text):
            view = self._cache_view
        else:
            view = self.view
            self.redirect(original)
        with view.locked():
            view.open_up(original.parent)
            view.link_if_unlisted(original)
        return view, str(view.twin(original))

    def _original(self, path: str) -> tuple[str, bool]:
        """Return the absolute path without any view's root before it, and whether it had one."""
        absolute = os.path.abspath(path)  # noqa: PTH100 (Every file call comes through here, and pathlib is slow.)
        for view in (self.view, self._cache_view):
            if f"{absolute}/".startswith(f"{view.root}/"):
                return absolute.removeprefix(str(view.root)) or "/", True
        return absolute, False

    def _is_writable(self, path: Path) -> bool:
        """Return whether the plan lets the trial really write here, or it is /dev, /proc or the trial's /dev/shm."""
        if nearest(path, self._plan.writable):
            return True
        if SHARED_MEMORY in path.parents:
            name = path.relative_to(SHARED_MEMORY).parts[0]
            return name not in self._others_memory or overlay.takes_write(path, self._overlays)
        return bool(nearest(path, [Path("/dev"), Path("/proc")]))

    def _is_cached(self, original: str) -> bool:
        """Return whether the path is in a cache that has a `View`, and not in a working folder inside it."""
        if not f"{original}/".startswith(self._caches):
            return False
        return nearest(Path(original), [self._home, *self._plan.viewed_caches]) != self._home

    def _is_redirected(self, original: str) -> bool:
        """Return whether any of the trial's processes has called `redirect` on this path or a folder above it."""
        size = os.fstat(self._list).st_size
        if size != self._list_size:
            self._listed = tuple(os.fsdecode(os.pread(self._list, size, 0)).split("\0")[:-1])
            self._list_size = size
        return f"{original}/".startswith(self._listed)

    def _lives_elsewhere(self, original: Path) -> bool:
        """Return whether a path must not be copied into the trial's view: it is cached, or really writable."""
        return self._is_cached(str(original)) or self._is_writable(original.resolve())

    def _link_caches(self) -> None:
        """Symlink each cache inside the working folder to the caches' view, for native code's relative paths."""
        for cache in self._plan.viewed_caches:
            if self._home in cache.parents and not self._is_cached(str(cache.parent)):
                self.view.open_up(cache.parent, create=True)
                self.view.twin(cache).unlink(missing_ok=True)
                self.view.twin(cache).symlink_to(self._cache_view.twin(cache))
