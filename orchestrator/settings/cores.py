"""The cores that a rank and its loader's workers may use, their compute threads, and how busy they keep the cores."""

import contextlib
import os
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import psutil

from orchestrator.entry_points import Layer
from orchestrator.hooks import builders, events
from orchestrator.hooks.origins import CallSpan, users_call
from orchestrator.node.hardware import usable_cpus
from orchestrator.patching import around, on_import
from orchestrator.settings.places import SHELL_SUFFIXES, Places
from orchestrator.spec.launch import CORES_VARIABLE
from orchestrator.spec.setting import CoreUse, Setting, SettingKey, Where
from orchestrator.trial.trial import Process

AFFINITY = SettingKey("affinity", "environment", "affinity")
THREADS = SettingKey("threads", "environment", "threads")
_WARM_UP_STEPS = 3


class Cores:
    """Notes a narrowed affinity and too many threads, and undoes those that `resets` names."""

    def __init__(self, resets: Collection[SettingKey], process: Process) -> None:
        self._resets = resets
        self._resources = process.trial.resources
        self._at_start = os.sched_getaffinity(0)
        on_nodes = [share.node.hardware.cores for share in self._resources.placement.shares]
        self._on_node = min(on_nodes, default=len(self._at_start))
        self._usable = usable_cpus()
        self._ranks_here = int(process.env.get("LOCAL_WORLD_SIZE", 1))
        self._fair_threads = max(1, self._usable // self._ranks_here)
        self._bound_at: CallSpan | None = None
        self._threads_set_at: CallSpan | None = None
        self._fewest_cores = len(self._at_start)
        self._steps = 0
        self._began: tuple[float, float] | None = None
        """The clock and the CPU time once warm-up was over."""
        self._really_bind = os.sched_setaffinity

        around(os, "sched_setaffinity", self._bind)
        around(psutil.Process, "cpu_affinity", self._bind_by_psutil)
        builders.THREADS.before(Layer.TUNING, self._threads_set)
        events.subscribe(events.Stepped, self._stepped)
        if THREADS in resets:
            on_import("torch", lambda torch: torch.set_num_threads(self._fair_threads))

    @property
    def is_bound(self) -> bool:
        """Whether this rank, or a process of its own, may use fewer cores than any node of the trial has."""
        return self._fewest_cores < self._on_node

    def settings(self, places: Places) -> Iterator[Setting]:
        """Yield the affinity if the job or its launch line narrowed it, and the threads if they outnumber the cores."""
        by_line = CORES_VARIABLE if CORES_VARIABLE in os.environ else None
        if by_line or self._fewest_cores < len(self._at_start):
            where = places.of_call(self._bound_at)
            if not where.file:  # A loader's worker may have bound itself, and cannot tell us.
                binds = r"\b(sched_setaffinity|cpu_affinity|taskset|numactl)\b"
                where = places.search(binds, (".py", *SHELL_SUFFIXES)) or where
            facts = {"bound_to": self._fewest_cores, "cores": self._on_node, "by_line": bool(by_line)}
            text = "its CPU affinity"
            yield Setting(AFFINITY, "affinity", text, where, variable=by_line, suspicion=1.0, facts=dict(facts))

        threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else 0
        is_scripts_choice = self._threads_set_at or self._resources.launcher_threads
        if threads > self._fair_threads and is_scripts_choice:
            where = places.of_call(self._threads_set_at)
            if not where.file and "OMP_NUM_THREADS" in os.environ:
                where = places.of_variable("OMP_NUM_THREADS")
                where = replace(where, code=where.code or f"OMP_NUM_THREADS={threads}")
            facts = {"threads": threads, "ranks": self._ranks_here, "cores": self._usable}
            text = f"{threads} threads"
            yield Setting(THREADS, "threads", text, where, self._fair_threads, suspicion=1.0, facts=dict(facts))

    def use(self, loader_workers: int, loader: Where) -> CoreUse | None:
        """Return how many cores this rank has kept busy since its warm-up, or None if it took no step after that."""
        if not self._began:
            return None
        began_at, cpu_then_s = self._began
        busy = (_cpu_s() - cpu_then_s) / (time.perf_counter() - began_at)
        return CoreUse(busy, self._usable, 1 + loader_workers, loader)

    def _bind(self, original: Any, pid: int, cores: Any) -> None:
        self._bound_at = users_call()
        if AFFINITY not in self._resets:
            original(pid, cores)

    def _bind_by_psutil(self, original: Any, process: Any, cpus: Any = None) -> Any:
        if cpus is None:
            return original(process)
        return self._bind(original, process, cpus)

    def _threads_set(self, construction: builders.Construction) -> None:
        self._threads_set_at = construction.origin.span
        if THREADS in self._resets:
            construction.args[0] = min(construction.args[0], self._fair_threads)

    def _stepped(self, _: events.Stepped) -> None:
        """Read the affinities after the first step, when the loader's workers have started."""
        self._steps += 1
        if self._steps == _WARM_UP_STEPS:
            self._began = (time.perf_counter(), _cpu_s())
        if self._steps > 1:
            return
        for process in _family():
            with contextlib.suppress(OSError, psutil.Error):
                self._fewest_cores = min(self._fewest_cores, len(os.sched_getaffinity(process.pid)))
                if AFFINITY in self._resets:  # Native code, such as OpenMP's, binds threads without our hooks.
                    for thread in process.threads():
                        self._really_bind(thread.id, self._at_start)


def _family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def _cpu_s() -> float:
    """Return the CPU time of this process and of all that it has started, ended or not."""
    total_s = 0.0
    for process in _family():
        with contextlib.suppress(psutil.Error):
            total_s += sum(process.cpu_times()[:4])
    return total_s
