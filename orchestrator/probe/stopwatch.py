"""A clock that stands still while the script evaluates, and what must be put right in a window afterwards."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.frameworks.clocks import Clock
from orchestrator.spec.report import Step, Timing

BUSY_S = 0.001  # A device that takes longer to synchronise was still working.


class _StopwatchMark(NamedTuple):
    on_device: Any
    paused_s: float


class Stopwatch(Clock):
    """Wraps the device's clock, and takes the pauses out of all that it measures."""

    def __init__(self) -> None:
        self.device = Clock()
        self.paused_s = 0.0
        self.ahead_s: Callable[[], float] = lambda: 0.0
        """How far the device's time is ahead of the host's. Only a simulated device's can be."""
        self._paused_at: float | None = None

    @property
    def standing(self) -> bool:
        return self._paused_at is not None

    @property
    def standing_since(self) -> float:
        """The host's time at which the present pause began. The device had finished its training by then."""
        return self._paused_at or 0.0

    @property
    def runs_behind(self) -> bool:  # type: ignore[override]
        return self.device.runs_behind

    @property
    def marks_in_queue(self) -> bool:  # type: ignore[override]
        return self.device.marks_in_queue

    def now(self) -> float:
        return time.perf_counter() - self.paused_s

    def mark(self) -> Any:
        return _StopwatchMark(self.device.mark(), self.paused_s)

    def between(self, start: Any, end: Any) -> float:
        return self.device.between(start.on_device, end.on_device) - float(end.paused_s - start.paused_s)

    def fetching(self) -> contextlib.AbstractContextManager[None]:
        return self.device.fetching()

    def waited_s(self, start: Any, end: Any, on_host_s: float) -> float:
        return self.device.waited_s(start.on_device, end.on_device, on_host_s)

    def wait_for(self, mark: Any) -> None:
        self.device.wait_for(mark.on_device)

    def synchronize(self) -> None:
        self.device.synchronize()

    def reset_peak_memory(self) -> None:
        self.device.reset_peak_memory()

    def peak_memory_bytes(self) -> int | None:
        return self.device.peak_memory_bytes()

    def pause(self, since: float) -> None:
        """Stop the clock as of the earlier time `since`, or as of now if the device was still busy."""
        if self._paused_at is None:
            self._paused_at = self._once_idle(since)

    def resume(self, since: float) -> None:
        """Restart a stopped clock as of the earlier time `since`, or as of now if the device was still busy."""
        if self._paused_at is not None:
            self.paused_s += max(0.0, self._once_idle(since) - self._paused_at)
            self._paused_at = None

    def cancel_pause(self) -> None:
        """Restart the clock as if it had not been stopped."""
        self._paused_at = None

    def _once_idle(self, since: float) -> float:
        """Wait for the device. Return the present if it was still working, and otherwise `since`."""
        began = time.perf_counter()
        self.synchronize()
        now = time.perf_counter()
        return (now if now - began > BUSY_S else since) + self.ahead_s()


def without_waiting(timing: Timing, waited_s: Sequence[float]) -> Timing:
    """Take out of each step the time for which this rank waited while another validated, down to a typical step.

    Where only some ranks validate, the others wait for them in their next gradient sync. That is validation too.
    """
    typical_s = statistics.median_low(step.time_s for step in timing.steps)
    steps = []
    wall_s = timing.wall_s
    for step, step_waited_s in zip(timing.steps, waited_s, strict=True):
        cut_s = max(0.0, min(step_waited_s, step.time_s - typical_s))
        steps.append(replace(step, time_s=step.time_s - cut_s))
        wall_s -= cut_s
    return Timing(steps, wall_s)


def unrolled(timing: Timing, counts: Sequence[int]) -> Timing:
    """Split each compiled call that held several optimizer steps into those steps, which share its time and samples."""
    steps = []
    for call, count in zip(timing.steps, counts, strict=True):
        wait_s = None if call.wait_s is None else call.wait_s / count
        for index in range(count):
            samples = (call.samples + index) // count  # These add up to the call's, whatever the remainder.
            generation_s = 0.0 if index else call.generation_s
            steps.append(Step(call.time_s / count, wait_s, samples, call.tokens // count, call.new_epoch, generation_s))
    return Timing(steps, timing.wall_s)
