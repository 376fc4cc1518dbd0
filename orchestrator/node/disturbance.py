"""Notices what slows a trial from outside: other work on its cores or GPUs, a hypervisor, and throttling.

It looks on from the node's own process, so it adds nothing to a rank's step.
"""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.accelerators import ACCELERATOR
from orchestrator.accelerators.base import NOTABLE_SHARE
from orchestrator.node.load import CoreLoad, Load
from orchestrator.spec.hardware import Disturbance

LOOK_S = 0.25
"""The least time between two readings."""
SHORTEST_S = 0.45
"""The shortest stretch that is judged. The kernel counts in hundredths of a second, so less says nothing."""
NOTABLE_CORES = 0.15
NOTABLE_DELAY = 0.05
"""The share of the time that counts as a delay. A verdict calls smaller differences the same."""
CROWDED = 1 / 3
"""Others that use this share of the cores slow a computing trial through the caches and sibling threads."""


class _Reading(NamedTuple):
    """The load between two looks."""

    ended_at: float
    span_s: float
    load: Load


class DisturbanceMonitor:
    """Records the node's load during a trial. Make it before the processes start, and call `look` often."""

    def __init__(self, launcher: int, gpus: Sequence[str]) -> None:
        self._cores = CoreLoad(launcher)
        self._gpus = [ACCELERATOR.load(gpu_id) for gpu_id in gpus]
        self._started_at = self._looked_at = time.monotonic()
        self._readings: list[_Reading] = []

    def look(self) -> None:
        """Record the CPU and GPU load since the last reading, if at least `LOOK_S` has passed."""
        now = time.monotonic()
        span_s = now - self._looked_at
        if span_s < LOOK_S:
            return
        load = self._cores.since_last()
        for gpu in self._gpus:
            for slowdown, share in gpu.slowdowns(self._cores.trial_pids):
                load.slowed_s[slowdown] = share * span_s
        self._readings.append(_Reading(now, span_s, load))
        self._looked_at = now

    def memory_held(self) -> str:
        """Return text like `40% of GPU 0` for the GPUs whose memory others held at the start, or an empty string."""
        occupied = [gpu for gpu in self._gpus if gpu.held_share >= NOTABLE_SHARE]
        return ", ".join(f"{gpu.held_share:.0%} of {gpu.name}" for gpu in occupied)

    def found(self, after_s: float, window_s: float) -> tuple[Disturbance, ...]:
        """Return the worst disturbance of each kind since the timed window began, `after_s` into the trial.

        A stretch as long as that window slides over the readings, so later windows are judged as the first is.
        """
        readings = [reading for reading in self._readings if reading.ended_at > self._started_at + after_s]
        covered_s = sum(reading.span_s for reading in readings)
        stretch_s = max(SHORTEST_S, min(window_s, covered_s - 1e-6))

        disturbances: list[Disturbance] = []
        for first in range(len(readings)):
            load = Load()
            span_s = 0.0
            for reading in readings[first:]:
                load.add(reading.load)
                span_s += reading.span_s
                if span_s >= stretch_s:
                    disturbances += self._judge(load, span_s)
                    break

        disturbances.sort(key=lambda disturbance: disturbance.share)
        worst_by_kind = {disturbance.what: disturbance for disturbance in disturbances}
        return tuple(worst_by_kind.values())

    def _judge(self, load: Load, span_s: float) -> Iterator[Disturbance]:
        """Yield the disturbances in one stretch of `span_s` seconds."""
        # A large machine has room for others too, so they count only if the trial waited for a core or was crowded.
        cores = len(self._cores.allowed)
        others_cores = (load.busy_s - load.ours_s) / span_s
        waited_share = max(load.waited_s.values(), default=0) / span_s
        computes_on_cpus = not self._gpus and load.trial_s / span_s > 0.5
        crowded = computes_on_cpus and others_cores >= CROWDED * cores
        if others_cores >= NOTABLE_CORES and (waited_share >= NOTABLE_DELAY or crowded):
            share = max(min(waited_share, others_cores), NOTABLE_DELAY)
            yield Disturbance("other processes on the cores", share, f"{others_cores:.1f} of {cores} cores")

        if load.stolen_s / span_s >= NOTABLE_CORES:
            share = load.stolen_s / (load.stolen_s + load.busy_s)
            if share >= NOTABLE_DELAY:
                yield Disturbance("stolen CPU time", share, f"{share:.0%} of the time")

        for slowdown, seconds in load.slowed_s.items():
            share = seconds / span_s
            if share >= NOTABLE_SHARE:
                yield Disturbance(slowdown.what, share, f"{min(share, 1):.0%} of the time on {slowdown.where}")
