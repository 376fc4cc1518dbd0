"""One machine's part in a sweep: a launcher for each framework, kept from trial to trial."""

import contextlib
import os
import random
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from queue import SimpleQueue

from orchestrator import workloads
from orchestrator.backends import BACKENDS, session_name
from orchestrator.guard import caches, plan
from orchestrator.guard.trial import TrialGuard, this_host
from orchestrator.node.hardware import interface_of
from orchestrator.node.launcher import Launcher
from orchestrator.node.preloading import libraries
from orchestrator.node.ranks import Site, lay_out, ports_needed, rank_0_alone
from orchestrator.node.scratch import Scratch
from orchestrator.node.supervisor import supervise
from orchestrator.spec.launch import Launch, plain_launch, without_variables
from orchestrator.spec.report import Ending
from orchestrator.trial.trial import LINE_TASK, SCRIPT_TASK, Process, Trial

USER_HOME = "ORCHESTRATOR_USER_HOME"
"""Set where Ray's daemons run with a scratch HOME. Trials get this one back."""
MAX_LAUNCHERS = 8
IMPORT_S = 600
PORTS = range(20_000, 32_768)  # above Ray's, and below those that the kernel hands to outgoing connections
DEVICE_CHECK = "orchestrator.measure.job:check_device"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Node:
    def __init__(self, address: str = "127.0.0.1", code_dir: Path = Path(), cache_layer: Path | None = None) -> None:
        """`cache_layer` is for a sweep that outlasts this object."""
        self.address, self.code_dir = address, code_dir
        self.scratch = Scratch()
        self.guard = TrialGuard(self.scratch.path, cache_layer or self.scratch.path / "caches")
        self._launchers: dict[frozenset[tuple[str, str]], Launcher] = {}
        self.trials = self.scratch.path / "trials"
        self.trials.mkdir()
        self._lines: dict[tuple[tuple[str, ...], str], Launch] = {}
        self._failure: Ending | None = None

    def site(self, trial: Trial, workers: int, gpus: Sequence[str], alone: bool) -> Site:
        self._failure = (
            self._follow_line(trial, gpus) if trial.task == SCRIPT_TASK and not self.launch_of(trial) else None
        )
        self.preload([trial])  # Now, so that all nodes start their ranks, and their clocks, together.
        interface = interface_of("127.0.0.1" if alone else self.address)
        return Site(
            self.address, workers, free_ports(ports_needed(trial)), gpus, interface, None if alone else this_host()
        )

    def preload(self, trials: Sequence[Trial], wait: bool = True) -> None:
        """Import what they need, side by side. An import during a trial would disturb it."""
        kinds = {
            (trial.backend, trial.task, trial.script[:2] or trial.workload, *_import_time_env(trial).items()): trial
            for trial in trials
        }
        loading = [(self._launcher(trial), self._modules(trial)) for trial in list(kinds.values())[:MAX_LAUNCHERS]]
        for launcher, modules in loading:
            launcher.load(modules)
        for launcher, _ in loading if wait else ():
            launcher.await_loaded(IMPORT_S)

    def run_alone(self, trial: Trial, called_off: SimpleQueue[str] | None = None) -> list[Ending]:
        """A whole trial on this machine."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(index) for index in range(trial.workers)]
        real = 1 if trial.rehearsal else trial.workers
        site = self.site(replace(trial, workers=real), real, gpus[:real] if trial.device == "gpu" else (), alone=True)
        return self.run([rank_0_alone(trial, site)] if trial.rehearsal else lay_out(trial, [site])[0], called_off)

    def run(self, processes: Sequence[Process], called_off: SimpleQueue[str] | None = None) -> list[Ending]:
        if failure := self._failure:
            return [replace(failure, process=process) for process in processes[:1]]
        launch = self.launch_of(processes[0].trial) or Launch()
        processes = [replace(process, launch=launch) for process in processes]
        first, launcher = processes[0], self._launcher(processes[0].trial, revive=False)
        if first.trial.device == "gpu" and not launcher.checked:
            check = replace(first, trial=replace(first.trial, task=DEVICE_CHECK), serves=False)
            [checked] = supervise(launcher, [check], self.code_dir, self.trials, SimpleQueue())
            launcher.checked, launcher.forks = True, checked.report.status == "ok"
        return supervise(launcher, processes, self.code_dir, self.trials, called_off or SimpleQueue())

    def launch_of(self, trial: Trial) -> Launch | None:
        """None for a job, and for a line that has yet to be followed."""
        if not trial.script or trial.task == LINE_TASK:
            return None
        if trial.start != "line" and (launch := plain_launch(trial.script, self.code_dir)):
            return launch
        for (words, setting), launch in self._lines.items():
            # What a launcher only passes on may differ. A shell script could have done anything with it.
            kept = len(words) - (0 if launch.files else _shared_ending(words, launch.argv[1:]))
            if (len(words), words[:kept], setting) == (
                len(trial.script),
                trial.script[:kept],
                self._setting(trial, launch),
            ):
                return replace(launch, argv=launch.argv[: len(launch.argv) - len(words) + kept] + trial.script[kept:])
        return None

    def _setting(self, trial: Trial, launch: Launch) -> str:
        """All else that a line's outcome can depend on. A shell script may count the GPUs."""
        return f"{self.code_dir} {trial.env} {trial.workers if launch.files and trial.device == 'gpu' else ''}"

    def _follow_line(self, trial: Trial, gpus: Sequence[str]) -> Ending | None:
        """Once on each node, for all the trials of that line. Returns how it failed, if it did."""
        alone = replace(trial, task=LINE_TASK, workers=1)
        self.preload([alone])
        process = Process(alone, "the launch line", self.address, {"CUDA_VISIBLE_DEVICES": ",".join(gpus)})
        [ending] = supervise(self._launcher(alone), [process], self.code_dir, self.trials, SimpleQueue())
        if ending.report.launch:
            self._lines[trial.script, self._setting(trial, ending.report.launch)] = ending.report.launch
        return None if ending.report.launch else ending

    def _modules(self, trial: Trial) -> list[str]:
        backend, task = BACKENDS[trial.backend], trial.task.partition(":")[0]
        if trial.task == LINE_TASK:
            return [task]
        modules = [session_name(trial.backend, trial.tensor_parallel).partition(":")[0], task]
        if workloads.hf_source(trial.workload):
            modules.append(workloads.HF_JOB)
        elif not trial.script and trial.workload in workloads.WORKLOADS:
            modules.append(workloads.reference(trial.workload, backend.framework))
        modules += ["orchestrator.rehearsal.rank.stage"] if trial.rehearsal else []
        if launch := self.launch_of(trial):
            modules += [f"orchestrator.probe.{backend.framework}.steps", *libraries(launch, self.code_dir)]
        return modules

    def _launcher(self, trial: Trial, revive: bool = True) -> Launcher:
        launch = self.launch_of(trial) or Launch()
        env = _import_time_env(trial)
        if threads := launch.env.get("OMP_NUM_THREADS"):  # Our limits on the other pools would overrule it.
            env |= dict.fromkeys(THREAD_VARIABLES, threads)
        env |= launch.env
        if path := (os.environ | env).get("PYTHONPATH"):  # The launcher works in another folder.
            home = self.code_dir / launch.cwd if "PYTHONPATH" in launch.env else Path()
            env["PYTHONPATH"] = ":".join(str((home / entry).absolute()) for entry in path.split(":"))
        env |= guard_variables(trial, _inherited_env() | env, self.code_dir, self.code_dir / launch.cwd)
        key = frozenset(env.items())
        launcher = self._launchers.pop(key, None)
        if launcher is None or (revive and not launcher.alive):
            launcher = Launcher(_inherited_env() | self.scratch.env | env, self.guard)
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


def guard_variables(trial: Trial, env: Mapping[str, str], sweep_folder: Path, cwd: Path) -> dict[str, str]:
    """The variables that the guard reads, with whole paths: a launcher works in another folder than the job."""
    on_the_line = without_variables(trial.script)[0]
    chosen = {name: value for name, value in {**env, **on_the_line}.items() if name in plan.VARIABLES}
    if plan.WRITABLE in chosen:
        folders = [Path(folder).expanduser() for folder in chosen[plan.WRITABLE].split(":") if folder]
        chosen[plan.WRITABLE] = ":".join(str((sweep_folder / folder).absolute()) for folder in folders)
    return chosen | caches.absolute(env, cwd.absolute())


def _inherited_env() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in ("CUDA_VISIBLE_DEVICES", "TF_CONFIG")}
    if USER_HOME in env:
        env["HOME"] = env.pop(USER_HOME)
    return env


def _shared_ending(a: Sequence[str], b: Sequence[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(reversed(a), reversed(b), strict=False))))


def free_ports(count: int) -> list[int]:
    ports: set[int] = set()
    while len(ports) < count:
        port = random.SystemRandom().choice(PORTS)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            ports.add(port)
    return list(ports)
