"""The probe turns the hooks' events into timed steps, and hands them to the trial's instrument."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NoReturn, Protocol

from orchestrator import job
from orchestrator.errors import InputError, Unsupported
from orchestrator.hooks import events
from orchestrator.hooks.events import Count
from orchestrator.measure.instrument import TRAIN, Instrument, Window
from orchestrator.measure.peers import Peers
from orchestrator.probe.activity import Activity
from orchestrator.probe.sample_counts import CountCheck
from orchestrator.probe.stopwatch import Stopwatch, unrolled, without_waiting
from orchestrator.profiling.profiler import Profiler
from orchestrator.spec.launch import Start
from orchestrator.spec.note import Note
from orchestrator.spec.report import Step, Timing, Trained
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.target import Script
from orchestrator.trial.trial import Process, Trial

MIN_STEPS_OF_SHORT_RUN = 12
LAST_RANK_S = 10


@dataclass(frozen=True)
class _SeenStep:
    mark: Any
    count: Count
    wait_s: float | None
    paused_s: float
    steps: int
    """More than one if a compiled call held several."""
    generation_s: float


def script_of(trial: Trial[Any]) -> Script:
    """Return the target of a trial that is known to run a script."""
    assert isinstance(trial.target, Script)
    return trial.target


class FrameworkProbe(Protocol):
    """The part of `Training` that depends on the framework. It is made from a `Probe`, and starts the observer."""

    @property
    def windows(self) -> Sequence[str]: ...

    def drain(self, step_time_s: float) -> None: ...

    def inspect(self) -> Trained: ...


class Probe:
    """Turns a script's hook events into steps for the instrument, and ends the process once that has had enough."""

    framework: FrameworkProbe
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
        self.process = process
        self.peers = peers
        self.report = reporter.report
        self.instrument = instrument
        self.script = script_of(process.trial)
        self.resources = process.trial.resources
        self.pid = os.getpid()
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.stopwatch = Stopwatch()
        self.done: list[_SeenStep] = []
        self.metering = True
        """False once the script has ended by itself."""
        self.journal = instrument.journal if isinstance(instrument, Profiler) else None
        if self.journal:
            self.journal.validating = lambda: self.stopwatch.standing
        self._reporter = reporter
        self._leave = leave
        self._activity = Activity(self.stopwatch)
        self._counts = CountCheck(self.script, self.workers_here, peers, self.note, self.warn)
        self._begun = False
        self._marked_by_script = False
        self._generation_s = 0.0
        self._paused_until_last_step_s = 0.0

        self._activity.subscribe()
        events.subscribe(events.TrainingPass, lambda _: self._begin())
        events.subscribe(events.Stepped, self._step_seen)
        events.subscribe(events.BatchDimensionInDoubt, self._batch_dimension_in_doubt)
        job.step_listeners.append(self._step_marked)

    @property
    def ranked(self) -> bool:
        """Whether the script is told its rank. One worker is not, unless its line has a launcher."""
        if self.script.start in ("typed", "line"):
            return self.process.launch.ranked or self.resources.workers > 1
        return self.script.start == "ranks"

    @property
    def workers_here(self) -> int:
        """The workers that this process drives."""
        return self.resources.workers // self.process.world_size

    @property
    def feeders(self) -> set[Hashable]:
        """The sources of batches that training reads from."""
        return self._activity.feeders

    @property
    def window(self) -> Window:
        return self.instrument.window

    # What the instrument asks of training

    @property
    def windows(self) -> Sequence[str]:
        return self.framework.windows

    def drain(self, step_time_s: float) -> None:
        self.framework.drain(step_time_s)

    def inspect(self) -> Trained:
        return self.framework.inspect()

    def corrected(self, timing: Timing) -> Timing:
        """Return the timing with tokens added, waits for other ranks' validation removed, and samples checked."""
        done = self.done[-len(timing.steps) :]
        steps = [replace(step, tokens=seen.count.tokens) for step, seen in zip(timing.steps, done, strict=True)]
        timing = Timing(steps, timing.wall_s)
        if self.window.exchange:
            timing = without_waiting(timing, self._waited_for_others_s(done))
        timing = unrolled(timing, [seen.steps for seen in done])
        if self.window == TRAIN:
            counts = [seen.count for seen in done]
            timing = self._counts.checked(timing, counts, self.report, self._marked_by_script)
            if any(seen.paused_s for seen in done):
                self.note(Note("probe.validation_left_out"))
            if any(seen.generation_s for seen in done):
                self.note(Note("probe.generates"))
        return timing

    def _waited_for_others_s(self, done: list[_SeenStep]) -> list[float]:
        """Return for each step how much longer another rank evaluated than this one."""
        mine = [seen.paused_s for seen in done]
        return [max(paused) - paused[0] for paused in zip(mine, *self.peers.gather(mine), strict=True)]

    # Telling the user, and ending the trial

    def note(self, note: Note) -> None:
        if note not in self.report.notes:
            self.report.notes.append(note)

    def warn(self, note: Note) -> None:
        if note not in self.report.warnings:
            self.report.warnings.append(note)

    def refuse(self, error: BaseException) -> NoReturn:
        """Report the error as the trial's failure, and exit the process. A script could catch it if it were raised."""
        self._reporter.fail(error)
        self._leave(1)

    def start_again(self, start: Start) -> NoReturn:
        """End the trial, and have the runner start the script in another way."""
        self.report.start_again = start
        self.refuse(Unsupported(f"the script must be started as {start}."))

    def refuse_own_process(self) -> None:
        """If called in a process that the script forked, print why that cannot work and kill the process group."""
        if os.getpid() != self.pid:
            print("The script starts its own training processes. Start them with mp.spawn or torchrun.", flush=True)
            os.killpg(0, signal.SIGKILL)

    def _batch_dimension_in_doubt(self, event: events.BatchDimensionInDoubt) -> None:
        if event.counted_second:
            self.note(Note("probe.sequences_first"))
        else:
            self.warn(Note("probe.maybe_sequences_first"))

    # Steps

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._reporter.setup_done()
            self._paused_until_last_step_s = self.stopwatch.paused_s
            self.instrument.begin(self, self.peers, self.stopwatch)

    def _step_seen(self, event: events.Stepped) -> None:
        self._generation_s += event.generation_s
        if not self._marked_by_script:
            self._step(self._counts.in_unit(event.count, event.steps), event.steps)

    def _step_marked(self, samples: int) -> None:
        """Record a step that the script marked with `orchestrator.step`. From then on the hooks' steps are ignored."""
        seen_by_hooks = bool(self.done) and not self._marked_by_script
        self._marked_by_script = True
        self._activity.training(time.perf_counter())
        self._begin()
        if not seen_by_hooks:
            self._step(Count(int(samples)), 1)

    def _step(self, count: Count, steps: int) -> None:
        """Record a step, and exit the process if the instrument needs no more, or fails."""
        self.refuse_own_process()
        try:
            wants_more = self._record(count, steps)
        except Exception as error:
            if self.report.status == "ok" and isinstance(error, EOFError | ConnectionError):
                self._leave(0)  # Another rank has ended while being explained, and says why.
            self.refuse(error)
        if not wants_more:
            self._leave(0)

    def _record(self, count: Count, steps: int) -> bool:
        """Hand a step to the instrument, and return whether it needs more."""
        self._begin()
        self.stopwatch.cancel_pause()
        wait_s, new_epoch = self._activity.end_step(is_first=not self.done)
        paused_s = self._take_paused_s()
        generation_s, self._generation_s = self._generation_s, 0.0
        self.done.append(_SeenStep(self.stopwatch.mark(), count, wait_s, paused_s, steps, generation_s))
        self.instrument.generated(generation_s)
        if self.journal:
            self.journal.step.validation_s = paused_s
            self.journal.step.generation_s = generation_s
            self.journal.steps_at_once = max(self.journal.steps_at_once, steps)
        return self.instrument.step_done(count.samples, wait_s, new_epoch)

    def _take_paused_s(self) -> float:
        """Return the time spent on validation since the last call."""
        paused_s = self.stopwatch.paused_s - self._paused_until_last_step_s
        self._paused_until_last_step_s = self.stopwatch.paused_s
        return paused_s

    # A script that ends by itself

    def script_ended(self) -> bool:
        """Save a report for a script that ended before the instrument was done. Return False if there is none."""
        if self.journal and self._begun:
            self._activity.evaluation_ended()
            self.journal.step.validation_s = self._take_paused_s()
            self.instrument.ended_early(None)
            with contextlib.suppress(EOFError, OSError):  # A rank that left now could break another's last collective.
                self._all_ended_alike()
            return True
        if self.report.status == "ok":
            self.note(Note("probe.ended_before_explained"))
            self._reporter.save()
            return True
        if len(self.done) < MIN_STEPS_OF_SHORT_RUN:
            return self.instrument.ended_early(None)
        if not self._all_ended_alike():
            raise InputError(f"the script ended after {len(self.done)} steps on this rank, while others went on.")
        self.metering = False
        return self.instrument.ended_early(self._all_steps())

    def _all_steps(self) -> Timing:
        """Time every step but the first, whose start has no mark."""
        self.stopwatch.synchronize()
        steps = []
        for previous, seen in pairwise(self.done):
            wait_s = seen.wait_s
            if wait_s:
                wait_s = self.stopwatch.waited_s(previous.mark, seen.mark, wait_s)
            time_s = self.stopwatch.between(previous.mark, seen.mark)
            steps.append(Step(time_s, wait_s, seen.count.samples, generation_s=seen.generation_s))
        return Timing(steps, sum(step.time_s for step in steps))

    def _all_ended_alike(self) -> bool:
        """Wait a while for the other ranks, and return whether they all ended after as many steps."""
        message = ["ended", len(self.done)]
        self.peers.post(message)
        deadline = time.monotonic() + LAST_RANK_S
        while not self.peers.all_posted() and time.monotonic() < deadline:
            time.sleep(0.01)
        return self.peers.all_posted() and all(posted == message for posted in self.peers.collect())
