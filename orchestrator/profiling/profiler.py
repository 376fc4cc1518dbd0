"""The instrument of a profile: it lets training run as it would, and keeps what each step was spent on."""

import math
import statistics
import time
from collections.abc import Generator
from dataclasses import dataclass, field

from orchestrator.frameworks.clocks import Clock
from orchestrator.measure.instrument import Instrument, Steps, Training
from orchestrator.measure.peers import Peers
from orchestrator.profiling.journal import Journal
from orchestrator.settings.watch import SettingsWatch
from orchestrator.spec.profile import Kind, ProfiledStep, RankProfile
from orchestrator.spec.report import Report, Step, Timing
from orchestrator.spec.setting import SettingsSeen
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Process

AGREE_EVERY_S = 0.5
FEWEST_STEPS = 8


@dataclass
class ProfileReport(Report):
    """What the profiler found on one rank."""

    profile: RankProfile | None = None
    settings: SettingsSeen = field(default_factory=SettingsSeen)


class Profiler(Instrument):
    """Records each step's time and stack samples, until every rank has run as long as the journal's schedule asks."""

    def __init__(
        self, process: Process, reporter: Reporter, journal: Journal, settings: SettingsWatch | None = None
    ) -> None:
        super().__init__(process, reporter)
        self._settings = settings
        self.journal = journal

    def begin(self, training: Training, peers: Peers, clock: Clock) -> None:
        self._last_step_ended_at = time.perf_counter()
        self._start_mark = clock.mark()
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
        self._end_mark = self._clock.mark()
        self._finish()
        return True

    def _protocol(self) -> Generator[None, None, None]:
        yield from self._follow()
        self._finish()
        self._peers.gather()

    def _follow(self) -> Generator[None, None, None]:
        """Sample stacks from the third step on, and ask the other ranks every half second whether they have enough."""
        step_s = self._agreed_step_s((yield from self._steps(2)))
        self._clock.reset_peak_memory()
        self.journal.start()
        began = time.perf_counter()
        while not self._all_have_enough(time.perf_counter() - began):
            count = min(round(AGREE_EVERY_S / step_s), len(self.journal.profile.steps))
            step_s = self._agreed_step_s((yield from self._stretch(max(1, count))))

    def _all_have_enough(self, elapsed_s: float) -> bool:
        return all(self._peers.gather(self._has_enough(elapsed_s)))

    def _has_enough(self, elapsed_s: float) -> bool:
        """Return whether this rank has seen enough steps, epochs and seconds for its profile."""
        schedule, profile = self.journal.schedule, self.journal.profile
        steps = len(profile.steps)
        epochs_ended = sum(step.new_epoch for step in profile.steps[1:])
        if steps < schedule.least_steps:
            return False
        if epochs_ended >= 3 and steps >= (schedule.enough_steps or math.inf):
            return True
        # Epochs and a trainer's periods were cut short, so two of their ends are worth waiting for.
        awaits_epochs = (profile.epoch_steps or profile.periods) and epochs_ended < 2
        fewest_steps = 2 * schedule.epoch_steps + 2 if awaits_epochs else FEWEST_STEPS
        return steps > fewest_steps and self._has_lasted(elapsed_s)

    def _has_lasted(self, elapsed_s: float) -> bool:
        return elapsed_s > self.journal.schedule.seconds

    def _finish(self) -> None:
        """Complete the report and save it."""
        report: ProfileReport = self._reporter.report
        if self._clock.runs_behind:
            self._take_device_times()
        report.peak_memory_bytes = self._clock.peak_memory_bytes()
        report.profile = self.journal.closed()
        if self._settings:
            report.settings = self._settings.seen()
        report.status = "ok"
        self._reporter.save()

    def _end_step(self) -> ProfiledStep:
        began = self._last_step_ended_at
        self._last_step_ended_at = time.perf_counter()
        return self.journal.end_step(self._last_step_ended_at - began)

    def _stretch(self, count: int) -> Steps:
        """Take so many steps, and return the timing of up to as many that came just before them.

        Waiting for those keeps the host from running far ahead. The new ones stay in the device's queue: if that were
        emptied, the device would wait for a batch that it never waits for in a real run.
        """
        for _ in range(count):
            yield
        before, *finished = self._ended[-2 * count - 1 : -count]
        self._clock.wait_for(finished[-1].mark)
        steps = self._read(before.mark, finished)
        return Timing(steps, sum(step.time_s for step in steps))

    def _take_device_times(self) -> None:
        """Replace the host's times by the device's, in all steps and in what followed the last."""
        profile = self.journal.profile
        self._clock.synchronize()
        for profiled, timed in zip(profile.steps, self._read(self._start_mark, self._ended), strict=True):
            _retime(profiled, timed)

        without_checkpoint_s = [step.wall_s for step in profile.steps if not step.spent_s("checkpoint")]
        if without_checkpoint_s:
            usual_s = statistics.median(without_checkpoint_s)
            for step in profile.steps:
                _limit_checkpoint(step, step.wall_s - usual_s)
        ending = profile.after_last
        if ending and self._ended:
            ending.wall_s = self._clock.between(self._ended[-1].mark, self._end_mark) + ending.validation_s
            _limit_checkpoint(ending, ending.wall_s)


def _retime(profiled: ProfiledStep, timed: Step) -> None:
    """Give a step the device's times, and scale its lines' waits for data to match.

    A host that runs ahead of its device seems to be held up by loading that the device never waits for.
    """
    wait_s = timed.wait_s or 0
    if profiled.wait_s:
        _scale_lines(profiled, "input", wait_s / profiled.wait_s)
    profiled.wall_s = timed.time_s + profiled.validation_s
    profiled.wait_s = wait_s


def _limit_checkpoint(step: ProfiledStep, delay_s: float) -> None:
    """Charge a checkpoint no more than it delayed the device. On the host, it first waits for the queued training."""
    on_host_s = step.spent_s("checkpoint")
    if on_host_s:
        _scale_lines(step, "checkpoint", min(1.0, max(0.0, delay_s) / on_host_s))


def _scale_lines(step: ProfiledStep, scaled_kind: Kind, factor: float) -> None:
    for place, kind in step.lines:
        if kind == scaled_kind:
            step.lines[place, kind] *= factor
