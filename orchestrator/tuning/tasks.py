"""A trial of a remedy is a watch, which must also give what a timed trial gives."""

import json
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.profiling.pricing import FIRST_STEPS
from orchestrator.spec.report import Ending, Step, Timing
from orchestrator.spec.result import TrialResult
from orchestrator.spec.tuning import UNPROVED, Finding, Survey, worst
from orchestrator.trial.trial import Trial

MOST_WEIGHTS = 256


def as_timed(ending: Ending) -> Ending:
    """With its watched steps as the timed window."""
    if not (watched := ending.report.watched):
        return ending
    steps = [Step(s.wall_s - s.validation_s, s.wait_s, s.samples, new_epoch=s.new_epoch) for s in watched.steps]
    warmup, timed = steps[: min(FIRST_STEPS, len(steps) - 1)], steps[min(FIRST_STEPS, len(steps) - 1) :]
    windows = {"train": Timing(timed, sum(step.time_s for step in timed))}
    return replace(ending, report=replace(ending.report, watched=None, warmup=warmup, windows=windows))


def result(trial: Trial, timed: TrialResult, ranks: Sequence[Ending]) -> TrialResult:
    measured, run = timed.measured, timed.whole_run
    if not measured:
        return timed
    if trial.steps:
        weights = next(iter(ranks[0].report.trained.weights), [])
        return replace(
            timed, measured=replace(measured, weights=json.dumps(weights[:: 1 + len(weights) // MOST_WEIGHTS]))
        )
    if not run or not measured.samples_per_step:
        why = (
            "its samples could not be counted" if run else "it ended too soon to be timed. Give it more epochs or steps"
        )
        return TrialResult("failed", f"{why}.", log=timed.log)
    rate = measured.samples_per_step * measured.distinct_share / (run.step_time_s + run.recurring_s)
    survey = ranks[0].report.survey
    for other in (each.report.survey for each in ranks[1:]):
        if survey and other:
            _add_evidence(survey, other)
    unit = "tokens" if trial.count == "tokens" else measured.unit
    return replace(timed, measured=replace(measured, whole_run_samples_per_s=rate, unit=unit), survey=survey)


def _add_evidence(survey: Survey, other: Survey) -> None:
    """Add what another rank saw to the first rank's survey. A proof must hold on every rank that made it."""
    _add_findings(survey.findings, other.findings)
    for built in survey.built:
        for theirs in (each for each in other.of(built.kind) if each.at == built.at):
            built.facts |= {fact: True for fact in ("unused", "buffers_change") if theirs.facts.get(fact)}
            _add_findings(built.findings, theirs.findings)


def _add_findings(ours: dict[str, Finding], theirs: dict[str, Finding]) -> None:
    for name, finding in theirs.items():
        ours[name] = worst([ours.get(name, UNPROVED), finding])
