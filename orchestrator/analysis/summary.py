"""Everything that the analysis has to say about one set of tables."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import pandas as pd
from pydantic_core import to_jsonable_python

from orchestrator.analysis.answers import MIN_EFFICIENCY, BestLayout, BreakEven, Curve, CurvePoint, Site, WholeRun
from orchestrator.analysis.break_even import break_even
from orchestrator.analysis.cautions import Disturbed, cautions
from orchestrator.analysis.curves import split
from orchestrator.analysis.fixes import with_fixes
from orchestrator.analysis.layouts import best_layouts
from orchestrator.analysis.link_speed import pay_off
from orchestrator.analysis.scaling import judge
from orchestrator.diagnosis.causes import explain
from orchestrator.diagnosis.whole_run import PARTS, with_whole_run
from orchestrator.results.schema import FORMAT_VERSION
from orchestrator.results.tables import Tables

_BATCHES = ("batch_per_worker", "global_batch", "grad_accumulation")
_NESTED = (
    "step_breakdown_s",
    "lost_s",
    "lost_low_s",
    "lost_high_s",
    "causes",
    "evidence",
    "fixes",
    "whole_run",
    "sites",
    "communication_s",
    "traffic",
    "assumes",
)


@dataclass(frozen=True)
class Summary:
    name: str
    output: str | None
    worker_noun: str
    min_efficiency: float
    warnings: tuple[str, ...]
    curves: tuple[Curve, ...]
    break_even: tuple[BreakEven, ...]
    best_layouts: tuple[BestLayout, ...] = ()

    @property
    def overall(self) -> "Summary":
        """With the whole run's figures, where they are known."""
        return replace(self, curves=tuple(curve.overall for curve in self.curves))

    def to_json(self) -> dict[str, Any]:
        """Plain Python values, with None for what is unknown."""
        return {"format_version": FORMAT_VERSION, **to_jsonable_python(self, inf_nan_mode="null")}

    def scaling_frame(self) -> pd.DataFrame:
        """One row a point."""
        names = [field.name for field in fields(CurvePoint) if field.name not in _NESTED]
        rows = [
            (curve.key, vars(point) | {"recommended": point is curve.recommended})
            for curve in self.curves
            for point in curve.points
        ]
        return _frame(rows, [*names, "recommended"])

    def whole_run_frame(self) -> pd.DataFrame:
        """One row a watched point."""
        names = [field.name for field in fields(WholeRun) if field.name != "share"]
        rows = [
            (curve.key, point, vars(run) | {f"share.{part}": share for part, share in run.share.items()})
            for curve in self.curves
            for point in curve.points
            if (run := point.whole_run)
        ]
        return _by_point(rows, [*names, *(f"share.{part}" for part in ("steps", *PARTS))])

    def sites_frame(self) -> pd.DataFrame:
        """One row for each point and line."""
        rows = [
            (curve.key, point, vars(site)) for curve in self.curves for point in curve.points for site in point.sites
        ]
        return _by_point(rows, [field.name for field in fields(Site)])

    def break_even_frame(self) -> pd.DataFrame:
        """One row a break-even."""
        names = ["workers", "nodes", "axis", "status", "faster_side", "value", "low", "high", "text"]
        return _frame([(entry.key, vars(entry)) for entry in self.break_even], names)

    def best_layouts_frame(self) -> pd.DataFrame:
        """One row for each job and worker count, and one more for each tie."""
        rows = [
            (one.key, vars(one) | {"best": one is best}) for best in self.best_layouts for one in (best, *best.ties)
        ]
        return _frame(rows, ["workers", "nodes", "best", "samples_per_s", "tokens_per_s", "mfu", "peak_memory_bytes"])

    def causes_frame(self) -> pd.DataFrame:
        """One row for each cause of each point. `share` is of the step; `main` marks the point's `cause`."""
        names = ["workers", "nodes", "cause", "lost_s", "lost_low_s", "lost_high_s", "share", "significant", "main"]
        rows = [(curve.key, row) for curve in self.curves for point in curve.points for row in _cause_rows(point)]
        return _frame(rows, names)


def summarize(tables: Tables, min_efficiency: float = MIN_EFFICIENCY) -> Summary:
    rows = split(tables.trials)
    curves = judge(tables.trials, rows, min_efficiency, tables.worker_noun)
    curves = with_whole_run(tables, rows, explain(tables, rows, curves), min_efficiency)
    curves = with_fixes(curves, tables)
    disturbed = Disturbed(tables.trials)
    curves = [
        replace(curve, notes=curve.notes + notes) if (notes := tuple(disturbed.notes(own.rows))) else curve
        for own, curve in zip(rows, curves, strict=True)
    ]
    overall = [curve.overall for curve in curves]
    return Summary(
        name=tables.name,
        output=tables.output,
        worker_noun=tables.worker_noun,
        min_efficiency=min_efficiency,
        warnings=cautions(tables, rows, curves),
        curves=tuple(curves),
        break_even=(*pay_off(overall, min_efficiency, tables.worker_noun), *break_even(overall, tables.worker_noun)),
        best_layouts=best_layouts(tables.trials, rows, curves),
    )


def _cause_rows(point: CurvePoint) -> Iterator[dict[str, Any]]:
    for cause, lost_s in (point.lost_s or {}).items():
        yield vars(point) | {
            "cause": cause,
            "lost_s": lost_s,
            "lost_low_s": (point.lost_low_s or {}).get(cause),
            "lost_high_s": (point.lost_high_s or {}).get(cause),
            "share": lost_s / point.step_time_s if point.step_time_s else None,
            "significant": cause in point.causes,
            "main": cause == point.cause,
        }


def _by_point(rows: list[tuple[dict[str, Any], CurvePoint, dict[str, Any]]], names: list[str]) -> pd.DataFrame:
    placed = [(key, row | {"workers": point.workers, "nodes": point.nodes}) for key, point, row in rows]
    return _frame(placed, ["workers", "nodes", *names])


def _frame(rows: list[tuple[dict[str, Any], dict[str, Any]]], names: list[str]) -> pd.DataFrame:
    """Each row is a curve's key and some answers, of which `names` are kept."""
    answers = pd.DataFrame([answer for _, answer in rows], columns=names)
    settings = pd.DataFrame([key for key, _ in rows], index=answers.index)
    settings = settings.drop(columns=[name for name in _BATCHES if name in names], errors="ignore")
    # A user's column may be called `value` or `cause` too.
    settings = settings.rename(columns={name: f"key.{name}" for name in names})
    return pd.concat([settings, answers], axis=1)
