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

from orchestrator.guard import entry as guard
from orchestrator.guard.trial import TrialGuard
from orchestrator.node import child
from orchestrator.node.preloading import forget_unfinished_packages, forgetting_if_it_reads_a_rank
from orchestrator.trial.frames import PACKAGE


def python_calling(module: str, function: str, *arguments: int | str) -> list[str]:
    """The command for a new interpreter that finds this package, even one that came with a Ray job, uninstalled."""
    root = str(Path(PACKAGE).parent)
    find = f"import sys; sys.path.insert(0, {root!r}); import orchestrator; sys.path.append(sys.path.pop(0))"
    code = f"{find}; from {module} import {function}; {function}(*{arguments!r})"
    return [sys.executable, "-P", "-u", "-c", code]


class Launcher:
    """The node's handle on one. Sending to or reading from a dead launcher raises `OSError` or `EOFError`."""

    def __init__(self, env: Mapping[str, str], trial_guard: TrialGuard) -> None:
        self.connection, theirs = Pipe()
        self.guard, self.log = trial_guard, trial_guard.scratch / "launcher.log"
        folders = str(trial_guard.scratch), str(trial_guard.cache_layer)
        with self.log.open("ab") as output, theirs:
            self._process = subprocess.Popen(
                python_calling(__name__, "serve", theirs.fileno(), *folders),
                env=env,
                cwd=trial_guard.scratch,  # A library may write where it is imported.
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid
        """That of the guard's monitor, whose child does the work."""
        self._imported: set[str] = set()
        self._loads = 0
        self.checked = False
        """Whether `forks` has been tried since the last import."""
        self.forks = True
        """False where a forked child cannot use the GPU; each child that needs one then starts a new interpreter."""

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def load(self, modules: Sequence[str]) -> None:
        """Answered with None once they are imported. The trial that needs a dead launcher reports it."""
        if self._imported.issuperset(modules):
            return
        self._imported.update(modules)
        self._loads, self.checked = self._loads + 1, False
        with contextlib.suppress(OSError):
            self.connection.send((modules, (), self.forks))

    def await_loaded(self, seconds: float) -> None:
        """One that dies or hangs in an import is closed."""
        with contextlib.suppress(EOFError, OSError):
            while self._loads and self.connection.poll(seconds):
                self._loads -= self.connection.recv() is None
        if self._loads:
            self.close()

    def start(self, folders: Sequence[Path], gpu: bool = True) -> None:
        """A child in each. Answered with `(folder, pid, None)`, and when it ends with `(folder, pid, exit code)`."""
        self.connection.send(((), folders, self.forks or not gpu))

    def close(self) -> None:
        self.connection.close()
        self._process.kill()  # Its children see their lifeline close.
        self._process.wait()


def kill_group(pid: int) -> None:
    for kill in (os.killpg, os.kill):  # Just after the fork there is no group yet.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def serve(descriptor: int, scratch: str, cache_layer: str) -> None:
    plan = guard.confine(Path(scratch), Path(cache_layer))
    connection = Connection(descriptor)
    lifeline, held = os.pipe()
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children: dict[int, Path] = {}
    try:
        while True:
            ready = wait([connection, woken])
            if woken in ready:
                woken.recv(4096)
            if connection in ready:
                modules, folders, forks = connection.recv()
                if modules:
                    _preload([name for name in modules if not plan.refusal or name.startswith("orchestrator.")])
                    connection.send(None)
                for folder in folders:
                    if (pid := os.fork()) == 0:
                        for inherited in (descriptor, held):
                            os.close(inherited)
                        _become_child(folder, lifeline, forks)
                    children[pid] = folder
                    connection.send((folder, pid, None))
            for pid in list(children):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(pid, signal.SIGKILL)  # its loader processes
                    connection.send((children.pop(pid), pid, os.waitstatus_to_exitcode(status)))
    except (EOFError, OSError):
        for pid in children:
            kill_group(pid)
    child.leave(0)


def _preload(modules: Sequence[str]) -> None:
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


def _become_child(folder: Path, lifeline: int, forks: bool) -> None:
    os.setsid()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    child.cover(folder)  # A new interpreter would have lost the right to mount.
    if not forks:
        os.set_inheritable(lifeline, True)
        os.execv(sys.executable, python_calling(child.__name__, "main", str(folder), lifeline))
    child.main(str(folder), lifeline)
