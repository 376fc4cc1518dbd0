"""Keeps a trial's signals among its own processes. Launch scripts often begin with `pkill -f train.py`."""

import errno
import os
from pathlib import Path

from orchestrator.guard import seccomp
from orchestrator.guard.seccomp import ALLOW, NOT_IMPLEMENTED, NOTIFY, SystemCall

OWN_GROUP, ONLY_ASKS, EVERYONE = 0, 0, -1
RULES = {
    "kill": [*seccomp.if_equal(0, OWN_GROUP, ALLOW), *seccomp.if_equal(1, ONLY_ASKS, ALLOW), *seccomp.always(NOTIFY)],
    "pidfd_send_signal": seccomp.always(NOT_IMPLEMENTED),  # Its callers fall back on `kill`.
}


def decide(call: SystemCall, first: int) -> int | None:
    """Return None to allow a `kill`, or -EPERM if its target descends from neither `first` nor the monitor.

    `first` is the pid of the process that was guarded first. Only that process may signal itself.
    """
    target = abs(call.integer(0))
    if call.integer(0) == EVERYONE or target == os.getpid():
        return -errno.EPERM
    if target == first:
        return None if _status(call.pid, "Tgid") == first else -errno.EPERM
    if not Path(f"/proc/{target}").exists():  # It is gone, though the group that it led may not be.
        return None
    while target not in (0, first, os.getpid()):
        target = _status(target, "PPid")
    return None if target else -errno.EPERM


def _status(pid: int, field: str) -> int:
    """Return a number from the process's /proc/PID/status."""
    try:
        lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
    except FileNotFoundError:
        raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH)) from None
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:".encode()))
