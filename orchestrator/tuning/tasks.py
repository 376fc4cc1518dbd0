"""The tasks of tuning. Each is a profile of the job with some changes made, and gives a row of `trials.parquet`."""

import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.measure import measurements
from orchestrator.measure.instrument import Instrument
from orchestrator.measure.tasks import TimeTask, TrainingTask
from orchestrator.profiling.journal import Journal
from orchestrator.profiling.pricing import price
from orchestrator.profiling.profiler import Profiler, ProfileReport
from orchestrator.profiling.sites import step_stacks
from orchestrator.profiling.task import ProfileResult, why_not_profiled
from orchestrator.profiling.timeline import FIRST_STEPS
from orchestrator.settings import suspects
from orchestrator.spec.profile import RankProfile, Schedule
from orchestrator.spec.report import Report, Step, Timing
from orchestrator.spec.result import Measurements, TimeResult
from orchestrator.spec.tuning import UNPROVED, Built, Edit, Finding, Survey, Tuning, worst
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.target import Script, Target
from orchestrator.trial.trial import Outcome, Process, Trial
from orchestrator.tuning import rank as in_rank
from orchestrator.tuning.rank.builds import Builds

MOST_WEIGHTS = 256


@dataclass(frozen=True)
class TuningResult(TimeResult, ProfileResult):
    """A row of `trials.parquet`, the profile that it came from and, from a survey, what the job builds."""

    survey: Survey | None = None


@dataclass
class _SurveyReport(ProfileReport):
    survey: Survey = field(default_factory=Survey)


@dataclass(frozen=True)
class _TuningTask(TrainingTask[TuningResult]):
    """The base of the tasks that profile the job with some changes made, and combine its ranks' profiles."""

    schedule: Schedule
    edits: tuple[Edit, ...] = ()
    """The edits to apply at run time, through hooks, and not in the source."""
    sources: dict[str, bytes] = field(default_factory=dict)
    """Patched files, by the digest of those that they stand in for."""

    result_type = TuningResult

    def new_report(self) -> Report:
        return ProfileReport()

    def obstacle(self, target: Target) -> str | None:
        return why_not_profiled(target)

    def combine(self, trial: Trial[Any], ranks: Sequence[Outcome]) -> TuningResult:
        if measurements.replicas_differ(trial, ranks):
            return TuningResult("failed", measurements.REPLICAS_DIFFER)
        profiles = [rank.report.profile for rank in ranks]
        warmups, timings = zip(*map(_warmup_and_rest, profiles), strict=True)
        paused = measurements.paused_steps(trial, timings)
        whole_run, sites = price(profiles)
        result = TuningResult(
            "ok",
            whole_run=whole_run,
            sites=sites,
            steps=measurements.step_rows(ranks, warmups, timings, paused),
        )
        return self._completed(result, measurements.throughput(trial, ranks, timings, paused, ()), trial, ranks)

    def _completed(
        self, result: TuningResult, steady: Measurements, trial: Trial[Any], ranks: Sequence[Outcome]
    ) -> TuningResult:
        """Return the result with `steady` and the whole run's distinct samples per second, or else a failure."""
        whole_run = result.whole_run
        if not whole_run:
            return TuningResult("failed", "it ended too soon to be timed. Give it more epochs or steps.")
        if not steady.samples_per_step:
            return TuningResult("failed", "its samples could not be counted.")
        rate = steady.samples_per_step * steady.distinct_share / (whole_run.step_time_s + whole_run.recurring_s)
        counts_tokens = isinstance(trial.target, Script) and trial.target.count == "tokens"
        unit = "tokens" if counts_tokens else steady.unit
        return replace(result, measured=replace(steady, whole_run_samples_per_s=rate, unit=unit))


@dataclass(frozen=True)
class CandidateTask(_TuningTask):
    """Time the whole run of the job with a candidate's changes."""

    def instrument(self, process: Process, reporter: Reporter, home: Path, folder: Path) -> Instrument:
        in_rank.install(process, reporter, Tuning(self.edits, self.sources), home, folder)
        return _InspectingProfiler(process, reporter, Journal(self.schedule, reporter.folder, folder))


@dataclass(frozen=True)
class SurveyTask(_TuningTask):
    """Time the whole run, note what the job builds, and try to prove each remedy's condition."""

    def new_report(self) -> Report:
        return _SurveyReport()

    def instrument(self, process: Process, reporter: Reporter, home: Path, folder: Path) -> Instrument:
        builds = in_rank.install(process, reporter, Tuning(self.edits, self.sources, survey=True), home, folder)
        return _Surveyor(process, reporter, Journal(self.schedule, reporter.folder, folder), builds)

    def combine(self, trial: Trial[Any], ranks: Sequence[Outcome]) -> TuningResult:
        result = super().combine(trial, ranks)
        if result.status != "ok":
            return result
        survey = ranks[0].report.survey
        for rank in ranks[1:]:
            _add_evidence(survey, rank.report.survey)
        stacks = step_stacks([rank.report.profile for rank in ranks])
        survey.settings = suspects.of_trial(ranks, stacks).settings
        survey.built += [Built(each.key.as_edit, 0, each.called, each.call) for each in survey.settings]
        return replace(result, survey=survey)


@dataclass(frozen=True, kw_only=True)
class SeededTask(_TuningTask):
    """Train exactly so many steps from a fixed seed, and keep the loss and a sample of the weights to compare."""

    steps: int

    def instrument(self, process: Process, reporter: Reporter, home: Path, folder: Path) -> Instrument:
        in_rank.install(process, reporter, Tuning(self.edits, self.sources), home, folder)
        in_rank.seed_loaders(process, self.schedule.epoch_batches)
        return _SeededProfiler(process, reporter, Journal(self.schedule, reporter.folder, folder), self.steps)

    def _completed(
        self, result: TuningResult, steady: Measurements, trial: Trial[Any], ranks: Sequence[Outcome]
    ) -> TuningResult:
        """Return the result with `steady` and an even sample of rank 0's final weights."""
        weights: list[float] = next(iter(ranks[0].report.trained.weights), [])
        sample = weights[:: 1 + len(weights) // MOST_WEIGHTS]
        return replace(result, measured=replace(steady, weights=json.dumps(sample)))


@dataclass(frozen=True, kw_only=True)
class EditedTimeTask(TimeTask):
    """Time the steady steps of the job with some edits applied at run time, through hooks."""

    edits: tuple[Edit, ...]

    def instrument(self, process: Process, reporter: Reporter, home: Path, folder: Path) -> Instrument:
        in_rank.install(process, reporter, Tuning(self.edits), home, folder)
        return super().instrument(process, reporter, home, folder)


class _InspectingProfiler(Profiler):
    """A profiler that also describes the model at the end, as a meter does."""

    def _finish(self) -> None:
        report = self._reporter.report
        report.trained = self._training.inspect()
        report.peak_memory_bytes = self._clock.peak_memory_bytes()
        self._before_saving()
        super()._finish()

    def _before_saving(self) -> None:
        pass


class _Surveyor(_InspectingProfiler):
    """A profiler that runs the proofs at the end, and puts the survey into its report."""

    def __init__(self, process: Process, reporter: Reporter, journal: Journal, builds: Builds) -> None:
        super().__init__(process, reporter, journal, builds.settings)
        self._builds = builds

    def _before_saving(self) -> None:
        self._builds.prove()
        self._reporter.report.survey = self._builds.survey


class _SeededProfiler(_InspectingProfiler):
    """A profiler that seeds the script and stops after `steps` steps. It cuts epochs short but samples no stacks."""

    def __init__(self, process: Process, reporter: Reporter, journal: Journal, steps: int) -> None:
        super().__init__(process, reporter, journal)
        self._count = steps
        self._process = process

    def script_starts(self) -> None:
        in_rank.seed(self._process)

    def _follow(self) -> Generator[None, None, None]:
        yield
        while len(self.journal.profile.steps) * self.journal.steps_at_once < self._count:
            yield


def _warmup_and_rest(profile: RankProfile) -> tuple[list[Step], Timing]:
    """Split a profile's steps, less validation time, into up to `FIRST_STEPS` of warm-up and a timing of the rest."""
    steps = [
        Step(step.wall_s - step.validation_s, step.wait_s, step.samples, new_epoch=step.new_epoch)
        for step in profile.steps
    ]
    first_timed = min(FIRST_STEPS, len(steps) - 1)
    rest = steps[first_timed:]
    return steps[:first_timed], Timing(rest, sum(step.time_s for step in rest))


def _add_evidence(survey: Survey, other: Survey) -> None:
    """Add what another rank saw to the first rank's survey. A proof must hold on every rank that made it."""
    _add_findings(survey.findings, other.findings)
    for built in survey.built:
        for theirs in other.of(built.kind):
            if theirs.at == built.at:
                built.facts |= {fact: True for fact in ("unused", "buffers_change") if theirs.facts.get(fact)}
                _add_findings(built.findings, theirs.findings)


def _add_findings(ours: dict[str, Finding], theirs: dict[str, Finding]) -> None:
    for name, finding in theirs.items():
        ours[name] = worst([ours.get(name, UNPROVED), finding])
