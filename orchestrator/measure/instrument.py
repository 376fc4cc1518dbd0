"""The base of whatever follows training step by step: the meter, the profiler and the tracer."""

import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from orchestrator.frameworks.clocks import Clock
from orchestrator.measure.pauses import pauses, without
from orchestrator.measure.peers import Peers
from orchestrator.spec.report import Step, Timing, Trained
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Process

Steps = Generator[None, None, Timing]
"""A generator that yields once for each step that it needs, and returns their timing."""


@dataclass(frozen=True)
class Window:
    """A run of steps that is timed as a whole, and the costs that training must leave out meanwhile."""

    name: str
    replay: bool = False
    """Batches come from a ring in device memory, and not from the loader."""
    exchange: bool = True
    """Ranks sync their gradients."""
    solo: bool = False
    """Only rank 0 trains."""
    without: str | None = None
    """One kind of traffic that is left out."""


TRAIN = Window("train")


class Training(Protocol):
    """What an instrument asks of the training that it follows."""

    @property
    def windows(self) -> Sequence[str]:
        """The diagnostic windows that it can run. They are read after the timed window, and are alike on all ranks."""

    def drain(self, step_time_s: float) -> None:
        """Throw away prefetched batches, so that they do not hide a slow loader."""

    def inspect(self) -> Trained:
        """Describe the model and the data as they stand."""

    def corrected(self, timing: Timing) -> Timing:
        """Return the last window's timing after this training's adjustments, such as removing validation time."""


class _EndedStep(NamedTuple):
    mark: Any
    wait_on_host_s: float | None
    samples: int
    new_epoch: bool
    generation_s: float


class Instrument(ABC):
    """Decides, step by step, what training does next and when it has done enough.

    An instrument owns no loop. Whoever trains calls `step_done` after each optimizer step and reads `window` before
    the next, so a job's loop, Keras's `fit` and an unedited script all follow the same rules. A subclass writes its
    rules in `_protocol`, as straight-line code in a generator: each `yield` waits for one step.

    Make it before the job is built, and call `begin` just before the first step.
    """

    replays = False
    """Whether some of its windows replay batches, so that training must keep a few."""
    weighs_tensors = False
    """Whether it wants the memory of a large job's tensors counted on CPUs, which slows the first step."""

    def __init__(self, process: Process, reporter: Reporter) -> None:
        self.window = TRAIN
        self._trial = process.trial
        self._reporter = reporter
        self._ended: list[_EndedStep] = []
        self._generation_s = 0.0

    def script_starts(self) -> None:  # noqa: B027
        """Do any last set-up just before a script's first line, with all hooks in place. By default, none."""

    def begin(self, training: Training, peers: Peers, clock: Clock) -> None:
        """Start the clock for the first step."""
        self._training = training
        self._peers = peers
        self._clock = clock
        self._rules = self._protocol()
        next(self._rules)

    def generated(self, seconds: float) -> None:
        """Note how long the step that is about to be recorded spent making its own training data."""
        self._generation_s = seconds

    def step_done(self, samples: int, wait_s: float | None, new_epoch: bool = False) -> bool:
        """Record a step, and return whether more are needed."""
        self._ended.append(_EndedStep(self._clock.mark(), wait_s, samples, new_epoch, self._generation_s))
        report = self._reporter.report
        if report.first_step_ended_at is None:
            report.first_step_ended_at = time.time()
        try:
            next(self._rules)
        except StopIteration:
            return False
        return True

    def cut_epoch(self, true_steps: float) -> int | None:
        """Return the steps to shorten an epoch to, given its real length, or None to leave it whole."""
        return None

    def ended_early(self, steps_so_far: Timing | None) -> bool:
        """Save a report for a script that ended before the instrument was done. Return False if there is none.

        `steps_so_far` is given if there were enough steps to time, and all ranks ended after the same one.
        """
        return False

    @abstractmethod
    def _protocol(self) -> Generator[None, None, None]:
        """Follow training until the report is complete and saved."""

    def _steps(self, count: int) -> Steps:
        """Yield once for each of `count` steps, and return their timing. Only the two ends wait for the device."""
        clock = self._clock
        clock.synchronize()
        self._ended = []
        began = clock.now()
        start_mark = clock.mark()
        for _ in range(count):
            yield
        clock.synchronize()
        wall_s = clock.now() - began

        steps = self._read(start_mark, self._ended)
        return _as_if_under_way(Timing(steps, wall_s), [step.wait_on_host_s or 0 for step in self._ended])

    def _steps_under_way(self, count: int) -> Steps:
        """Time so many steps as they go in the middle of a run.

        The first step after a synchronisation is unlike the others: the device has nothing queued to hide its loading
        behind, and loader workers have had a head start. Where the device keeps the time, that step goes untimed.
        """
        if not self._clock.marks_in_queue:
            return (yield from self._steps(count))
        self._ended = []
        for _ in range(1 + count):
            yield
        self._clock.synchronize()
        untimed, *timed = self._ended
        steps = self._read(untimed.mark, timed)
        return Timing(steps, sum(step.time_s for step in steps))

    def _read(self, start_mark: Any, ended: Sequence[_EndedStep]) -> list[Step]:
        """Return the device's times for the steps that follow a mark. It must have finished them."""
        marks = [start_mark, *(step.mark for step in ended)]
        steps = []
        for (start, end), step in zip(pairwise(marks), ended, strict=True):
            wait_s = step.wait_on_host_s
            if wait_s:
                wait_s = self._clock.waited_s(start, end, wait_s)
            time_s = self._clock.between(start, end)
            steps.append(Step(time_s, wait_s, step.samples, new_epoch=step.new_epoch, generation_s=step.generation_s))
        return steps

    def _agreed_step_s(self, timing: Timing) -> float:
        """Return the slowest rank's usual step time, so that all ranks plan the same number of steps."""
        return max(1e-6, *self._peers.gather(self._usual_step_s(timing)))

    def _usual_step_s(self, timing: Timing) -> float:
        """Return the mean step time, leaving out unusually long steps unless the script is a Ray Train one."""
        if not self._trial.target.starts_own_workers:
            timing = without(timing, pauses([timing.steps]))
        return timing.wall_s / len(timing.steps)


def _as_if_under_way(timing: Timing, waits_on_host_s: Sequence[float]) -> Timing:
    """Shorten a window's first step by the part of its fetch that a busy device would have hidden.

    The first fetch meets a device that was just synchronised, and is idle. In a real run it would be hidden behind
    queued work, by as much as the later fetches are.
    """
    first, *later = timing.steps
    if not later or first.wait_s is None:
        return timing
    hidden_s = [on_host_s - (step.wait_s or 0) for step, on_host_s in zip(later, waits_on_host_s[1:], strict=True)]
    cut_s = min(statistics.fmean(hidden_s), waits_on_host_s[0])
    first = replace(first, time_s=first.time_s - cut_s, wait_s=max(0.0, first.wait_s - cut_s))
    return Timing([first, *later], timing.wall_s - cut_s)
