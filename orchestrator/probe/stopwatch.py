"""A clock that stands still while the script evaluates, and what must be put right in a window afterwards."""

import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from orchestrator.frameworks.clocks import Clock
from orchestrator.spec.report import Step, Timing

BUSY_S = 0.001  # A device that takes longer to synchronise was still working.


class Stopwatch(Clock):
    def __init__(self) -> None:
        self.device = Clock()
        self.paused_s = 0.0
        self._paused_at: float | None = None

    @property
    def standing(self) -> bool:
        return self._paused_at is not None

    @property
    def runs_behind(self) -> bool:  # type: ignore[override]
        return self.device.runs_behind

    def now(self) -> float:
        return time.perf_counter() - self.paused_s

    def mark(self) -> Any:
        return self.device.mark(), self.paused_s

    def between(self, start: Any, end: Any) -> float:
        return self.device.between(start[0], end[0]) - float(end[1] - start[1])

    def fetching(self) -> contextlib.AbstractContextManager[None]:
        return self.device.fetching()

    def waited_s(self, start: Any, end: Any, on_host_s: float) -> float:
        return self.device.waited_s(start[0], end[0], on_host_s)

    def synchronize(self) -> None:
        self.device.synchronize()

    def reset_peak_memory(self) -> None:
        self.device.reset_peak_memory()

    def peak_memory_bytes(self) -> int | None:
        return self.device.peak_memory_bytes()

    def pause(self, since: float) -> None:
        if self._paused_at is None:
            self._paused_at = self._once_idle(since)

    def resume(self, since: float) -> None:
        if self._paused_at is not None:
            self.paused_s += max(0.0, self._once_idle(since) - self._paused_at)
            self._paused_at = None

    def cancel_pause(self) -> None:
        self._paused_at = None

    def _once_idle(self, since: float) -> float:
        began = time.perf_counter()
        self.synchronize()
        now = time.perf_counter()
        return now if now - began > BUSY_S else since


def without_waiting(timing: Timing, waited_s: Sequence[float]) -> Timing:
    """Where only some ranks evaluate, the others wait for them in their next exchange. That is evaluation too."""
    typical_s = statistics.median_low(step.time_s for step in timing.steps)
    cuts_s = [max(0.0, min(each, step.time_s - typical_s)) for step, each in zip(timing.steps, waited_s, strict=True)]
    steps = [replace(step, time_s=step.time_s - cut) for step, cut in zip(timing.steps, cuts_s, strict=True)]
    return Timing(steps, timing.wall_s - sum(cuts_s))


def unrolled(timing: Timing, counts: Sequence[int]) -> Timing:
    """One compiled call can hold several optimizer steps, which share its time and samples."""
    steps = [
        Step(
            step.time_s / count,
            step.wait_s and step.wait_s / count,
            (step.samples + index) // count,
            step.tokens // count,
            step.new_epoch,
        )
        for step, count in zip(timing.steps, counts, strict=True)
        for index in range(count)
    ]
    return Timing(steps, timing.wall_s)
