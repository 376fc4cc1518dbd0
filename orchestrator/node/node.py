"""One machine's part in a sweep: a launcher for each framework, kept from trial to trial."""

import contextlib
import os
import random
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

from orchestrator.backends import BACKENDS
from orchestrator.node.hardware import interface_of
from orchestrator.node.launcher import Launcher
from orchestrator.node.ranks import Site, lay_out, ports_needed
from orchestrator.node.scratch import Scratch
from orchestrator.node.supervisor import supervise
from orchestrator.spec.report import Ending
from orchestrator.spec.trial import Process, Trial

USER_HOME = "ORCHESTRATOR_USER_HOME"
"""Set where Ray's daemons run with a scratch HOME. Trials get this one back."""
MAX_LAUNCHERS = 8
IMPORT_S = 600
PORTS = range(20_000, 32_768)  # above Ray's, and below those that the kernel hands to outgoing connections
DEVICE_CHECK = "orchestrator.measure.job_task:check_device"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Node:
    def __init__(self, address: str = "127.0.0.1", code_dir: Path = Path()) -> None:
        self.address, self.code_dir = address, code_dir
        self.scratch = Scratch()
        self._launchers: dict[frozenset[tuple[str, str]], Launcher] = {}
        self._checked: set[Launcher] = set()

    def site(self, trial: Trial, workers: int, gpus: Sequence[str], alone: bool) -> Site:
        self.preload([trial])  # Now, so that all nodes start their ranks, and their clocks, together.
        interface = interface_of("127.0.0.1" if alone else self.address)
        return Site(self.address, workers, free_ports(ports_needed(trial)), gpus, interface)

    def preload(self, trials: Sequence[Trial], wait: bool = True) -> None:
        """Import what they need, side by side. An import during a trial would disturb it."""
        kinds = {(*_import_time_env(trial).items(), *_modules(trial)): trial for trial in trials}
        loading = [(self._launcher(trial), _modules(trial)) for trial in list(kinds.values())[:MAX_LAUNCHERS]]
        for launcher, modules in loading:
            launcher.load(modules)
        for launcher, _ in loading if wait else ():
            launcher.await_loaded(IMPORT_S)

    def run_alone(self, trial: Trial, called_off: SimpleQueue[str] | None = None) -> list[Ending]:
        """A whole trial on this machine."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(index) for index in range(trial.workers)]
        site = self.site(trial, trial.workers, gpus[: trial.workers] if trial.device == "gpu" else (), alone=True)
        return self.run(lay_out(trial, [site])[0], called_off)

    def run(self, processes: Sequence[Process], called_off: SimpleQueue[str] | None = None) -> list[Ending]:
        first = processes[0]
        called_off = called_off or SimpleQueue()
        launcher = self._launcher(first.trial, revive=False)
        if first.trial.device == "gpu" and launcher not in self._checked:
            self._checked.add(launcher)
            check = replace(first, trial=replace(first.trial, task=DEVICE_CHECK), serves=False)
            [checked] = supervise(launcher, [check], self.code_dir, self.scratch.path, SimpleQueue())
            launcher.forks = checked.report.status == "ok"
        return supervise(launcher, processes, self.code_dir, self.scratch.path, called_off)

    def _launcher(self, trial: Trial, revive: bool = True) -> Launcher:
        env = _import_time_env(trial)
        key = frozenset(env.items())
        launcher = self._launchers.pop(key, None)
        if launcher is None or (revive and not launcher.alive):
            launcher = Launcher(_inherited_env() | self.scratch.env | env, self.scratch.path / "launcher.log")
        self._launchers[key] = launcher  # last used, last in line
        if len(self._launchers) > MAX_LAUNCHERS:
            self._launchers.pop(next(iter(self._launchers))).close()
        return launcher

    def close(self) -> None:
        while self._launchers:
            self._launchers.popitem()[1].close()
        self.scratch.close()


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
