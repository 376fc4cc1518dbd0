"""A summary as the DataFrames of the Python API. Their columns are a curve's settings, then fields of the JSON."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import pandas as pd

from orchestrator.analysis.answers import Cost, Curve, CurvePoint
from orchestrator.report.document import WordedSummary, point_fields, whole_run_fields
from orchestrator.spec.causes import RECURRING
from orchestrator.spec.site import Site

_BATCHES = ("batch_per_worker", "global_batch", "grad_accumulation")
_NESTED = {
    *("step_breakdown_s", "lost_s", "lost_low_s", "lost_high_s", "causes", "evidence", "fixes"),
    *("whole_run", "phases", "sites", "communication_s", "traffic", "assumes"),
}
"""The fields of a point that do not fit in a cell."""
_WHOLE_RUN = (
    *("samples_per_s", "speedup", "speedup_low", "speedup_high", "verdict"),
    *("epoch_s", "passes_per_epoch", "watched_steps", "unseen"),
)
_COSTS = ("cause", "lost_s", "lost_low_s", "lost_high_s", "share", "significant", "main", "source", "file", "line")


class _FrameRow(NamedTuple):
    settings: dict[str, Any]
    answers: dict[str, Any]


def scaling(summary: WordedSummary) -> pd.DataFrame:
    """Return a DataFrame with a row for each point: its settings, throughput, speed-up and verdict."""
    rows = []
    for curve, point in _points(summary):
        rows.append(_FrameRow(curve.key, point_fields(point) | {"recommended": point is curve.recommended}))
    columns = [name for name in point_fields(CurvePoint(1, None)) if name not in _NESTED]
    return _frame(rows, [*columns, "recommended"])


def whole_run(summary: WordedSummary) -> pd.DataFrame:
    """Return a DataFrame with a row for each profiled point: its whole-run figures, and each part's share of it."""
    rows = []
    for curve, point in _points(summary):
        answers = whole_run_fields(point)
        if answers:
            shares = {f"share.{part}": share for part, share in answers["share"].items()}
            rows.append(_of_point(curve, point, answers | shares))
    parts = [f"share.{cause.part}" for cause in RECURRING]
    return _frame(rows, ["workers", "nodes", *_WHOLE_RUN, "share.steps", *parts])


def sites(summary: WordedSummary) -> pd.DataFrame:
    """Return a DataFrame with a row for each costly line of source of each point."""
    rows = []
    for curve, point in _points(summary):
        rows += [_of_point(curve, point, vars(site)) for site in point.sites]
    return _frame(rows, ["workers", "nodes", *(field.name for field in fields(Site))])


def causes(summary: WordedSummary) -> pd.DataFrame:
    """Return one row for each cost of each point. `main` marks the point's `cause`."""
    rows = []
    for curve, point in _points(summary):
        rows += [_of_point(curve, point, _cost_fields(cost, point)) for cost in point.costs]
    return _frame(rows, ["workers", "nodes", *_COSTS])


def break_even(summary: WordedSummary) -> pd.DataFrame:
    """Return a DataFrame with a row for each break-even."""
    rows = [_FrameRow(entry.key, vars(entry)) for entry in summary.break_even]
    return _frame(rows, ["workers", "nodes", "axis", "status", "faster_side", "value", "low", "high", "text"])


def best_layouts(summary: WordedSummary) -> pd.DataFrame:
    """Return one row for each job and worker count, and one more for each tie."""
    rows = []
    for best in summary.best_layouts:
        rows += [_FrameRow(layout.key, vars(layout) | {"best": layout is best}) for layout in (best, *best.ties)]
    return _frame(rows, ["workers", "nodes", "best", "samples_per_s", "tokens_per_s", "mfu", "peak_memory_bytes"])


def _cost_fields(cost: Cost, point: CurvePoint) -> dict[str, Any]:
    """Return a cost's cells. Its `share` is of what was measured: the steady step, or the whole run for a profile."""
    step_s = point.step_time_s
    if point.whole_run and cost.source == "samples":
        step_s = point.whole_run.step_s
    return vars(cost) | {
        "lost_s": cost.seconds,
        "lost_low_s": cost.low,
        "lost_high_s": cost.high,
        "share": cost.seconds / step_s if step_s else None,
        "main": cost.significant and cost.cause == point.cause,
    }


def _points(summary: WordedSummary) -> list[tuple[Curve, CurvePoint]]:
    pairs = []
    for curve in summary.curves:
        pairs += [(curve, point) for point in curve.points]
    return pairs


def _of_point(curve: Curve, point: CurvePoint, answers: dict[str, Any]) -> _FrameRow:
    return _FrameRow(curve.key, answers | {"workers": point.workers, "nodes": point.nodes})


def _frame(rows: list[_FrameRow], columns: Sequence[str]) -> pd.DataFrame:
    """Put each row's settings beside those of its answers that `columns` names."""
    answers = pd.DataFrame([row.answers for row in rows], columns=list(columns))
    settings = pd.DataFrame([row.settings for row in rows], index=answers.index)
    settings = settings.drop(columns=[name for name in _BATCHES if name in columns], errors="ignore")
    # A user's column may be called `value` or `cause` too.
    settings = settings.rename(columns={name: f"key.{name}" for name in columns})
    return pd.concat([settings, answers], axis=1)
