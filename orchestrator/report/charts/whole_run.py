"""What a whole run is spent on, for each worker count."""

from functools import partial
from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import duration, placed
from orchestrator.report.charts.figure import Figure, colors, marks, panel
from orchestrator.report.charts.subjects import curve_subtitle
from orchestrator.report.wording.causes import WORDS
from orchestrator.spec.causes import RECURRING

_PARTS = {"steps": "training steps"} | {str(cause.part): WORDS[cause.name].label for cause in RECURRING}


def whole_run(summary: Summary) -> Figure:
    profiled = [curve for curve in summary.curves if _step_shares(curve)]
    profiled.sort(key=lambda curve: min(_step_shares(curve)))
    caption = "Training steps, and the work that recurs between them. Start-up is left out."
    return Figure("whole-run", "The whole run", caption, profiled, partial(_draw, summary), 2)


def _step_shares(curve: Curve) -> list[float]:
    """Return the share of the run that training steps take, for each profiled point."""
    return [point.whole_run.share["steps"] for point in curve.measured if point.whole_run]


def _draw(summary: Summary, curve: Curve) -> Any:
    by_epoch = all(point.whole_run.epoch_s for point in curve.measured if point.whole_run)
    names = []
    bars = []
    for point in curve.measured:
        if point.whole_run and point.samples_per_s:
            names.append(placed(point.workers, point.nodes, summary.worker_noun))
            total_s = point.whole_run.epoch_s if by_epoch else 1000 / point.samples_per_s
            bars += _stacked_bar(names[-1], point.whole_run.share, total_s or 0)

    amount = "an epoch" if by_epoch else f"1,000 {curve.unit}"
    x = alt.X("seconds:Q", title=labels.plain(f"seconds for {amount}"))
    y = alt.Y("name:N", sort=names, title=None)
    layer = marks("bar", bars, x, y, colors("part", list(_PARTS.values())), alt.Order("order:Q"), tips=True)
    return panel([layer], "The whole run", curve_subtitle(curve, summary), height=34 * len(names), width=310)


def _stacked_bar(name: str, shares: dict[str, float], total_s: float) -> list[dict[str, Any]]:
    segments = []
    for order, (part, title) in enumerate(_PARTS.items()):
        seconds = shares[part] * total_s
        tip = f"{name}, {title}: {duration(seconds)}"
        segments.append({"name": name, "part": title, "seconds": seconds, "order": order, "tip": tip})
    return segments
