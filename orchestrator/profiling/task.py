"""The task that profiles a point."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.measure.instrument import Instrument
from orchestrator.measure.tasks import TrainingTask, over_memory_limit, peak_memory_bytes
from orchestrator.profiling.branches import Branches
from orchestrator.profiling.journal import Journal
from orchestrator.profiling.line_counts import joined_counts
from orchestrator.profiling.pricing import price
from orchestrator.profiling.rare import RareWorkProfiler, RareWorkReport
from orchestrator.profiling.sites import step_stacks
from orchestrator.settings import suspects
from orchestrator.settings.watch import SettingsWatch
from orchestrator.spec.call_tree import Stack
from orchestrator.spec.line_count import LineCount
from orchestrator.spec.profile import Schedule, SiteRow, WholeRunRow
from orchestrator.spec.report import Report
from orchestrator.spec.result import Result
from orchestrator.spec.setting import SettingsSeen
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.target import Script, Target
from orchestrator.trial.trial import Outcome, Process, Trial


@dataclass(frozen=True)
class ProfileResult(Result):
    """What a step costs over a whole run, and the lines that it goes to. Both are empty if too few steps were seen."""

    whole_run: WholeRunRow | None = None
    sites: list[SiteRow] = field(default_factory=list)
    peak_memory_bytes: int = 0
    """That of a script, with its validation and checkpoints. A job's steps are all that it does."""
    stacks: list[Stack] = field(default_factory=list)
    line_counts: list[LineCount] = field(default_factory=list)
    forcing: tuple[str, ...] = ()
    """If it failed while branches were being forced: the keys of their counters."""
    settings: SettingsSeen = field(default_factory=SettingsSeen)


@dataclass(frozen=True)
class ProfileTask(TrainingTask[ProfileResult]):
    """Train with short epochs and sampled stacks, to price the work that recurs and find the lines that cost most."""

    schedule: Schedule
    timed: range | None = None
    """The indices of the steps that the point's trials time."""
    spared: frozenset[str] | None = frozenset()
    """The keys of the counters whose branches are not to be forced. None stands for all."""
    patience_s: float = 120
    """How long a forced branch may take."""

    result_type = ProfileResult

    def new_report(self) -> Report:
        return RareWorkReport()

    def obstacle(self, target: Target) -> str | None:
        return why_not_profiled(target)

    def instrument(self, process: Process, reporter: Reporter, home: Path, folder: Path) -> Instrument:
        journal = Journal(self.schedule, reporter.folder, folder, counts_lines=True)
        branches = Branches(journal.profile, self.schedule, folder, self.spared)
        settings = SettingsWatch(process, reporter, home, folder) if process.trial.target.is_users_code else None
        return RareWorkProfiler(process, reporter, journal, branches, self.patience_s, settings)

    def failed(self, result: ProfileResult, outcomes: Sequence[Outcome]) -> ProfileResult:
        forcing = {key for outcome in outcomes for key in getattr(outcome.report, "forcing", ())}
        return replace(result, forcing=tuple(sorted(forcing)))

    def combine(self, trial: Trial[Any], ranks: Sequence[Outcome]) -> ProfileResult:
        peak_bytes = peak_memory_bytes(ranks) if isinstance(trial.target, Script) else 0
        error = over_memory_limit(trial, peak_bytes)
        if error:
            return ProfileResult("oom", error)
        profiles = [rank.report.profile for rank in ranks]
        whole_run, sites = price(profiles, self.timed)
        stacks = step_stacks(profiles) if whole_run else []
        return ProfileResult(
            "ok",
            whole_run=whole_run,
            sites=sites,
            peak_memory_bytes=peak_bytes,
            stacks=stacks,
            settings=suspects.of_trial(ranks, stacks),
            line_counts=joined_counts(profiles),
        )


def why_not_profiled(target: Target) -> str | None:
    """Say why a target cannot be profiled, if it cannot."""
    return "a Ray Train script is not watched." if target.starts_own_workers else None
