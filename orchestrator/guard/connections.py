"""Decides each connection that a trial's processes open, and each datagram that they address.

What goes over a connection cannot be seen from here. So one is let through only if it stays inside the trial, the user
has allowed its host, or its maker is known to do nothing but read.
"""

import contextlib
import errno
import os
import re
import socket
import sys
from pathlib import Path

from orchestrator.guard import findings, seccomp
from orchestrator.guard.clients import CHECKED, LOADER_SOCKET_LENGTH, holds_datagrams
from orchestrator.guard.mounts import nearest
from orchestrator.guard.plan import REACHABLE
from orchestrator.guard.seccomp import ALLOW, NOT_IMPLEMENTED, NOTIFY, SystemCall
from orchestrator.guard.surroundings import Permissions, plain_address, registered_name

RULES = {
    # A loader connects for every tensor that it hands over, and must not wait for the monitor each time.
    "connect": [*seccomp.if_equal(2, 2 + LOADER_SOCKET_LENGTH + 1, ALLOW), *seccomp.always(NOTIFY)],
    "sendto": [*seccomp.if_equal(5, 0, ALLOW), *seccomp.always(NOTIFY)],
    "io_uring_setup": seccomp.always(NOT_IMPLEMENTED),  # It could connect without a system call.
}
_SYSTEM_SOCKETS = re.compile(
    r"(/var)?/run/(nscd|nslcd|systemd/(resolve|userdb|journal)|samba/winbindd)/|/var/lib/sss/|/dev/log$"
    r"|.*nvidia|@?/tmp/\.X11-unix/"
)
"""Names, users, the system's log, the GPU's daemons and the display."""
_MESSAGE_BUS = re.compile(r".*(dbus|/bus$)")
"""Libraries try it in passing and do without. It could start a process outside the guard."""
_DOWNLOAD_FLAGS = {
    "curl": re.compile(
        r"-[sSLfkOJ#4gIi]*[oCHAurm]?|--(silent|show-error|location|fail|insecure|output|remote-name|create-dirs|range"
        r"|continue-at|header|user|user-agent|compressed|progress-bar|no-progress-meter|connect-timeout|max-time"
        r"|retry[a-z-]*)"
    ),
    "wget": re.compile(
        r"-(nc|nv|[qcN4]*([OPtTU].*)?)|--(quiet|continue|output-document|directory-prefix|no-check-certificate|tries"
        r"|timeout|header|user-agent|no-clobber|no-verbose|show-progress|progress|timestamping)(=.*)?"
    ),
}


def decide(call: SystemCall, permissions: Permissions) -> int | None:
    """Judge a held `connect` or `sendto`. Return None to let it go on, or else the result that its caller gets."""
    address = _socket_address(call)
    family = int.from_bytes(address[:2], sys.byteorder)
    if family == socket.AF_UNIX:
        return _decide_local(call, permissions, address[2:])
    if family not in (socket.AF_INET, socket.AF_INET6):
        return None
    packed_host = address[4:8] if family == socket.AF_INET else address[8:24]
    host = plain_address(socket.inet_ntop(family, packed_host))
    port = int.from_bytes(address[2:4], "big")

    protocol = os.getxattr(f"/proc/{call.pid}/fd/{call.integer(0)}", "system.sockprotoname")
    if b"TCP" in protocol:
        return _decide_tcp(call, permissions, host, port)
    # Connecting a datagram socket sends nothing: it is how a program finds its own address.
    if call.name == "connect" or not holds_datagrams(permissions, host, port):
        return None
    return call.integer(2)  # The datagram is dropped, and its sender is told that all its bytes were sent.


def _socket_address(call: SystemCall) -> bytes:
    """Read the call's `struct sockaddr` from its caller's memory."""
    pointer_argument, length_argument = (1, 2) if call.name == "connect" else (4, 5)
    return call.memory(pointer_argument, min(call.integer(length_argument), 128))


def _decide_tcp(call: SystemCall, permissions: Permissions, host: str, port: int) -> int | None:
    """Return None to allow a TCP connection, or -EPERM to refuse it.

    It is allowed if `clients.py` checks its requests, its address is permitted, or it is a download by curl or wget.
    """
    if _is_checked(call.pid, call.integer(0)) or permissions.allow_address(host, port):
        return None
    if only_downloads(call.command()):
        (permissions.plan.scratch / findings.LAST_DOWNLOAD).touch()
        return None
    looked_up = permissions.names_of(host)
    if looked_up:
        return _stop(call, permissions, f"{looked_up[-1]}:{port}", also_known_as=host)
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return _stop(call, permissions, target, also_known_as=registered_name(host))


def only_downloads(command: list[str]) -> bool:
    """Return whether this is curl or wget with no flag but those of a download."""
    flags = _DOWNLOAD_FLAGS.get(Path(command[0]).name)
    if not flags:
        return False
    schemes = {word.partition("://")[0] for word in command if re.match(r"\w+://", word)}
    known = all(flags.fullmatch(word) for word in command[1:] if word.startswith("-"))
    return known and schemes <= {"http", "https", "ftp"}


def _decide_local(call: SystemCall, permissions: Permissions, raw: bytes) -> int | None:
    """Return None to allow a connection to the Unix socket whose `sun_path` is `raw`, or a negative errno.

    Allowed are the system's sockets, those made since the trial began, and those that the user permits.
    """
    plan = permissions.plan
    surroundings = permissions.surroundings
    if raw.startswith(b"\0"):
        name = os.fsdecode(raw.replace(b"\0", b"@"))
        is_the_trials = name not in surroundings.abstract_sockets
    else:
        name = os.fsdecode(raw.partition(b"\0")[0])
        seen = Path(f"/proc/{call.pid}/root{name}" if name.startswith("/") else f"/proc/{call.pid}/cwd/{name}")
        is_new = not seen.exists() or seen.stat().st_mtime_ns >= surroundings.began_ns
        is_the_trials = is_new or bool(nearest(Path(name), plan.writable))
    if is_the_trials or _SYSTEM_SOCKETS.match(name) or name in plan.reachable or "*" in plan.reachable:
        return None
    if _MESSAGE_BUS.match(name):
        return -errno.ECONNREFUSED
    return _stop(call, permissions, name)


def _is_checked(pid: int, descriptor: int) -> bool:
    """Return whether `clients.py` has marked this socket as one whose requests it checks."""
    flags = re.search(r"flags:\s*(\d+)", Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text())
    return bool(flags and int(flags[1], 8) & CHECKED)


def _stop(call: SystemCall, permissions: Permissions, target: str, also_known_as: str | None = None) -> int:
    """Record that the connection to `target` was stopped and how the user can allow it, and return -EPERM."""
    program = "a program"
    with contextlib.suppress(OSError):
        program = Path(call.command()[0]).name
    described = f"{target} ({also_known_as})" if also_known_as else target
    sentence = (
        f"{program} was stopped before it connected to {described}, since what it would send there cannot be checked. "
        f"To allow that, and any change that it makes there, set {REACHABLE}={target}"
    )
    findings.record(permissions.plan.scratch, "stopped", sentence)
    return -errno.EPERM
