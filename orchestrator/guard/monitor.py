"""The process that answers a guarded process's held system calls. If it dies, they all fail."""

import contextlib
import errno
import os
import select
import signal
import socket
import time
import traceback
from typing import NoReturn

from orchestrator.guard import connections, file_calls, libc, seccomp, signals
from orchestrator.guard.plan import Plan
from orchestrator.guard.surroundings import Permissions

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER, PR_SET_PTRACER = 1, 36, 0x59616D61


def start(plan: Plan, as_parent: bool) -> None:
    """Fork a monitor process, and install the seccomp filter that sends it this thread's and its children's calls.

    With `as_parent`, the caller becomes the monitor and the call returns in its child. That is preferred, since many
    systems let only an ancestor read a process's memory.
    """
    rules = connections.RULES | signals.RULES | (file_calls.RULES if plan.kind == "landlock" else {})
    guarded_end, monitor_end = socket.socketpair()
    child = os.fork()
    if bool(child) == as_parent:
        guarded_end.close()
        _serve(plan, monitor_end, child)
    monitor_end.close()
    if as_parent:
        libc.call("prctl", PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    else:
        _let_read(child)
        os.register_at_fork(after_in_child=lambda: _let_read(child))
    with guarded_end:
        listener = seccomp.install(rules)
        socket.send_fds(guarded_end, [b"."], [listener])
        os.close(listener)


def _let_read(monitor: int) -> None:
    """Allow the monitor, which is not an ancestor of this process, to read its memory."""
    with contextlib.suppress(OSError):  # Without Yama there is no such limit to lift.
        libc.call("prctl", PR_SET_PTRACER, monitor, 0, 0, 0)


def _serve(plan: Plan, channel: socket.socket, child: int) -> NoReturn:
    """Be the monitor until the guarded `child` ends or, if `child` is 0, until the last guarded process does."""
    try:
        descriptors = socket.recv_fds(channel, 1, 1)[1]
        if not descriptors:  # The filter could not be installed.
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
        # A pipe that stayed open here would hide the death of the process that it belongs to.
        os.closerange(3, descriptors[0])
        os.closerange(descriptors[0] + 1, os.sysconf("SC_OPEN_MAX"))
        if child:
            libc.call("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # A daemon must stay a descendant.
            signal.signal(signal.SIGCHLD, lambda *_: _reap(child))
            _reap(child)
        _answer_calls(seccomp.Listener(descriptors[0]), Permissions(plan), first=child or os.getppid())
        while child:  # A pause would never end if SIGCHLD came just before it.
            _reap(child)
            time.sleep(0.01)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _answer_calls(listener: seccomp.Listener, permissions: Permissions, first: int) -> None:
    """Answer each held call until no guarded process is left. `first` is the process that was guarded first."""
    waiting = select.poll()
    waiting.register(listener.descriptor, select.POLLIN)
    events = 0
    while not events & select.POLLHUP:
        # The timeout lets Python handle a SIGCHLD that came just before the wait.
        events = sum(ready for _, ready in waiting.poll(1000))
        if events & select.POLLIN:
            with contextlib.suppress(OSError):  # The caller was killed meanwhile.
                call = listener.receive()
                listener.answer(call, _decide(call, permissions, first))


def _decide(call: seccomp.SystemCall, permissions: Permissions, first: int) -> int | None:
    """Return None to let a held call proceed, or else its result, from the module whose rule held it.

    An error while judging the call becomes a negative errno.
    """
    try:
        if call.name in signals.RULES:
            return signals.decide(call, first)
        if call.name in connections.RULES:
            return connections.decide(call, permissions)
        return file_calls.decide(call, permissions)
    except OSError as error:
        return -(error.errno or errno.EPERM)
    except (ValueError, OverflowError):
        return -errno.EINVAL


def _reap(child: int) -> None:
    """Collect the descendants that have ended, and exit once `child` is among them."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                os._exit(1 if ended[1] else 0)
