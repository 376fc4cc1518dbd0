"""A process that has imported a framework, never the user's code, and forks a fresh child for each trial.

It is guarded before its first import, since importing a library can write too.
The standard library's fork server cannot serve: it allows one a process, and each framework needs its own.
"""

import contextlib
import gc
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import NamedTuple

from orchestrator.guard import entry as guard
from orchestrator.guard.trial import TrialGuard
from orchestrator.node import child
from orchestrator.node.preloading import forget_unfinished_packages, forgetting_if_it_reads_a_rank
from orchestrator.spec.launch import CORES_VARIABLE, UNSET
from orchestrator.trial.frames import PACKAGE


def python_calling(module: str, function: str, *arguments: int | str) -> list[str]:
    """Return the command for a new interpreter that calls a function of this package.

    It finds the package even where that came with a Ray job and is not installed.
    """
    root = str(Path(PACKAGE).parent)
    # The folder goes last once the package is imported, so that nothing else in it shadows a library.
    import_package = f"import sys; sys.path.insert(0, {root!r}); import orchestrator; sys.path.append(sys.path.pop(0))"
    code = f"{import_package}; from {module} import {function}; {function}(*{arguments!r})"
    return [sys.executable, "-P", "-u", "-c", code]


class _Request(NamedTuple):
    """What the node asks of a launcher: to import modules, or to start a child in each folder."""

    modules: Sequence[str] = ()
    folders: Sequence[Path] = ()


class Launcher:
    """The node's handle on a launcher process. Talking to a dead one raises `OSError` or `EOFError`."""

    def __init__(self, env: Mapping[str, str], trial_guard: TrialGuard, preloads: bool = True) -> None:
        """Unless it `preloads`, it ignores `load`, and each child imports what it needs."""
        self.env = env
        self._preloads = preloads
        self.connection, launchers_end = Pipe()
        self.guard = trial_guard
        self.log = trial_guard.scratch / "launcher.log"
        folders = str(trial_guard.scratch), str(trial_guard.cache_layer)
        with self.log.open("ab") as output, launchers_end:
            self._process = subprocess.Popen(
                python_calling(__name__, "serve", launchers_end.fileno(), *folders),
                env={name: value for name, value in env.items() if value != UNSET},
                cwd=trial_guard.scratch,  # A library may write where it is imported.
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[launchers_end.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid
        """The id of the guard's monitor, whose child does the work."""
        self._imported: set[str] = set()
        self._pending_loads = 0

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def load(self, modules: Sequence[str]) -> bool:
        """Ask for these modules to be imported, without waiting, and return whether any of them is new.

        The launcher answers with None when it is done. If it is dead, the trial that needs it reports that.
        """
        if not self._preloads or self._imported.issuperset(modules):
            return False
        self._imported.update(modules)
        self._pending_loads += 1
        with contextlib.suppress(OSError):
            self.connection.send(_Request(modules=modules))
        return True

    def await_loaded(self, seconds: float) -> None:
        """Wait up to `seconds` for each `load`, and close a launcher that dies or hangs in an import."""
        with contextlib.suppress(EOFError, OSError):
            while self._pending_loads and self.connection.poll(seconds):
                if self.connection.recv() is None:
                    self._pending_loads -= 1
        if self._pending_loads:
            self.close()

    def start(self, folders: Sequence[Path]) -> None:
        """Ask the launcher to start a child process for each folder, without waiting.

        The launcher sends `(folder, pid, None)` as a child starts, and `(folder, pid, exit code)` when it ends.
        """
        self.connection.send(_Request(folders=folders))

    def close(self) -> None:
        self.connection.close()
        self._process.kill()  # Its children see their lifeline close.
        self._process.wait()


def kill_group(pid: int) -> None:
    """Kill a child and its process group, if they still run."""
    for kill in (os.killpg, os.kill):  # Just after the fork there is no group yet.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def serve(descriptor: int, scratch: str, cache_layer: str) -> None:
    """Run the launcher's loop: import modules, fork children and report their exits, until the node disconnects."""
    plan = guard.confine(Path(scratch), Path(cache_layer))
    if CORES_VARIABLE in os.environ:  # Before any import, since thread pools are sized by them.
        os.sched_setaffinity(0, map(int, os.environ[CORES_VARIABLE].split(",")))
    server = _Server(Connection(descriptor), guarded=not plan.refusal)
    # SIGCHLD writes to this socket, so one `wait` sees both a request and a child's end.
    signal_reader, signal_writer = socket.socketpair()
    signal_writer.setblocking(False)
    signal.set_wakeup_fd(signal_writer.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        while True:
            ready = wait([server.connection, signal_reader])
            if signal_reader in ready:
                signal_reader.recv(4096)
            if server.connection in ready:
                server.answer(server.connection.recv())
            server.report_ended_children()
    except (EOFError, OSError):
        for pid in server.children:
            kill_group(pid)
    child.leave(0)


class _Server:
    """The launcher's own side of the connection."""

    def __init__(self, connection: Connection, guarded: bool) -> None:
        self.connection = connection
        self.children: dict[int, Path] = {}
        """The folder of each running child, by its process id."""
        self._guarded = guarded
        # Nothing is ever written to this pipe. It closes when the launcher dies, which tells the children to end.
        self._lifeline, self._lifeline_writer = os.pipe()

    def answer(self, request: _Request) -> None:
        if request.modules:
            # With no guard, the libraries of a user's script are not imported.
            _preload([name for name in request.modules if self._guarded or name.startswith("orchestrator.")])
            self.connection.send(None)
        for folder in request.folders:
            pid = os.fork()
            if pid == 0:
                os.close(self.connection.fileno())
                os.close(self._lifeline_writer)
                _become_child(folder, self._lifeline)
            self.children[pid] = folder
            self.connection.send((folder, pid, None))

    def report_ended_children(self) -> None:
        for pid in list(self.children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                continue
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)  # Its loader processes may be left.
            folder = self.children.pop(pid)
            self.connection.send((folder, pid, os.waitstatus_to_exitcode(status)))


def _preload(modules: Sequence[str]) -> None:
    """Import each `module` or `module:name`, so that forked children have it already."""
    gc.disable()  # Imports make millions of objects and little garbage.
    for name in modules:
        module, _, attribute = name.partition(":")
        with forgetting_if_it_reads_a_rank(module):
            try:
                __import__(module, fromlist=[attribute] if attribute else [])
            except (Exception, SystemExit):
                # The child imports it again. There it may write, or else it meets the same error and reports it.
                traceback.print_exc()
                forget_unfinished_packages()
    gc.freeze()  # Otherwise each child's first collection copies every page.
    gc.enable()


def _become_child(folder: Path, lifeline: int) -> None:
    """In a process just forked, leave the launcher's session and signal handling, and run the trial's process."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    child.cover(folder)
    child.main(folder, lifeline)
