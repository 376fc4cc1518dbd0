"""Alternatives side by side: backends, and time against cost."""

from functools import partial
from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.advice import Advice, Goal, advise
from orchestrator.analysis.answers import Curve
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import duration, placed
from orchestrator.report.charts.figure import BLUE, COLORS, GREY, INK, Figure, colors, log_axis, marks, panel
from orchestrator.report.charts.grouping import group, scaling_of, subject
from orchestrator.report.gpu_types import compares_gpus
from orchestrator.report.recommendation import named
from orchestrator.report.text import spaced

_BACKEND = {"backend", "framework", "strategy"}
_MOST_PLACES = 8
_MOST_DOTS = 200
_MOST_LABELS = 24
_SECONDS_IN = {"hours": 3600, "minutes": 60, "seconds": 1}
_FRONTIER = "frontier, with its worker count"
_BEATEN = "another is no slower and cheaper"


def backends(summary: Summary) -> Figure:
    measured = [curve for curve in summary.curves if curve.measured]
    differing = labels.varying(curve.key for curve in measured)
    # An option exists only under some backends, so it belongs with the backend's name.
    within = _BACKEND | {name for name in differing if name.startswith("options.")}
    groups = [curves for curves in group(measured, within) if _varying(curves) & _BACKEND]
    caption = "Throughput of one job under each backend. The best speed-up need not be the most samples a second."
    draw = partial(_draw_backends, differing=differing, noun=summary.worker_noun)
    return Figure("backends", "Backends side by side", caption, groups, draw, most=4)


def _varying(curves: list[Curve]) -> set[str]:
    return labels.varying(curve.key for curve in curves)


def _draw_backends(curves: list[Curve], differing: set[str], noun: str) -> Any:
    drawn = spaced(curves, len(COLORS))
    ticks = _placement_ticks(drawn)
    series = [labels.label(curve.key, _varying(drawn)) for curve in drawn]
    bars = []
    for name, curve in zip(series, drawn, strict=True):
        bars += _bars(name, curve, ticks)

    x_title = f"{noun}s / nodes" if any(nodes > 1 for _, nodes in ticks) else f"{noun}s"
    x = alt.X("place:N", title=x_title, sort=list(ticks.values()), axis=alt.Axis(labelAngle=0))
    y = alt.Y("rate:Q", title=labels.plain(f"{drawn[0].unit} per second"), axis=alt.Axis(tickCount=5))
    layer = marks("bar", bars, x, y, alt.XOffset("series:N", sort=series), colors("series", series), tips=True)
    subtitle = subject(curves, differing)
    if len(drawn) < len(curves):
        subtitle += f" ({len(drawn)} of {len(curves):,} curves)"
    return panel([layer], "Backends" + scaling_of(drawn[0]), subtitle, height=170)


def _placement_ticks(curves: list[Curve]) -> dict[tuple[int, int], str]:
    """Return the axis's label for each (workers, nodes) that is drawn."""
    placements: set[tuple[int, int]] = set()
    for curve in curves:
        placements.update((point.workers, point.nodes or 1) for point in curve.measured)
    ticks = {}
    for workers, nodes in spaced(sorted(placements), _MOST_PLACES):
        ticks[workers, nodes] = f"{workers}/{nodes}" if nodes > 1 else f"{workers}"
    return ticks


def _bars(name: str, curve: Curve, ticks: dict[tuple[int, int], str]) -> list[dict[str, Any]]:
    bars = []
    for point in curve.measured:
        tick = ticks.get((point.workers, point.nodes or 1))
        if tick:
            tip = f"{name}, {placed(point.workers, point.nodes)}: {labels.rate(point.steady.samples_per_s, curve.unit)}"
            bars.append({"series": name, "place": tick, "rate": point.steady.samples_per_s, "tip": tip})
    return bars


def time_and_cost(summary: Summary, goal: Goal) -> Figure:
    jobs = []
    if goal.samples:
        jobs = [advice for advice in advise(summary, goal) if advice.frontier]
    differing = labels.varying(advice.job for advice in jobs)
    what = "simulated configuration, by its GPU count" if compares_gpus(summary) else "configuration, start-up included"
    caption = f"Each dot is one {what}. Along the frontier, less time costs more."
    draw = partial(_draw_time_and_cost, goal=goal, differing=differing, noun=summary.worker_noun)
    return Figure("time-and-cost", "Time and cost", caption, jobs, draw, most=4)


def _draw_time_and_cost(advice: Advice, goal: Goal, differing: set[str], noun: str) -> Any:
    unit = _time_unit(advice)
    dots = _dots(advice, _SECONDS_IN[unit], noun)
    deadline = [{"time": goal.deadline_s / _SECONDS_IN[unit]}] if goal.deadline_s else []
    x = log_axis(alt.X, "time", f"time ({unit})", (row["time"] for row in dots + deadline))
    y = log_axis(alt.Y, "cost", "cost" if goal.price_per_hour else f"{noun}-hours", (dot["cost"] for dot in dots))
    layers = [
        marks("rule", deadline, x, color=INK, strokeDash=[4, 4]),
        marks("text", deadline, x, text="deadline", color=INK, y=-7),
        *(_gpu_layers if dots[0]["gpu"] else _dot_layers)(dots, x, y),
    ]
    subtitle = labels.label(advice.job, differing | set(labels.MAIN_SETTINGS))
    if len(dots) < len(advice.configurations):
        subtitle += f" ({len(dots)} of {len(advice.configurations):,} drawn)"
    return panel(layers, labels.plain(f"Time and cost of {goal.samples:,.0f} {advice.unit}"), subtitle)


def _time_unit(advice: Advice) -> str:
    longest_s = max(option.time_s or 0 for option in advice.configurations)
    if longest_s > 7200:
        return "hours"
    if longest_s > 120:
        return "minutes"
    return "seconds"


def _dots(advice: Advice, unit_s: float, noun: str) -> list[dict[str, Any]]:
    """Return a row for each configuration on the frontier, and for as many of the others as can be drawn."""
    shown = labels.varying(option.key for option in advice.configurations)
    frontier = {id(option) for option in advice.frontier}
    beaten = [option for option in advice.configurations if id(option) not in frontier]
    return [
        {
            "time": (option.time_s or 0) / unit_s,
            "cost": option.cost or option.worker_hours,
            "kind": _FRONTIER if id(option) in frontier else _BEATEN,
            "workers": option.workers,
            "gpu": option.key.get("gpu_type"),
            "tip": f"{named(option, shown, noun)}: {duration(option.time_s or 0)}",
        }
        for option in [*spaced(beaten, _MOST_DOTS), *advice.frontier]
    ]


def _dot_layers(dots: list[dict[str, Any]], x: Any, y: Any) -> list[Any]:
    frontier = [dot for dot in dots if dot["kind"] == _FRONTIER]
    color = colors("kind", [_FRONTIER, _BEATEN], [BLUE, GREY])
    return [
        marks("line", frontier, x, y, color=BLUE),
        marks("point", dots, x, y, color, tips=True, filled=True, size=55, opacity=0.9),
        marks("text", spaced(frontier, 8), x, y, alt.Text("workers:Q"), dx=7, dy=-9, color=BLUE),
    ]


def _gpu_layers(dots: list[dict[str, Any]], x: Any, y: Any) -> list[Any]:
    """Draw each type of GPU in a colour of its own, since the choice is among those."""
    types = sorted({dot["gpu"] for dot in dots})
    color = colors("gpu", types, COLORS * len(types))
    return [
        marks("line", [dot for dot in dots if dot["kind"] == _FRONTIER], x, y, color=GREY),
        marks("point", dots, x, y, color, tips=True, filled=True, size=55, opacity=0.9),
        marks("text", dots[-_MOST_LABELS:], x, y, alt.Text("workers:Q"), dx=7, dy=-9, color=INK),
    ]
