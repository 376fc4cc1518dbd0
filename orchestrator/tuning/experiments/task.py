"""The trial of an experiment: a steady timing with some settings reset, which also shows what its first steps did."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.measure.instrument import Instrument
from orchestrator.measure.meter import SteadyMeter, TimeReport
from orchestrator.measure.tasks import TimeTask
from orchestrator.settings.watch import SettingsWatch
from orchestrator.spec.report import Report, Trained
from orchestrator.spec.result import TimeResult
from orchestrator.spec.setting import SettingKey
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import Outcome, Process, Trial
from orchestrator.tuning import rank as in_rank

COMPARED_STEPS = (1, 3)
"""The model is read after these steps. They are always warm-up, so reading it costs the timing nothing."""


@dataclass
class _ExperimentReport(TimeReport):
    early: list[Trained] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ExperimentTask(TimeTask):
    """Time the job from a fixed seed, with these settings at their defaults.

    Its row's `loss` is that of the last compared step, and its `weights` are how far a sample of them moved until then.
    """

    resets: tuple[SettingKey, ...] = ()

    def new_report(self) -> Report:
        return _ExperimentReport()

    def instrument(self, process: Process, reporter: Reporter, home: Path, folder: Path) -> Instrument:
        SettingsWatch(process, reporter, home, folder, self.resets)
        in_rank.seed_loaders(process, COMPARED_STEPS[-1])
        # A meter throws prefetched batches away after its first steps, which would change the data that follow.
        return _SeededMeter(process, reporter, self.seconds, max(self.warm_up_steps, COMPARED_STEPS[-1]))

    def combine(self, trial: Trial[Any], ranks: Sequence[Outcome]) -> TimeResult:
        result = super().combine(trial, ranks)
        early = ranks[0].report.early
        if not result.measured or len(early) < len(COMPARED_STEPS):
            return result
        first, last = ((trained.weights or [[]])[0] for trained in early)
        moved = [after - before for before, after in zip(first, last, strict=False)]
        return replace(result, measured=replace(result.measured, loss=early[-1].loss, weights=json.dumps(moved)))


class _SeededMeter(SteadyMeter):
    def __init__(self, process: Process, reporter: Reporter, seconds: float | None, warm_up: int) -> None:
        super().__init__(process, reporter, repeats=1, explain=False, seconds=seconds, warm_up=warm_up)
        self._process = process
        self._steps_done = 0

    def script_starts(self) -> None:
        in_rank.seed(self._process)

    def step_done(self, *args: Any, **kwargs: Any) -> bool:
        self._steps_done += 1
        if self._steps_done in COMPARED_STEPS:
            self._reporter.report.early.append(self._training.inspect())
        return super().step_done(*args, **kwargs)
