"""Seccomp's user notification: the kernel holds a chosen system call until another process has decided on it.

It needs no privileges, holds for native code and subprocesses, and cannot be taken back.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import signal
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.guard import libc
from orchestrator.patching import around

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""The column of `_NUMBERS`, and the kernel's name for the architecture."""
# fmt: off
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "seccomp": (317, 277), "connect": (42, 203), "sendto": (44, 206), "io_uring_setup": (425, 425),
    "open": (2, None), "creat": (85, None), "openat": (257, 56), "openat2": (437, 437), "truncate": (76, 45),
    "mkdir": (83, None), "mkdirat": (258, 34), "rmdir": (84, None), "unlink": (87, None), "unlinkat": (263, 35),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276), "link": (86, None), "linkat": (265, 37),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16), "removexattrat": (466, 466),
    "file_setattr": (469, 469), "kill": (62, 129), "pidfd_send_signal": (424, 424),
}
# fmt: on

ALLOW, NOTIFY, NOT_IMPLEMENTED = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _NEW_LISTENER = 38, 1, 8
_SPEC_ALLOW = 4  # Before Linux 5.16 a filter would otherwise turn on mitigations that slow the job.
_WAIT_KILLABLE_RECV = 32  # No signal interrupts a call that the monitor has begun to answer.
_RECEIVE, _SEND, _SET_FLAGS, _SYNC_WAKE_UP, _CONTINUE = 0xC0502100, 0xC0182101, 0x40082104, 1, 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")

Instruction = tuple[int, int, int, int]
Rule = Sequence[Instruction]
"""The part of the filter for one system call. It ends by returning an action."""


def always(action: int) -> Rule:
    return [(_RETURN, 0, 0, action)]


def if_equal(argument: int, value: int, action: int) -> Rule:
    """Make a rule that gives `action` if the argument's low 32 bits equal `value`, and otherwise goes on."""
    return [(_LOAD, 0, 0, 16 + 8 * argument), (_JUMP_IF_EQUAL, 0, 1, value), *always(action)]


def if_any_bit(argument: int, bits: int, action: int) -> Rule:
    """Make a rule that gives `action` if the argument has any of these bits, and otherwise goes on."""
    return [(_LOAD, 0, 0, 16 + 8 * argument), (_JUMP_IF_ANY_BIT, 0, 1, bits), *always(action)]


def install(rules: Mapping[str, Rule]) -> int:
    """Install a seccomp filter on this thread and all that it starts. Return the descriptor for a `Listener`."""
    if platform.machine() not in _ARCHITECTURES:
        raise OSError(f"the system calls of {platform.machine()} are not known")
    numbers = _numbers()
    architecture = _ARCHITECTURES[platform.machine()][1]
    # The BPF program refuses any other architecture's calls, loads the call's number, and jumps to that call's rule.
    program = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, architecture), *always(NOT_IMPLEMENTED), (_LOAD, 0, 0, 0)]
    for name, rule in rules.items():
        if name in numbers:
            program += [(_JUMP_IF_EQUAL, 0, len(rule), numbers[name]), *rule]
    program += always(ALLOW)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc.call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    flags = _NEW_LISTENER | _SPEC_ALLOW
    with contextlib.suppress(OSError):  # From Linux 5.19 on.
        return libc.call("syscall", numbers["seccomp"], _SET_MODE_FILTER, flags | _WAIT_KILLABLE_RECV, header)
    return libc.call("syscall", numbers["seccomp"], _SET_MODE_FILTER, flags, header)


def restart_after_sigchld() -> None:
    """Give SA_RESTART to each handler of SIGCHLD that is set from now on.

    A signal that Python handles makes a held call fail with EINTR, which no caller of `kill` or `rename` expects.
    SIGCHLD is the one that comes unasked, since every DataLoader listens for it.
    """

    def set_handler(original: Any, signalnum: int, handler: Any) -> Any:
        previous = original(signalnum, handler)
        if signalnum == signal.SIGCHLD:
            signal.siginterrupt(signalnum, False)
        return previous

    around(signal, "signal", set_handler)


def _numbers() -> dict[str, int]:
    column = _ARCHITECTURES[platform.machine()][0]
    return {name: number for name, row in _NUMBERS.items() if (number := row[column]) is not None}


@dataclass(frozen=True)
class SystemCall:
    """A system call that waits for its answer."""

    id: int
    pid: int
    name: str
    arguments: tuple[int, ...]

    def integer(self, index: int) -> int:
        return ctypes.c_int(self.arguments[index]).value

    def memory(self, index: int, size: int) -> bytes:
        """Read, from the caller's memory, `size` bytes of what an argument points to."""
        descriptor = os.open(f"/proc/{self.pid}/mem", os.O_RDONLY)
        try:
            return os.pread(descriptor, size, self.arguments[index])
        finally:
            os.close(descriptor)

    def text(self, index: int) -> str:
        """Read, from the caller's memory, the C string that an argument points to."""
        return os.fsdecode(self.memory(index, 4096).partition(b"\0")[0])

    def command(self) -> list[str]:
        """Return the caller's command line."""
        return os.fsdecode(Path(f"/proc/{self.pid}/cmdline").read_bytes()).rstrip("\0").split("\0")


class Listener:
    """Receives the system calls that a filter holds, and answers them."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._names = {number: name for name, number in _numbers().items()}
        with contextlib.suppress(OSError):  # From Linux 6.6 on, the two processes can hand the core to each other.
            fcntl.ioctl(descriptor, _SET_FLAGS, _SYNC_WAKE_UP)

    def receive(self) -> SystemCall:
        """Take the next held call. Raise `OSError` if its caller has died meanwhile."""
        buffer = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(self.descriptor, _RECEIVE, buffer)
        identity, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
        return SystemCall(identity, pid, self._names[number], tuple(arguments))

    def answer(self, call: SystemCall, result: int | None) -> None:
        """Let the kernel run the call if `result` is None. Otherwise return `result`, or -errno, to the caller."""
        if result is None:
            response = _RESPONSE.pack(call.id, 0, 0, _CONTINUE)
        else:
            response = _RESPONSE.pack(call.id, max(result, 0), min(result, 0), 0)
        fcntl.ioctl(self.descriptor, _SEND, bytearray(response))
