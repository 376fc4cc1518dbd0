"""A copy of the whole file tree that costs nothing until it is written to: a mount namespace of overlays."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path

NEW_MOUNTS, NEW_USER = 0x20000, 0x10000000
BIND, RECURSIVE, SLAVE = 0x1000, 0x4000, 0x80000
KERNELS_OWN = ("/proc", "/sys", "/dev")

_libc = ctypes.CDLL(None, use_errno=True)


def enter(shared: Path, cwd: Path, writable: Sequence[Path]) -> bool:
    """From now on, writes outside `writable` land in `shared`/files. False where the kernel does not allow it.

    The ranks of a trial share one namespace: the first makes it, and the others join. Call it before any thread starts.
    """
    root = shared / "root"
    with (shared / "overlay.lock").open("a+") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        note.seek(0)
        if not (maker := note.read()):
            try:
                _build(shared, root, cwd, writable)
                maker = str(os.getpid())
            except (OSError, AttributeError):
                maker = "nobody"
            note.write(maker)
        elif maker != "nobody":
            kinds = ("user", "mnt") if os.geteuid() else ("mnt",)
            for descriptor in [os.open(f"/proc/{maker}/ns/{kind}", os.O_RDONLY) for kind in kinds]:
                _check(_libc.setns(descriptor, 0))
                os.close(descriptor)
    if maker == "nobody":
        return False
    os.chroot(root)
    os.chdir(cwd)
    return True


def _build(shared: Path, root: Path, cwd: Path, writable: Sequence[Path]) -> None:
    user, group = os.geteuid(), os.getegid()
    _check(_libc.unshare(NEW_MOUNTS | (NEW_USER if user else 0)))
    for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
        if user:
            Path("/proc/self", name).write_text(text)
    _mount("none", Path("/"), flags=RECURSIVE | SLAVE)
    mounts = _mount_points()
    root.mkdir()
    tree = _Tree(shared, root)
    tree.bind(Path("/"))
    for mount in mounts:
        if not any(mount.is_relative_to(own) for own in KERNELS_OWN):
            tree.cover(mount, mounts)
    if user:  # Its namespace cannot copy up a folder of somebody else's on the way to one of its own.
        for own in (Path.home().resolve(), cwd):
            tree.overlay(own)
    for path in (*map(Path, KERNELS_OWN), *writable, *_sockets()):
        with contextlib.suppress(OSError):  # What is not there now can be made in the overlay.
            tree.bind(path.resolve(), read_only=False)
    if os.statvfs(tree.twin(cwd)).f_flag & os.ST_RDONLY and os.access(cwd, os.W_OK):
        raise OSError("the working folder takes no overlay")


class _Tree:
    def __init__(self, shared: Path, root: Path) -> None:
        self._shared, self._root = shared, root
        self._overlaid: set[Path] = set()

    def twin(self, path: Path) -> Path:
        return self._root / path.relative_to("/")

    def bind(self, path: Path, read_only: bool = True) -> None:
        _mount(str(path), self.twin(path), flags=BIND | RECURSIVE)
        if read_only:  # mount_setattr, which reaches the mounts below too
            settings = struct.pack("4Q", 1, 0, 0, 0)
            _check(_libc.syscall(442, -1, os.fsencode(self.twin(path)), 0x8000, settings, ctypes.c_size_t(32)))

    def cover(self, mount: Path, mounts: Sequence[Path]) -> None:
        """With an overlay, or else read-only. One that cannot be reached is left as its parent shows it."""
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if mount != Path("/"):
                self.bind(mount)
            if not self.overlay(mount) and any(mount in other.parents for other in mounts):
                # Only root may put an overlay on a folder that has mounts in it.
                for inner in mount.iterdir():
                    if inner not in mounts and not inner.is_symlink():
                        self.overlay(inner)

    def overlay(self, path: Path) -> bool:
        name = hashlib.sha256(bytes(path)).hexdigest()[:12]
        upper, work = self._shared / "files" / name, self._shared / "work" / name
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            if path not in self._overlaid and path.is_dir() and not os.statvfs(path).f_flag & os.ST_RDONLY:
                options = ["volatile", "userxattr" if os.geteuid() else "redirect_dir=on"]
                for role, folder in {"lowerdir": path, "upperdir": upper, "workdir": work}.items():
                    folder.mkdir(parents=True, exist_ok=True)
                    opened.callback(os.close, descriptor := os.open(folder, os.O_PATH))
                    options.append(f"{role}=/proc/self/fd/{descriptor}")  # A path could hold a comma.
                _mount("overlay", self.twin(path), "overlay", options=",".join(options))
                (work / "work").chmod(0o700)  # so that it can be removed
                self._overlaid.add(path)
        return path in self._overlaid


def _mount_points() -> list[Path]:
    """Parents first."""
    fields = [line.split(b" ") for line in Path("/proc/self/mountinfo").read_bytes().splitlines()]
    escaped = {each[4] for each in fields if b"autofs" not in each}
    if any(each[4] not in escaped and not each[4].startswith((b"/proc", b"/boot", b"/efi")) for each in fields):
        raise OSError("what is mounted on demand would be hidden, or left unguarded")
    return sorted(Path(os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), each))) for each in escaped)


def _sockets() -> set[Path]:
    """An overlay shows them, but connects to none: CUDA's MPS and the directory of users need theirs."""
    return {Path(os.fsdecode(name)) for name in re.findall(rb" (/.*)", Path("/proc/net/unix").read_bytes())}


def _mount(source: str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    _check(_libc.mount(os.fsencode(source), bytes(target), kind.encode(), ctypes.c_ulong(flags), options.encode()))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
