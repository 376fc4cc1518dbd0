"""What the hooks of both frameworks report to: fetches, evaluation and steps go in, and the meter is driven."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn, Protocol

from orchestrator.errors import InputError, Unsupported
from orchestrator.measure.instrument import TRAIN, Instrument, Window
from orchestrator.measure.peers import Peers
from orchestrator.probe.stopwatch import Stopwatch, unrolled, without_waiting
from orchestrator.profiling.profiler import Profiler
from orchestrator.spec.launch import Start
from orchestrator.spec.report import Step, Timing, Trained
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.target import Script
from orchestrator.trial.trial import Process, Trial

MIN_STEPS_OF_SHORT_RUN = 12
LAST_RANK_S = 10
WAYS_OUT = "Set `count: declared` to trust the batch keys, or call orchestrator.step(samples=...) after each step."


class Count(NamedTuple):
    """What this process trained on in a step."""

    samples: int = 0
    tokens: int = 0
    batches: int = 1
    """The forward passes of one worker that they came in."""


@dataclass(frozen=True)
class _Done:
    mark: Any
    count: Count
    wait_s: float | None
    paused_s: float
    steps: int


def script_of(trial: Trial[Any]) -> Script:
    """Return the target of a trial that is known to run a script."""
    assert isinstance(trial.target, Script)
    return trial.target


class FrameworkHooks(Protocol):
    """The part of `Training` that only a framework's hooks can give."""

    @property
    def windows(self) -> Sequence[str]: ...

    def drain(self, step_time_s: float) -> None: ...

    def inspect(self) -> Trained: ...


class Probe:
    """A script's `Training`: it counts what the hooks report, and tells the instrument of each step."""

    subject: FrameworkHooks
    stage: Any = None
    """In a rehearsal, what makes process groups."""

    def __init__(
        self,
        process: Process,
        peers: Peers,
        reporter: Reporter,
        instrument: Instrument,
        leave: Callable[[int], NoReturn],
    ) -> None:
        self.process, self.report, self.instrument = process, reporter.report, instrument
        self.script, self.resources = script_of(process.trial), process.trial.resources
        self.peers, self.stopwatch = peers, Stopwatch()
        typed = self.script.start in ("typed", "line") and (process.launch.ranked or self.resources.workers > 1)
        self.ranked = typed or self.script.start == "ranks"
        """Whether the script is told its rank. One worker is not, unless its line has a launcher."""
        self.journal = instrument.journal if isinstance(instrument, Profiler) else None
        if self.journal:
            self.journal.validating = lambda: self.stopwatch.standing
        self.new_epoch = self._fetched_first = False
        self.pid = os.getpid()
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.feeders: set[Hashable] = set()
        """The sources of batches that training reads from."""
        self.loader_batch: int | None = None
        self.done: list[_Done] = []
        self.metering = True
        """False once the script has ended by itself."""
        self._reporter, self._leave = reporter, leave
        self._begun = False
        self._marked_by_script = False
        self._fetched: set[Hashable] = set()
        self._fetch_began: float | None = None
        self._fetch_s = self._wait_s = self._paused_s = 0.0
        self._aside: set[Hashable] = set()
        self._routine: set[Hashable] = set()

    @property
    def window(self) -> Window:
        return self.instrument.window

    @property
    def windows(self) -> Sequence[str]:
        return self.subject.windows

    def drain(self, step_time_s: float) -> None:
        self.subject.drain(step_time_s)

    def inspect(self) -> Trained:
        return self.subject.inspect()

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)

    def warn(self, text: str) -> None:
        if text not in self.report.warnings:
            self.report.warnings.append(text)

    def refuse(self, error: BaseException) -> NoReturn:
        """End the trial. Raising would not do: scripts catch exceptions."""
        self._reporter.fail(error)
        self._leave(1)

    def start_again(self, start: Start) -> NoReturn:
        """End the trial, and have the runner start the script in another way."""
        self.report.start_again = start
        self.refuse(Unsupported(f"the script must be started as {start}."))

    def refuse_own_process(self) -> None:
        """End the trial if this is a process that the script forked. Only the output can say why."""
        if os.getpid() != self.pid:
            print("The script starts its own training processes. Start them with mp.spawn or torchrun.", flush=True)
            os.killpg(0, signal.SIGKILL)

    def fetched(self, source: Hashable | None, began: float, first: bool = False) -> None:
        """`source` gave a batch, or None ran out. The next forward pass tells whether that was for training."""
        self._fetched_first |= first
        self._fetch_s += time.perf_counter() - began
        if source is None:
            self._fetch_began = None
        else:
            self._fetched.add(source)
            self._fetch_began = self._fetch_began or began

    def training(self, began: float) -> None:
        self.stopwatch.resume(self._fetch_began or began)
        self.feeders |= self._fetched
        self.new_epoch |= self._fetched_first
        self._wait_s += self._fetch_s
        self._forget_fetches()
        self._begin()

    def not_training(self, model: Hashable, began: float, evaluating: bool = False) -> None:
        """A pass without gradients. One that every step has, such as a teacher's, is part of training."""
        self._aside.add(model)
        if evaluating or model not in self._routine:
            self.stopwatch.pause(self._fetch_began or began)
            self._forget_fetches()

    def evaluated(self) -> None:
        """Where evaluation's end is known. Otherwise it lasts until training next fetches or computes."""
        self._forget_fetches()
        self.stopwatch.resume(time.perf_counter())

    def step_seen(self, count: Count, steps: int = 1) -> None:
        if not self._marked_by_script:
            self._step(count, steps)

    def step_marked(self, samples: int) -> None:
        """`orchestrator.step`, which from its first call on is the only judge of steps."""
        first, self._marked_by_script = not self._marked_by_script, True
        self.training(time.perf_counter())
        if not (first and self.done):  # The hooks have seen this very step.
            self._step(Count(int(samples)), 1)

    def script_ended(self) -> bool:
        """Make what can be made of a script that finished before the meter did. False if that is nothing."""
        if self.journal and self._begun:
            self.evaluated()
            self.journal.step.validation_s = self.stopwatch.paused_s - self._paused_s
            self.instrument.ended_early(None)
            with contextlib.suppress(EOFError, OSError):  # A rank that left now could break another's last collective.
                self._all_ended()
            return True
        if self.report.status == "ok":
            self.note("The script ended before it was fully explained. Give it more epochs or steps.")
            self._reporter.save()
            return True
        if len(self.done) < MIN_STEPS_OF_SHORT_RUN:
            return self.instrument.ended_early(None)
        if not self._all_ended():
            raise InputError(f"the script ended after {len(self.done)} steps on this rank, while others went on.")
        self.metering = False
        watch = self.stopwatch
        watch.synchronize()
        steps = [
            Step(watch.between(*marks), each.wait_s and watch.waited_s(*marks, each.wait_s), each.count.samples)
            for marks, each in zip(pairwise(each.mark for each in self.done), self.done[1:], strict=True)
        ]
        return self.instrument.ended_early(Timing(steps, sum(step.time_s for step in steps)))

    def _forget_fetches(self) -> None:
        self._fetched_first = False
        self._fetched, self._fetch_began, self._fetch_s = set(), None, 0.0

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._reporter.setup_done()
            self._paused_s = self.stopwatch.paused_s
            self.instrument.begin(self, self.peers, self.stopwatch)

    def _step(self, count: Count, steps: int) -> None:
        self.refuse_own_process()
        try:
            self._begin()
            self.stopwatch.cancel_pause()
            if self.script.count != "samples" and not self._marked_by_script:
                count = count._replace(
                    samples=count.tokens if self.script.count == "tokens" else self._declared() * steps
                )
            wait_s = self._wait_s if self.feeders else None
            paused_s = self.stopwatch.paused_s - self._paused_s
            self.done.append(_Done(self.stopwatch.mark(), count, wait_s, paused_s, steps))
            self._wait_s, self._paused_s = 0.0, self.stopwatch.paused_s
            if len(self.done) == 1:  # A batch taken only to build the model does not show where the others come from.
                self.feeders = set()
            self._routine, self._aside = self._aside, set()
            if self.journal:
                self.journal.step.validation_s = paused_s
                self.journal.steps_at_once = max(self.journal.steps_at_once, steps)
            new_epoch, self.new_epoch = self.new_epoch, False
            going_on = self.instrument.step_done(count.samples, wait_s, new_epoch)
        except Exception as error:
            if self.report.status == "ok" and isinstance(error, EOFError | ConnectionError):
                self._leave(0)  # Another rank has ended while being explained, and says why.
            self.refuse(error)
        if not going_on:
            self._leave(0)

    def _declared(self) -> int:
        """This process's samples in a step, by the sweep's batch keys."""
        per_worker = self.script.batch_per_worker * self.script.grad_accumulation
        return per_worker * self.resources.workers // self.process.world_size

    def corrected(self, timing: Timing) -> Timing:
        """Add the window's tokens, take out other ranks' validation, and check its count of samples."""
        done = self.done[-len(timing.steps) :]
        steps = [replace(step, tokens=each.count.tokens) for step, each in zip(timing.steps, done, strict=True)]
        timing = Timing(steps, timing.wall_s)
        if self.window.exchange:
            timing = without_waiting(timing, self._waited_s(done))
        timing = unrolled(timing, [each.steps for each in done])
        if self.window == TRAIN:
            timing = self._checked(timing, done)
            if any(each.paused_s for each in done):
                self.note("Validation is left out of the steady figure.")
        return timing

    def _waited_s(self, done: list[_Done]) -> list[float]:
        """For each step, how much longer another rank evaluated than this one."""
        mine = [each.paused_s for each in done]
        return [max(paused) - paused[0] for paused in zip(mine, *self.peers.gather(mine), strict=True)]

    def _all_ended(self) -> bool:
        self.peers.post(["ended", len(self.done)])
        deadline = time.monotonic() + LAST_RANK_S
        while not self.peers.all_posted() and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.peers.all_posted() and all(each == ["ended", len(self.done)] for each in self.peers.collect())

    def _checked(self, timing: Timing, done: list[_Done]) -> Timing:
        declared, fullest = self._declared(), max(step.samples for step in timing.steps)
        if self.script.count == "tokens":
            self.report.trained, declared = replace(self.report.trained, unit="tokens"), 0
        if not fullest and not declared:
            raise InputError(
                f"the probe saw the script's steps, but could not count its {self.report.trained.unit}. Give "
                "batch_per_worker and set `count: declared`, or call orchestrator.step(samples=...) after each step."
            )
        if not fullest:
            self.warn(f"The probe could not count the script's samples, so it trusts the declared batch. {WAYS_OUT}")
            return Timing([Step(step.time_s, step.wait_s, declared) for step in timing.steps], timing.wall_s)
        if not all(step.samples for step in timing.steps) and not self._marked_by_script:
            self.warn(f"The samples of some steps were not seen, so throughput reads low. {WAYS_OUT}")
        if self._marked_by_script or self.script.count != "samples":
            return timing
        counts, batch = {step.samples for step in timing.steps}, self.loader_batch
        last = max(done, key=lambda each: each.count.samples)
        workers_here, batches = self.resources.workers // self.process.world_size, last.count.batches
        counted = math.ceil(fullest / batches / workers_here)
        self.report.trained = replace(self.report.trained, batch=counted, accumulation=batches)
        if declared and declared not in counts and counted != self.script.batch_per_worker:
            self.warn(
                f"A process trained on {fullest} samples a step, where the sweep declares {declared}; the count is "
                f"used. Check the script's batch flag and grad_accumulation. If the count is wrong: {WAYS_OUT}"
            )
        elif not declared and batch and all(count % batch for count in counts):
            self.warn(f"The model saw {fullest} rows a step, but its loader's batch is {batch}. {WAYS_OUT}")
        return timing
