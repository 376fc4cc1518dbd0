"""The one adapter from a summary to the JSON of `run --json`, `analyze --json` and `summary.json`.

The JSON's shape is a promise, and differs from the records of `analysis/answers.py` in three ways. Notes are sentences.
A point's own figures are those of its steady steps, with the whole run's under `whole_run`. And of its costs it has
those within a step, as three tables by cause.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import to_jsonable_python

from orchestrator.analysis.advice import Goal, advise
from orchestrator.analysis.answers import Cost, CurvePoint
from orchestrator.analysis.summary import Summary
from orchestrator.report.wording import worded
from orchestrator.results.schema import FORMAT_VERSION
from orchestrator.spec.record import RecordedRun


@dataclass(frozen=True)
class WordedSummary(Summary):
    """A summary as Python's users get it, with a sentence for each note."""

    @classmethod
    def of(cls, summary: Summary) -> "WordedSummary":
        return cls(**vars(worded(summary)))

    def to_json(self) -> dict[str, Any]:
        """Return the fields of `analyze --json` as plain Python values, with None for what is unknown."""
        curves = []
        for curve in self.curves:
            curves.append(vars(curve) | {"points": [point_fields(point) for point in curve.points]})
        fields = {"format_version": FORMAT_VERSION} | vars(self) | {"curves": curves}
        if self.records is None:
            del fields["records"]
        return _plain_values(fields | _of_records(self.records))


def document(summary: Summary, goal: Goal | None = None) -> dict[str, Any]:
    """Return the whole JSON: the summary, and the advice for the goal."""
    goal = goal or Goal()
    advice = advise(summary, goal)
    if not goal.samples:  # Without the job's size the configurations would only repeat the curves.
        advice = tuple(replace(job, configurations=()) for job in advice)
    return WordedSummary.of(summary).to_json() | _plain_values({"goal": goal, "advice": worded(advice)})


def ambiguous_document(why: str, readings: Mapping[str, Summary], goal: Goal | None = None) -> dict[str, Any]:
    """Return the JSON for an ambiguous table: no curves, and under `readings` a full document for each flag."""
    return {
        "format_version": FORMAT_VERSION,
        "output": None,
        "warnings": [why],
        "curves": [],
        "break_even": [],
        "advice": [],
        "readings": {flag: document(summary, goal) for flag, summary in readings.items()},
    }


def dumps(content: Any) -> str:
    return json.dumps(content, indent=2, allow_nan=False)


def point_fields(point: CurvePoint) -> dict[str, Any]:
    """Return a point's fields, under the names and in the order of the JSON."""
    fields: dict[str, Any] = {}
    for name, value in vars(point).items():
        if name == "costs":
            fields |= _losses(point.step_costs)
        elif name not in ("steady", "loading"):
            fields[name] = value
    return fields | vars(point.steady) | {"whole_run": whole_run_fields(point)}


def whole_run_fields(point: CurvePoint) -> dict[str, Any] | None:
    """Return the JSON's `whole_run`, or None for a point that was not profiled."""
    run = point.whole_run
    if run is None:
        return None
    return {
        "samples_per_s": point.samples_per_s,
        "speedup": point.speedup,
        "speedup_low": point.speedup_low,
        "speedup_high": point.speedup_high,
        "verdict": point.verdict,
        "epoch_s": run.epoch_s,
        "passes_per_epoch": run.passes_per_epoch,
        "watched_steps": run.profiled_steps,
        "share": run.share,
        "unseen": run.unseen,
    }


def _of_records(records: Sequence[RecordedRun] | None) -> dict[str, Any]:
    """Return the fields that only records have: all their slow ranks, and the latest hang."""
    if records is None:
        return {}
    slow_ranks = [vars(slow) | {"output": run.output} for run in records for slow in run.slow_ranks]
    hang = next((run.hang for run in reversed(records) if run.hang), None)
    return {"basis": "recorded", "slow_ranks": slow_ranks, "hang": hang}


def _losses(costs: Mapping[str, Cost]) -> dict[str, dict[str, float] | None]:
    return {
        "lost_s": {cause: cost.seconds for cause, cost in costs.items()} or None,
        "lost_low_s": {cause: cost.low for cause, cost in costs.items() if cost.low is not None} or None,
        "lost_high_s": {cause: cost.high for cause, cost in costs.items() if cost.high is not None} or None,
    }


def _plain_values(fields: dict[str, Any]) -> dict[str, Any]:
    return dict(to_jsonable_python(fields, inf_nan_mode="null"))
