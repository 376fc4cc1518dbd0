"""The report's figures. Each is drawn only where the data have something to show."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from orchestrator.analysis.advice import Goal
from orchestrator.analysis.answers import Prediction
from orchestrator.analysis.summary import Summary
from orchestrator.results.tables import Tables

if TYPE_CHECKING:
    from orchestrator.report.charts.figure import Figure

NAMES = (
    "layouts",
    "speedup",
    "throughput",
    "break-even",
    "backends",
    "whole-run",
    "lost-time",
    "ranks",
    "gpu-use",
    "time-and-cost",
)
"""The files that a results folder's `charts/` can hold."""


def figures(tables: Tables, summary: Summary, goal: Goal, predictions: Sequence[Prediction] = ()) -> list["Figure"]:
    # These import Altair, which is slow, and which a report can do without.
    from orchestrator.report.charts import break_even, causes, choices, layouts, predicted, scaling, whole_run

    overall = summary.overall
    every = [
        predicted.predictions(summary, predictions),
        layouts.layouts(summary),
        scaling.speedup(overall),
        break_even.break_even(overall),
        whole_run.whole_run(summary),
        causes.lost_time(summary),
        choices.time_and_cost(summary, goal),
        scaling.throughput(overall),
        choices.backends(summary),
        causes.ranks(tables, summary),
        causes.gpu_use(tables, summary),
    ]
    return [figure for figure in every if figure.subjects]
