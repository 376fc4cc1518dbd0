"""The instrument of a profile: it lets training run as it would, and keeps what each step was spent on."""

import math
import time
from collections.abc import Generator
from dataclasses import dataclass

from orchestrator.frameworks.clocks import Clock
from orchestrator.measure.instrument import Instrument, Steps, Training
from orchestrator.measure.peers import Peers
from orchestrator.profiling.journal import Journal
from orchestrator.spec.profile import ProfiledStep, RankProfile
from orchestrator.spec.report import Report, Step, Timing
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Process

AGREE_EVERY_S = 0.5
FEWEST_STEPS = 8


@dataclass
class ProfileReport(Report):
    """What the profiler found on one rank."""

    profile: RankProfile | None = None


class Profiler(Instrument):
    """Records each step's time and stack samples, until every rank has run as long as the journal's schedule asks."""

    def __init__(self, process: Process, reporter: Reporter, journal: Journal) -> None:
        super().__init__(process, reporter)
        self.journal = journal

    def begin(self, training: Training, peers: Peers, clock: Clock) -> None:
        self._last_step_ended_at = time.perf_counter()
        super().begin(training, peers, clock)

    def step_done(self, samples: int, wait_s: float | None, new_epoch: bool = False) -> bool:
        step = self._end_step()
        step.samples = samples
        step.wait_s = wait_s or 0
        step.new_epoch = new_epoch
        self.journal.profile.steps.append(step)
        return super().step_done(samples, wait_s, new_epoch)

    def cut_epoch(self, true_steps: float) -> int:
        self.journal.profile.epoch_steps = true_steps
        return self.journal.schedule.epoch_steps

    def ended_early(self, steps_so_far: Timing | None) -> bool:
        self.journal.profile.after_last = self._end_step()
        self._finish()
        return True

    def _protocol(self) -> Generator[None, None, None]:
        yield from self._follow()
        self._finish()
        self._peers.gather()

    def _follow(self) -> Generator[None, None, None]:
        """Sample stacks from the third step on, and ask the other ranks every half second whether they have enough."""
        step_s = self._agreed_step_s((yield from self._steps(2)))
        self.journal.start()
        began = time.perf_counter()
        enough = False
        while not all(self._peers.gather(enough)):
            count = min(round(AGREE_EVERY_S / step_s), len(self.journal.profile.steps))
            step_s = self._agreed_step_s((yield from self._steps(max(1, count))))
            enough = self._has_enough(time.perf_counter() - began)

    def _has_enough(self, elapsed_s: float) -> bool:
        """Return whether this rank has seen enough steps, epochs and seconds for its profile."""
        schedule, profile = self.journal.schedule, self.journal.profile
        steps = len(profile.steps)
        epochs_ended = sum(step.new_epoch for step in profile.steps[1:])
        if epochs_ended >= 3 and steps >= (schedule.enough_steps or math.inf):
            return True
        # Epochs and a trainer's periods were cut short, so two of their ends are worth waiting for.
        awaits_epochs = (profile.epoch_steps or profile.periods) and epochs_ended < 2
        fewest_steps = 2 * schedule.epoch_steps + 2 if awaits_epochs else FEWEST_STEPS
        return elapsed_s > schedule.seconds and steps > fewest_steps

    def _finish(self) -> None:
        """Complete the report and save it."""
        report: ProfileReport = self._reporter.report
        report.profile = self.journal.closed()
        report.status = "ok"
        self._reporter.save()

    def _end_step(self) -> ProfiledStep:
        began = self._last_step_ended_at
        self._last_step_ended_at = time.perf_counter()
        return self.journal.end_step(self._last_step_ended_at - began)

    def _steps(self, count: int) -> Steps:
        timing = yield from super()._steps(count)
        if self._clock.runs_behind:
            for profiled, timed in zip(self.journal.profile.steps[-count:], timing.steps, strict=True):
                _take_device_times(profiled, timed)
        return timing


def _take_device_times(profiled: ProfiledStep, timed: Step) -> None:
    """Replace a step's times on the host by the device's, and scale its lines' waits for data to match.

    A host that runs ahead of its device seems to be held up by loading that the device never waits for.
    """
    wait_s = timed.wait_s or 0
    if profiled.wait_s:
        felt_share = wait_s / profiled.wait_s
        for place, kind in profiled.lines:
            if kind == "input":
                profiled.lines[place, kind] *= felt_share
    profiled.wall_s = timed.time_s + profiled.validation_s
    profiled.wait_s = wait_s
