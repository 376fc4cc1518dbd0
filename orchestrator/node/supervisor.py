"""Runs a trial's processes on this node and sees them end, whatever they do."""

import contextlib
import os
import pickle
import random
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue

import psutil

from orchestrator.backends import BACKENDS
from orchestrator.node import child, postmortem
from orchestrator.node.hardware import interface_of
from orchestrator.node.launcher import Launcher, kill_group
from orchestrator.node.ranks import Site, ports_needed
from orchestrator.spec.trial import Ending, Process, Report, Trial

USER_HOME = "ORCHESTRATOR_USER_HOME"
"""Set where Ray's daemons run with a scratch HOME. Trials get this one back."""
MAX_LAUNCHERS = 8
MAX_LOG_BYTES = 200_000
POLL_S = 0.1
IMPORT_S = 600
MEMORY_FULL_PERCENT = 93  # At 95 Ray kills workers of its own choosing.
PORTS = range(20_000, 32_768)  # above Ray's, and below those that the kernel hands to outgoing connections
DEVICE_CHECK = "orchestrator.measure.job_task:check_device"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
CHOSEN_BY_USER = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


@dataclass
class _Child:
    process: Process
    folder: Path
    pid: int | None = None
    code: int | None = None

    def report(self) -> Report:
        path = self.folder / child.REPORT
        return pickle.loads(path.read_bytes()) if path.exists() else Report()


class Node:
    def __init__(self, address: str, code_dir: Path = Path()) -> None:
        self.address, self.code_dir = address, code_dir
        self.scratch = Path(tempfile.mkdtemp(prefix="orchestrator-"))
        self._launchers: dict[frozenset[tuple[str, str]], Launcher] = {}
        self._checked: set[Launcher] = set()

    def site(self, trial: Trial, workers: int, gpus: Sequence[str], alone: bool) -> Site:
        self.preload([trial])  # Now, so that all nodes start their ranks, and their clocks, together.
        interface = interface_of("127.0.0.1" if alone else self.address)
        return Site(self.address, workers, free_ports(ports_needed(trial)), gpus, interface)

    def preload(self, trials: Sequence[Trial]) -> None:
        """Import what they need, side by side, and wait: an import during a trial would disturb it."""
        loading = [(self._launcher(trial), _modules(trial)) for trial in trials[:MAX_LAUNCHERS]]
        for launcher, modules in loading:
            with contextlib.suppress(EOFError, OSError):  # The trial that needs a dead launcher reports it.
                launcher.load(modules)
        for launcher, _ in loading:
            launcher.await_loaded(IMPORT_S)

    def run(self, processes: Sequence[Process], called_off: SimpleQueue[str] | None = None) -> list[Ending]:
        """Returns once all are done, one has failed, time is up, or `called_off` is given a reason."""
        first = processes[0]
        called_off = called_off or SimpleQueue()
        launcher = self._launcher(first.trial, revive=False)
        if first.trial.device == "gpu" and launcher not in self._checked:
            self._checked.add(launcher)
            check = replace(first, trial=replace(first.trial, task=DEVICE_CHECK), serves=False)
            launcher.forks = self._run(launcher, [check], SimpleQueue())[0].report.status == "ok"
        return self._run(launcher, processes, called_off)

    def _launcher(self, trial: Trial, revive: bool = True) -> Launcher:
        env = _import_time_env(trial)
        key = frozenset(env.items())
        launcher = self._launchers.pop(key, None)
        if launcher is None or (revive and not launcher.alive):
            launcher = Launcher(_inherited_env() | env, self.scratch / "launcher.log")
        self._launchers[key] = launcher  # last used, last in line
        if len(self._launchers) > MAX_LAUNCHERS:
            self._launchers.pop(next(iter(self._launchers))).close()
        return launcher

    def close(self) -> None:
        while self._launchers:
            self._launchers.popitem()[1].close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _run(self, launcher: Launcher, processes: Sequence[Process], called_off: SimpleQueue[str]) -> list[Ending]:
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as scratch:
            children = [_Child(process, Path(scratch, str(index))) for index, process in enumerate(processes)]
            for each in children:
                each.folder.mkdir()
                chosen = {name for name in CHOSEN_BY_USER if name in os.environ or name in each.process.trial.env}
                env = {name: value for name, value in each.process.env.items() if name not in chosen}
                spec = (replace(each.process, env=env), str(self.code_dir))
                (each.folder / child.SPEC).write_bytes(pickle.dumps(spec))
            kills = postmortem.kernel_oom_kills()
            try:
                launcher.start([each.folder for each in children], gpu=processes[0].trial.device == "gpu")
                why = _supervise(launcher, children, called_off)
                running = [each for each in children if each.code is None]
                if why == "timeout":
                    _ask_for_stacks(running)
                _stop(launcher, running)
            except (EOFError, OSError):
                launcher.close()
                error = f"the process that starts trials died. Its last output:\n{_tail(launcher.log, 2000)}"
                return [Ending(process, Report("failed", error), "") for process in processes]
            out_of_memory = postmortem.kernel_oom_kills() > kills
            return [_ending(each, why if each in running else None, out_of_memory) for each in children]


def _supervise(launcher: Launcher, children: list[_Child], called_off: SimpleQueue[str]) -> str:
    """Why waiting stopped: `timeout`, `memory` or `over`."""
    deadline = time.monotonic() + children[0].process.trial.timeout_s
    trainers = [each for each in children if not each.process.serves]
    while any(each.pid is None for each in children):
        _hear(launcher, children)
    while not any(each.code for each in children) and not (trainers and all(each.code == 0 for each in trainers)):
        if launcher.connection.poll(POLL_S):
            _hear(launcher, children)
        elif not called_off.empty():
            return called_off.get()
        elif time.monotonic() > deadline:
            return "timeout"
        elif psutil.virtual_memory().percent > MEMORY_FULL_PERCENT:
            return "memory"
    return "over"


def _hear(launcher: Launcher, children: list[_Child]) -> None:
    folder, pid, code = launcher.connection.recv()
    for each in children:
        if each.folder == folder:
            each.pid, each.code = pid, code


def _ask_for_stacks(running: list[_Child]) -> None:
    for each in running:
        if each.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(each.pid, signal.SIGUSR1)
    time.sleep(0.3)


def _stop(launcher: Launcher, running: list[_Child]) -> None:
    for each in running:
        if each.pid:
            kill_group(each.pid)
    # A process stuck in a device driver cannot be killed, and must not hold up the sweep.
    while any(each.code is None for each in running) and launcher.connection.poll(10):
        _hear(launcher, running)


def _ending(each: _Child, why: str | None, out_of_memory: bool) -> Ending:
    """`why` is given for a process that was stopped from here."""
    report, log = each.report(), _tail(each.folder / child.LOG, MAX_LOG_BYTES)
    if report.status is not None:
        return Ending(each.process, report, log)
    stopped = why == "over"
    if why == "timeout":
        stacks = _tail(each.folder / child.STACKS, MAX_LOG_BYTES)
        place, stopped = postmortem.where_stuck(stacks)
        report.status, report.error = "timeout", f"not done after {each.process.trial.timeout_s:g} s; {place}"
        if each.process.trial.script:
            report.error += ". If it was training, the probe saw too few steps: see orchestrator.step."
            report.error += postmortem.last_output(log)
        log += stacks
        stopped = stopped or each.process.serves
    elif why == "memory":
        report.status, report.error = "oom", "the node's memory was full"
    elif why is None:
        report.status, report.error = postmortem.silent_death(each.code or 0, out_of_memory, log)
    return Ending(each.process, report, log, stopped)


def _tail(path: Path, size: int) -> str:
    if not path.exists():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read().decode(errors="replace")


def _import_time_env(trial: Trial) -> dict[str, str]:
    env = dict.fromkeys(THREAD_VARIABLES, str(trial.threads))
    env["KERAS_BACKEND"] = BACKENDS[trial.backend].framework
    env["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asking whether there is a GPU must not start CUDA before the fork.
    env["CUDA_DEVICE_ORDER"] = os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the order of Ray and NVML
    return env | trial.env


def _inherited_env() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in ("CUDA_VISIBLE_DEVICES", "TF_CONFIG")}
    if USER_HOME in env:
        env["HOME"] = env.pop(USER_HOME)
    return env


def _modules(trial: Trial) -> list[str]:
    session = BACKENDS[trial.backend].session.partition(":")[0]
    return [f"orchestrator.backends.{session}", trial.task.partition(":")[0]]


def free_ports(count: int) -> list[int]:
    ports: set[int] = set()
    while len(ports) < count:
        port = random.SystemRandom().choice(PORTS)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            ports.add(port)
    return list(ports)
