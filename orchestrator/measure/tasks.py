"""The tasks that train the target: their common base, and the two that the meter serves."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from orchestrator.measure import measurements
from orchestrator.measure.instrument import TRAIN, Instrument
from orchestrator.measure.meter import SteadyMeter, StepCounter, TimeReport
from orchestrator.measure.steadiness import unsteady_warnings
from orchestrator.spec.report import Report
from orchestrator.spec.result import TimeResult
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Outcome, Process, R_co, Task, Trial


class TrainingTask(Task[R_co]):
    """A task that trains the target, job or script alike, under an instrument of its choice."""

    def run(self, process: Process, reporter: Reporter) -> None:
        resolve_name(process.trial.target.trainer)(self, process, reporter)

    def describe_timeout(self, trial: Trial[Any], stuck_at: str, last_output: str) -> str:
        error = super().describe_timeout(trial, stuck_at, last_output)
        hint = trial.target.timeout_hint
        return f"{error}. {hint}{last_output}" if hint else error

    @abstractmethod
    def instrument(self, process: Process, reporter: Reporter, home: Path, folder: Path) -> Instrument:
        """Make the instrument, before any of the user's code has run.

        `home` is the sweep's folder, and `folder` the one that the user's files are named from: a script's own.
        """


def peak_memory_bytes(ranks: Sequence[Outcome]) -> int:
    return max(rank.report.peak_memory_bytes or 0 for rank in ranks)


def over_memory_limit(trial: Trial[Any], peak_bytes: int) -> str | None:
    """Return the error of a trial whose peak is above `memory_per_worker`, or None."""
    limit = trial.resources.memory_bytes
    if limit and peak_bytes > limit:
        return f"a worker took {peak_bytes / 1e6:,.1f} MB, and memory_per_worker is {limit / 1e6:,.1f} MB"
    return None


@dataclass(frozen=True, kw_only=True)
class _MeterTask(TrainingTask[TimeResult]):
    explain: bool = False
    """Whether the diagnostic windows follow the timed one."""

    result_type = TimeResult

    def combine(self, trial: Trial[Any], ranks: Sequence[Outcome]) -> TimeResult:
        error = over_memory_limit(trial, peak_memory_bytes(ranks))
        if error:
            return TimeResult("oom", error)
        if measurements.replicas_differ(trial, ranks):
            return TimeResult("failed", measurements.REPLICAS_DIFFER)
        repeats = min(len(rank.report.repeats) for rank in ranks)
        first, *more = (self._result_of(trial, ranks, repeat) for repeat in range(repeats))
        return replace(first, more=more)

    def _result_of(self, trial: Trial[Any], ranks: Sequence[Outcome], repeat: int) -> TimeResult:
        """Combine the ranks' windows of one repeat. The warm-up's steps go with the first."""
        reports: list[TimeReport] = [rank.report for rank in ranks]
        windows = [report.repeats[repeat] for report in reports]
        timings = [own[TRAIN.name] for own in windows]
        warmups = [[] if repeat else report.warmup for report in reports]
        left_out = measurements.left_out_steps(trial, timings)

        warnings = []
        if self._warns_if_unsteady(trial):
            warnings = unsteady_warnings(warmups[0], timings[0], measurements.paused_steps(trial, timings))
        measured = measurements.throughput(trial, ranks, timings, left_out, warnings)
        measured = measurements.with_usage(measured, trial, reports)
        steps = measurements.step_rows(ranks, warmups, timings, left_out)
        diagnostics = measurements.window_rows(trial, ranks, windows) if self.explain else []
        return TimeResult("ok", measured=measured, steps=steps, diagnostics=diagnostics)

    def _warns_if_unsteady(self, trial: Trial[Any]) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class TimeTask(_MeterTask):
    """Measure the throughput of steady training. Its results are the rows of a sweep."""

    seconds: float | None = None
    """The length of the timed window. None chooses it from the step time."""
    repeats: int = 1
    """How many repeats may be taken in these processes, if they are slow to start."""
    warm_up_steps: int = 0
    """The least number of steps that go untimed, where a profile has found a long warm-up."""

    def new_report(self) -> Report:
        return TimeReport()

    def instrument(self, process: Process, reporter: Reporter, home: Path, folder: Path) -> Instrument:
        return SteadyMeter(process, reporter, self.repeats, self.explain, self.seconds, self.warm_up_steps)

    def _warns_if_unsteady(self, trial: Trial[Any]) -> bool:
        """Return whether to warn of pauses and drift: not with `explain`, which profiles them, nor for Ray Train."""
        return not self.explain and not trial.target.starts_own_workers


class _CheckReport(TimeReport):
    def timed_span(self) -> None:
        """Return None, so that no disturbance is looked for: a check's speed does not matter."""


@dataclass(frozen=True, kw_only=True)
class CheckTask(_MeterTask):
    """Train exactly so many steps, to check the loss and the weights and not the speed."""

    steps: int

    def new_report(self) -> Report:
        return _CheckReport()

    def instrument(self, process: Process, reporter: Reporter, home: Path, folder: Path) -> Instrument:
        return StepCounter(process, reporter, self.explain, self.steps)
