"""The timing rules: warm-up, the timed window, and the windows that take one cost away.

The meter owns no loop. Whoever trains calls `step_done` after each optimizer step and reads `window` before the next,
so a job's loop, Keras's `fit` and an unmodified script are all timed by the same rules.
"""

import faulthandler
import math
import statistics
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any, Protocol

from orchestrator.frameworks.clocks import Clock
from orchestrator.measure.pauses import pauses, without
from orchestrator.measure.peers import Peers
from orchestrator.measure.usage import Usage
from orchestrator.node import nccl
from orchestrator.spec.report import TRAFFIC, Report, Step, Timing, Trained
from orchestrator.trial.trial import Trial

MIN_STEPS = 3
SETTLED = 0.9  # Warm-up goes on while each stretch takes less than this share of the one before.
MAX_STRETCHES = 8
UNSTEADY = 1.5  # A window whose halves differ by this factor was still warm-up.
SURPRISE = 2  # So was one whose steps differ by this factor from those just before it.
MAX_WINDOWS = 3
SLOW_START_S, SLOW_START_WINDOWS = 10, 5  # A start that takes longer than both is not paid again for each repeat.


@dataclass(frozen=True)
class Window:
    name: str
    replay: bool = False
    """Batches come from a ring in device memory."""
    exchange: bool = True
    solo: bool = False
    without: str | None = None
    """One kind of traffic that is left out."""


TRAIN = Window("train")
# Replicas drift apart without exchange, so those windows come last.
DIAGNOSTIC = (
    Window("replay", replay=True),
    *(Window(f"without_{kind}", replay=True, without=kind) for kind in TRAFFIC),
    Window("apart_replay", replay=True, exchange=False),
    Window("solo", replay=True, exchange=False, solo=True),
    Window("apart", exchange=False),
)


class Subject(Protocol):
    """What the meter asks of the training that it times."""

    @property
    def windows(self) -> Sequence[str]:
        """The diagnostic windows that it can run. Read after the timed window; the same on every rank."""

    def drain(self, step_time_s: float) -> None:
        """Throw away prefetched batches, so that they do not hide a slow loader."""

    def inspect(self) -> Trained: ...


Steps = Generator[None, None, Timing]


class Meter:
    def __init__(
        self,
        trial: Trial,
        peers: Peers,
        subject: Subject,
        report: Report,
        save: Callable[[], None],
        clock: Clock,
        now: Callable[[], float] = time.perf_counter,
    ) -> None:
        """Make it just before the first step."""
        self._trial, self._peers, self._subject = trial, peers, subject
        self._report, self._save, self._clock, self._now = report, save, clock, now
        self._done: list[tuple[Any, float | None, int, bool]] = []
        self.window = TRAIN
        self._protocol = self._run()
        next(self._protocol)

    def step_done(self, samples: int, wait_s: float | None, new_epoch: bool = False) -> bool:
        """Record a step. False once no more are needed."""
        self._done.append((self._clock.mark(), wait_s, samples, new_epoch))
        if self._report.first_step_ended_at is None:
            self._report.first_step_ended_at = time.time()
        try:
            next(self._protocol)
        except StopIteration:
            return False
        return True

    def conclude(self, timed: Timing) -> None:
        """Fill in the report, with this as its timed window."""
        report = self._report
        report.windows[TRAIN.name] = timed
        report.peak_memory_bytes = report.peak_memory_bytes or self._clock.peak_memory_bytes()
        report.trained, report.status = self._subject.inspect(), "ok"
        name_transport(self._trial, self._peers, report)

    def _run(self) -> Generator[None, None, None]:
        report = self._report
        timed = yield from (self._steps(self._trial.steps) if self._trial.steps else self._measure())
        self.conclude(timed)
        self._save()
        # No rank may end, and break the others' collectives, before all have saved.
        start_s = (report.setup_s or 0) + (report.warmup_s or 0)
        slow = any(self._peers.gather(start_s > max(SLOW_START_S, SLOW_START_WINDOWS * timed.wall_s)))
        later = [f" {repeat}" for repeat in range(1, self._trial.repeats if slow else 1)]
        for suffix in later:
            self.window = Window(TRAIN.name + suffix)
            report.windows[self.window.name] = yield from self._steps(len(timed.steps))
            self._save()
            self._peers.gather()
        if not self._trial.explain:
            return
        steps = max(MIN_STEPS, math.ceil(len(timed.steps) / 4))
        for window, suffix in product(DIAGNOSTIC, ["", *later]):
            if window.name in self._subject.windows and not (window.solo and self._trial.rehearsal):
                # A model with collectives of its own hangs when ranks fall out of step: give up on the rest.
                faulthandler.dump_traceback_later(10 + 2 * (report.warmup_s or 0) + 10 * timed.wall_s, exit=True)
                yield from self._diagnose(
                    replace(window, name=window.name + suffix), steps, timed.wall_s / len(timed.steps)
                )
                faulthandler.cancel_dump_traceback_later()
                self._save()
        self._peers.gather()

    def _measure(self) -> Steps:
        began = self._now()
        step_s = yield from self._warm_up()
        self._clock.reset_peak_memory()
        attempts = 0
        while True:
            attempts += 1
            seconds = self._seconds(step_s)
            usage = Usage(self._trial.device == "gpu")
            self._peers.gather()
            self._report.warmup_s, doubt_s = self._now() - began, self._report.link_error_s
            timed = yield from self._steps(max(MIN_STEPS, math.ceil(seconds / step_s)))
            self._report.cpu_cores_used, self._report.gpu_utilization = usage.stop()
            self._report.link_error = (self._report.link_error_s - doubt_s) / timed.wall_s
            usual, steady = zip(*self._peers.gather((self._usual_s(timed), _steady(timed.steps))), strict=True)
            expected_s, step_s = step_s, max(usual)
            if (all(steady) and 1 / SURPRISE < step_s / expected_s < SURPRISE) or attempts == MAX_WINDOWS:
                return timed
            self._report.warmup += timed.steps

    def _warm_up(self) -> Generator[None, None, float]:
        """Step until the time of a step stops falling, and return that time, which all ranks agree on."""
        yield from self._stretch(max(1, self._trial.warm_up_steps))  # tracing, lazy set-up
        step_s = yield from self._stretch(1)
        self._subject.drain(step_s)
        for _ in range(MAX_STRETCHES):
            before = step_s
            step_s = yield from self._stretch(math.ceil(self._seconds(step_s) / 10 / step_s))
            if step_s > SETTLED * before:
                break
        return step_s

    def _stretch(self, count: int) -> Generator[None, None, float]:
        timing = yield from self._steps(count)
        self._report.warmup += timing.steps
        return max(1e-6, *self._peers.gather(self._usual_s(timing)))

    def _seconds(self, step_s: float) -> float:
        """Unless the user chose: 20 steps, but no less than 1 s and no more than 20."""
        return self._trial.seconds or min(max(1.0, 20 * step_s), 20.0)

    def _diagnose(self, window: Window, steps: int, step_s: float) -> Generator[None, None, None]:
        self.window = window
        if window.solo:
            if self._peers.rank == 0:
                yield from self._steps(1)
                self._report.windows[window.name] = yield from self._steps(steps)
            self._peers.gather()
            return
        if not window.replay:
            self._subject.drain(step_s)
        yield from self._steps(max(1, steps // 4))
        self._peers.gather()
        self._report.windows[window.name] = yield from self._steps(steps)
        self._peers.post()
        while not window.exchange and not self._peers.all_posted():
            yield from self._steps(1)  # A fast copy that stopped would free the cores for the slow ones.
        self._peers.collect()

    def _steps(self, count: int) -> Steps:
        """Devices are synchronised only at the two ends, so timing adds no stall in between."""
        self._clock.synchronize()
        self._done = []
        began, start = self._now(), self._clock.mark()
        for _ in range(count):
            yield
        self._clock.synchronize()
        wall_s = self._now() - began
        clock, marks = self._clock, pairwise([start, *(mark for mark, *_ in self._done)])
        steps = [
            Step(clock.between(*pair), wait_s and clock.waited_s(*pair, wait_s), samples, new_epoch=new_epoch)
            for pair, (_, wait_s, samples, new_epoch) in zip(marks, self._done, strict=True)
        ]
        return _as_if_under_way(Timing(steps, wall_s), [wait_s or 0 for _, wait_s, *_ in self._done])

    def _usual_s(self, timing: Timing) -> float:
        kept = timing if self._trial.keeps_pauses else without(timing, pauses([timing.steps]))
        return kept.wall_s / len(kept.steps)


def name_transport(trial: Trial, peers: Peers, report: Report) -> None:
    """Add the links that NCCL chose, on any rank, and warn of this rank's fallbacks. Every rank must call it."""
    if trial.device != "gpu" or trial.workers == 1 or trial.rehearsal:
        return
    own = nccl.own_links()
    links = sorted({link for theirs in peers.gather(own) for link in theirs})
    if links and report.trained.transport in (None, "nccl"):
        report.trained = replace(report.trained, transport=f"nccl ({', '.join(links)})")
        report.warnings += nccl.fallbacks(own, peers.nodes)


def _as_if_under_way(timing: Timing, on_host_s: Sequence[float]) -> Timing:
    """A window's first fetch meets an idle device. In a real run it would hide as much as the later ones do."""
    first, *later = timing.steps
    if not later or first.wait_s is None:
        return timing
    hidden_s = statistics.fmean(each - (step.wait_s or 0) for step, each in zip(later, on_host_s[1:], strict=True))
    cut_s = min(hidden_s, on_host_s[0])
    first = replace(first, time_s=first.time_s - cut_s, wait_s=max(0.0, first.wait_s - cut_s))
    return Timing([first, *later], timing.wall_s - cut_s)


def _steady(steps: Sequence[Step]) -> bool:
    half = len(steps) // 2
    first, second = (statistics.median(step.time_s for step in part) for part in (steps[:half], steps[-half:]))
    return first <= UNSTEADY * second and second <= UNSTEADY * first
