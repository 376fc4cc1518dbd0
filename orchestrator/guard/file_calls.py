"""Decides the file calls that Landlock does not.

- Landlock never looks at modes, owners, times and extended attributes, nor before Linux 6.2 at `truncate`.
- It must allow all of /dev/shm, in which loaders and NCCL make their files, and so the user's files there too.
- Before Linux 5.19 it refuses every rename or link between two folders. The monitor makes those that are harmless.
"""

import errno
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from orchestrator.guard import findings, libc, seccomp
from orchestrator.guard.plan import SHARED_MEMORY
from orchestrator.guard.seccomp import ALLOW, NOT_IMPLEMENTED, NOTIFY, SystemCall
from orchestrator.guard.surroundings import Permissions

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_SYMLINK_FOLLOW = -100, 0x100, 0x400


class _Where(NamedTuple):
    """Which of a call's arguments name its file."""

    path: int | None = None
    descriptor: int | None = None
    """Of the file, or of the folder that its path starts at."""
    follows: bool = True
    flags: int | None = None


_FILE, _LINK_ITSELF, _OPEN_FILE = _Where(0), _Where(0, follows=False), _Where(descriptor=0)
_FILE_AT, _LINK_ITSELF_AT = _Where(1, 0), _Where(1, 0, follows=False)
_CALLS = {
    **dict.fromkeys(("open", "creat", "truncate", "chmod", "chown", "utime", "utimes"), _FILE),
    **dict.fromkeys(("setxattr", "removexattr"), _FILE),
    **dict.fromkeys(("mkdir", "rmdir", "unlink", "lchown", "lsetxattr", "lremovexattr"), _LINK_ITSELF),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), _OPEN_FILE),
    **dict.fromkeys(("openat", "fchmodat", "futimesat"), _FILE_AT),
    **dict.fromkeys(("mkdirat", "unlinkat"), _LINK_ITSELF_AT),
    **dict.fromkeys(("fchmodat2", "utimensat"), _Where(1, 0, flags=3)),
    "fchownat": _Where(1, 0, flags=4),
}
_MOVES = {
    **dict.fromkeys(("rename", "link"), (_LINK_ITSELF, _Where(1, follows=False))),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), (_LINK_ITSELF_AT, _Where(3, 2, follows=False))),
}
_CREATING = ("open", "openat", "creat", "mkdir", "mkdirat")


def _opening(flags: int) -> seccomp.Rule:
    """Return the seccomp rule for an `open` call, where `flags` is the index of its flags argument.

    Only an open that could change an existing file goes to the monitor. Landlock judges one with O_EXCL.
    """
    writing = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
    return [
        *seccomp.if_any_bit(flags, os.O_EXCL, ALLOW),
        *seccomp.if_any_bit(flags, writing, NOTIFY),
        *seccomp.always(ALLOW),
    ]


RULES = {
    **dict.fromkeys((*_CALLS, *_MOVES), seccomp.always(NOTIFY)),
    "open": _opening(1),
    "openat": _opening(2),
    # Their callers fall back on the older calls.
    **dict.fromkeys(("openat2", "setxattrat", "removexattrat", "file_setattr"), seccomp.always(NOT_IMPLEMENTED)),
}


def decide(call: SystemCall, permissions: Permissions) -> int | None:
    """Judge a held file call. Return None to let it go on, or else the result that its caller gets."""
    if call.name in _MOVES:
        return _move(call, permissions)
    path, exists = _real_path(call, _CALLS[call.name])
    creates = call.name in _CREATING and not exists
    if _may_change(path, permissions):
        if creates:
            _note_shared_memory(path, permissions)
        return None
    # Such a call gets the kernel's own error, on which callers such as `makedirs` rely.
    fails_anyway = exists if call.name.startswith("mkdir") else not (exists or creates)
    return None if fails_anyway else -errno.EACCES


def _move(call: SystemCall, permissions: Permissions) -> int | None:
    """Judge a rename or a link as `decide` does, and carry out an allowed one that is between two folders.

    An old Landlock would refuse that to the caller.
    """
    old, new = _MOVES[call.name]
    flags = call.integer(4) if call.name in ("renameat2", "linkat") else 0
    linking = call.name.startswith("link")
    source, _ = _real_path(call, old._replace(follows=linking and bool(flags & AT_SYMLINK_FOLLOW)))
    target, _ = _real_path(call, new)
    if not (_may_change(source, permissions) and _may_change(target, permissions)):
        return -errno.EACCES
    if not linking:
        _note_shared_memory(target, permissions)
    if Path(source).parent == Path(target).parent:
        return None
    if linking:
        os.link(source, target, follow_symlinks=False)
        return 0
    try:
        libc.call("renameat2", AT_FDCWD, os.fsencode(source), AT_FDCWD, os.fsencode(target), flags)
    except OSError as error:
        if error.errno != errno.EXDEV or flags or Path(target).is_dir():
            raise
        # The whole sweep may be under such a Landlock, or the two folders on different disks.
        Path(target).unlink(missing_ok=True)
        shutil.move(source, target)
    return 0


def _may_change(path: str, permissions: Permissions) -> bool:
    """Return whether the trial may modify this resolved path: it is in a writable folder, /dev or /proc.

    What was in /dev/shm before the trial is excluded. Pipes, sockets and memory files are allowed.
    """
    if not path.startswith("/") or path.startswith("/memfd:"):  # a pipe, a socket or plain memory
        return True
    if any(f"{path}/".startswith(f"{folder}/".replace("//", "/")) for folder in permissions.plan.writable):
        return True
    if path.startswith(f"{SHARED_MEMORY}/"):
        return path.split("/")[3] not in permissions.surroundings.shared_memory
    return path.startswith(("/dev/", "/proc/"))


def _note_shared_memory(path: str, permissions: Permissions) -> None:
    """Record a new entry of /dev/shm, so that the node removes it after the trial."""
    if Path(path).parent == SHARED_MEMORY and SHARED_MEMORY not in permissions.plan.writable:
        findings.record(permissions.plan.scratch, "made", path)


def _real_path(call: SystemCall, where: _Where) -> tuple[str, bool]:
    """Return the path that the kernel would resolve for the caller, and whether it exists.

    Raise `OSError` if its folder does not exist.
    """
    path = call.text(where.path) if where.path is not None and call.arguments[where.path] else ""
    descriptor = AT_FDCWD if where.descriptor is None else call.integer(where.descriptor)
    follows = where.follows and not (where.flags and call.integer(where.flags) & AT_SYMLINK_NOFOLLOW)
    caller = f"/proc/{call.pid}"
    start = f"{caller}/cwd" if descriptor == AT_FDCWD else f"{caller}/fd/{descriptor}"
    if not path:
        return str(Path(start).readlink()), True
    for alias, meaning in {"/proc/self/": "/", "/proc/thread-self/": "/", "/dev/fd/": "/fd/"}.items():
        if path.startswith(alias):
            path = caller + meaning + path.removeprefix(alias)
    path = path if path.startswith("/") else f"{start}/{path}"
    try:
        return _resolved(path, follows), True
    except FileNotFoundError:
        folder, name = os.path.split(path.rstrip("/"))
        return f"{_resolved(folder, follows=True).rstrip('/')}/{name}", False


def _resolved(path: str, follows: bool) -> str:
    descriptor = os.open(path, os.O_PATH | (0 if follows else os.O_NOFOLLOW))
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115 (It is quicker, and the caller waits.)
    finally:
        os.close(descriptor)
