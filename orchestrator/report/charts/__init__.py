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
    "timeline",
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
    """Return the report's figures that have something to show, in the page's order. None is rendered yet."""
    # These import Altair, which is slow, and which a report can do without.
    from orchestrator.report.charts import (
        break_even,
        causes,
        choices,
        layouts,
        predicted,
        ranks,
        scaling,
        timeline,
        whole_run,
    )

    every = [
        predicted.predictions(summary, predictions),
        timeline.timeline(summary),
        layouts.layouts(summary),
        scaling.speedup(summary),
        break_even.break_even(summary),
        whole_run.whole_run(summary),
        causes.lost_time(summary),
        choices.time_and_cost(summary, goal),
        scaling.throughput(summary),
        choices.backends(summary),
        ranks.ranks(tables, summary),
        ranks.gpu_use(tables, summary),
    ]
    return [figure for figure in every if figure.subjects]
