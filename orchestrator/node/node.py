"""One machine's part in a sweep: a launcher for each framework, kept from trial to trial."""

import contextlib
import random
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from orchestrator.accelerators import ACCELERATOR
from orchestrator.guard.trial import TrialGuard, this_host
from orchestrator.node.environment import import_time_variables, inherited_variables, launcher_variables
from orchestrator.node.hardware import interface_of
from orchestrator.node.launch_lines import LaunchLines
from orchestrator.node.launcher import Launcher
from orchestrator.node.preloading import libraries
from orchestrator.node.ranks import Allocation, lay_out, ports_needed, rank_0_alone
from orchestrator.node.scratch import Scratch
from orchestrator.node.supervisor import supervise
from orchestrator.node.tasks import FollowLineTask, TouchGpuTask
from orchestrator.spec.launch import Launch
from orchestrator.spec.link import Rehearsal
from orchestrator.trial.trial import Outcome, Process, Trial

MAX_LAUNCHERS = 8
IMPORT_S = 600
PORTS = range(20_000, 32_768)  # above Ray's, and below those that the kernel hands to outgoing connections

_Variables = frozenset[tuple[str, str]]


class Node:
    """Runs this machine's processes of one trial after another. Call `allocate` and then `run`, or `run_alone`."""

    def __init__(self, address: str = "127.0.0.1", code_dir: Path = Path(), cache_layer: Path | None = None) -> None:
        """Create the node's scratch folder and guard. Pass a `cache_layer` folder for caches that must outlive it."""
        self.address = address
        self.code_dir = code_dir
        self.scratch = Scratch()
        self.guard = TrialGuard(self.scratch.path, cache_layer or self.scratch.path / "caches")
        self.trials = self.scratch.path / "trials"
        self.trials.mkdir()
        self.gpus: Sequence[str] | None = ACCELERATOR.visible_ids()
        """The GPUs that the sweep may use here. None means all."""
        self._launchers: dict[_Variables, Launcher] = {}
        """By their variables, the least recently used first."""
        self._unchecked: dict[Launcher, Trial[Any]] = {}
        """The launchers whose latest imports may have started the GPUs' runtime, each with a trial that it serves."""
        self._expected: Sequence[Trial[Any]] = ()
        self._lines = LaunchLines()
        self._line_failure: Outcome | None = None

    def prepare(self, trials: Sequence[Trial[Any]]) -> None:
        """Preload what these trials import. A script's own libraries follow once its line is known."""
        self._expected = trials
        self.preload(trials)

    def allocate(self, trial: Trial[Any], workers: int, gpus: Sequence[str], alone: bool) -> Allocation:
        """Preload the trial's imports, and return the ports, GPUs and interface for its `workers` on this node.

        `alone` means that the trial uses no other node.
        """
        self._line_failure = None if self.launch_of(trial) else self._follow_line(trial, gpus)
        self.preload([trial])  # Now, so that all nodes start their ranks, and their clocks, together.
        interface = interface_of("127.0.0.1" if alone else self.address)
        host = None if alone else this_host()
        return Allocation(self.address, workers, free_ports(ports_needed(trial)), gpus, interface, host)

    def preload(self, trials: Sequence[Trial[Any]], wait: bool = True) -> None:
        """Have launchers import the trials' modules in parallel, ahead of time so that no trial is disturbed."""
        unlike = {_import_key(trial, self.launch_of(trial) or Launch()): trial for trial in trials}
        launchers = []
        for trial in list(unlike.values())[:MAX_LAUNCHERS]:
            launch = self.launch_of(trial) or Launch()
            launcher = self._launcher(trial, launch)
            launchers.append(launcher)
            if launcher.load(self._modules(trial, launch)) and trial.resources.on_gpu:
                self._unchecked[launcher] = trial
        if wait:
            for launcher in launchers:
                launcher.await_loaded(IMPORT_S)

    def run_alone(self, trial: Trial[Any], called_off: SimpleQueue[str] | None = None) -> list[Outcome]:
        """Run a whole trial on this machine."""
        resources = trial.resources
        workers = 1 if resources.rehearsal else resources.workers
        gpus = self._first_gpus(workers) if resources.on_gpu else []
        allocation = self.allocate(trial.with_resources(workers=workers), workers, gpus, alone=True)
        if resources.rehearsal:
            return self.run([rank_0_alone(trial, allocation)], called_off)
        [processes] = lay_out(trial, [allocation])
        return self.run(processes, called_off)

    def run(self, processes: Sequence[Process], called_off: SimpleQueue[str] | None = None) -> list[Outcome]:
        """Run these processes of the trial that was last allocated, until they end or `called_off` gets a reason."""
        if self._line_failure:
            return [replace(self._line_failure, process=processes[0])]
        trial = processes[0].trial
        launch = self.launch_of(trial) or Launch()
        processes = [replace(process, launch=launch) for process in processes]
        if trial.resources.on_gpu:
            self._replace_launchers_that_hold_gpus(processes[0])
        launcher = self._launcher(trial, launch, revive=False)
        return supervise(launcher, processes, self.code_dir, self.trials, called_off or SimpleQueue())

    def launch_of(self, trial: Trial[Any]) -> Launch | None:
        """Return the training process that the trial's command line starts, or None if it must be run to tell."""
        return self._lines.launch_of(trial, self.code_dir)

    def close(self) -> None:
        while self._launchers:
            _, launcher = self._launchers.popitem()
            launcher.close()
        self.scratch.close()

    def _first_gpus(self, count: int) -> list[str]:
        return list(self.gpus[:count]) if self.gpus else [str(index) for index in range(count)]

    def _replace_launchers_that_hold_gpus(self, process: Process) -> None:
        """End each launcher in which an import has started CUDA, and start one that imports nothing in its place.

        Its children could not use a GPU, and its context would stay on one for the whole sweep. `process` lends the
        check its GPUs.
        """
        for key, launcher in list(self._launchers.items()):
            trial = self._unchecked.get(launcher)
            if not trial:
                continue
            launcher.await_loaded(IMPORT_S)
            if not launcher.alive:  # The trial that needs it reports that.
                continue
            check = replace(process, trial=Trial(trial.target, trial.resources, TouchGpuTask()), serves=False)
            if self._run_one(launcher, check).report.status != "ok":
                launcher.close()
                self._launchers[key] = Launcher(launcher.env, self.guard, preloads=False)
        self._unchecked.clear()

    def _follow_line(self, trial: Trial[Any], gpus: Sequence[str]) -> Outcome | None:
        """Run the trial's command line to learn its training process, and cache that. Return a failure, or None."""
        following = Trial(trial.target, replace(trial.resources, workers=1), FollowLineTask())
        launcher = self._launcher(following, Launch())
        launcher.load(following.task.modules())
        launcher.await_loaded(IMPORT_S)
        process = Process(following, "the launch line", self.address, {ACCELERATOR.visibility_variable: ",".join(gpus)})
        outcome = self._run_one(launcher, process)
        if outcome.report.status != "ok":
            return outcome
        self._lines.add(trial, self.code_dir, outcome.report.launch)
        self.preload([expected for expected in self._expected if self.launch_of(expected)])
        return None

    def _run_one(self, launcher: Launcher, process: Process) -> Outcome:
        [outcome] = supervise(launcher, [process], self.code_dir, self.trials, SimpleQueue())
        return outcome

    def _modules(self, trial: Trial[Any], launch: Launch) -> list[str]:
        modules = [*trial.target.modules(), *trial.task.modules()]
        if trial.resources.rehearsal:
            modules.append(Rehearsal.stage)
        if launch.argv:
            modules += libraries(launch, self.code_dir)
        return modules

    def _launcher(self, trial: Trial[Any], launch: Launch, revive: bool = True) -> Launcher:
        """Return the launcher with the variables that the trial needs, starting one if there is none."""
        env = launcher_variables(trial, launch, self.code_dir)
        gpus = self.gpus if trial.resources.on_gpu else ()
        if gpus is not None:  # A library that starts CUDA as it is imported must not find other people's GPUs.
            env[ACCELERATOR.visibility_variable] = ",".join(gpus)
        key = frozenset(env.items())
        launcher = self._launchers.pop(key, None)
        if launcher is None or (revive and not launcher.alive):
            launcher = Launcher(inherited_variables() | self.scratch.env | env, self.guard)
        self._launchers[key] = launcher
        if len(self._launchers) > MAX_LAUNCHERS:
            oldest = next(iter(self._launchers))
            self._launchers.pop(oldest).close()
        return launcher


def free_ports(count: int) -> list[int]:
    """Pick ports that nothing listens on at this moment."""
    ports: set[int] = set()
    while len(ports) < count:
        port = random.SystemRandom().choice(PORTS)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            ports.add(port)
    return list(ports)


def _import_key(trial: Trial[Any], launch: Launch) -> tuple[Any, ...]:
    """Return a key that trials share if they need the same imports under the same variables."""
    modules = (*trial.target.modules(), *trial.task.modules())
    variables = tuple(import_time_variables(trial, launch).items())
    return modules, trial.target.launch_line[:2], trial.resources.device, variables
