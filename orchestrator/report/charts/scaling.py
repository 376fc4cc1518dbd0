"""Speed-up and throughput against workers."""

import math
from collections.abc import Iterator
from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve
from orchestrator.analysis.labels import joined
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import placed
from orchestrator.report.charts.figure import COLORS, GREY, INK, Figure, colors, log_axis, marks, panel, workers_axis
from orchestrator.report.charts.grouping import legible_groups, scaling_of, subject
from orchestrator.report.text import spaced

_MOST_POINTS = 64
_LONGEST_BAR = 4  # One wild interval would otherwise flatten every line of its panel.
_PACKED = "packed on fewest nodes"
_SPREAD = "spread over more"

Dot = dict[str, Any]
"""A row of the chart's data, for one point."""


def speedup(summary: Summary) -> Figure:
    curves = [curve for curve in summary.curves if len(curve.measured) > 1]
    caption = (
        "Samples a second over the baseline's, for the whole run where that was watched. "
        "Below the 1x line, adding workers makes training slower. "
        "Where trials were repeated, bars are 95% intervals, cut off at four times either way."
    )
    return _figure("speedup", "Speed-up", caption, curves, summary)


def throughput(summary: Summary) -> Figure:
    curves = [curve for curve in summary.curves if curve.measured]
    caption = "Over all workers. The dashed lines are perfect scaling; bars are the intervals against the baseline."
    return _figure("throughput", "Throughput", caption, curves, summary)


def _figure(name: str, title: str, caption: str, curves: list[Curve], summary: Summary) -> Figure:
    differing = labels.varying(curve.key for curve in curves)

    def draw(group: list[Curve]) -> Any:
        drawn = spaced(group, len(COLORS))
        subtitle = subject(group, differing)
        if len(drawn) < len(group):
            subtitle += f" ({len(drawn)} of {len(group):,} curves)"
        layers = _layers(drawn, summary.worker_noun, relative=name == "speedup")
        return panel(layers, title + scaling_of(drawn[0]), subtitle)

    return Figure(name, title, caption, legible_groups(curves) if curves else [], draw)


def _layers(curves: list[Curve], noun: str, relative: bool) -> list[Any]:
    """Return one panel's marks, from the back to the front. `relative` draws speed-ups, and not throughput."""
    series = _series_names(curves)
    points: list[Dot] = []
    for name, curve in zip(series, curves, strict=True):
        points += _points(curve, name, relative, noun)
    packed = [dot for dot in points if dot["placement"] == _PACKED]

    x = workers_axis((dot["workers"] for dot in points), noun)
    y = _value_axis(points, curves[0].unit, relative)
    color = colors("series", series, characters=20 if len(packed) < len(points) else 48)
    layers = _perfect_scaling(packed, x, y, color, relative)
    if noun != "node":
        layers += _node_boundary(packed, x)
    return layers + _measurements(points, packed, x, y, color)


def _series_names(curves: list[Curve]) -> list[str]:
    shown = labels.varying(curve.key for curve in curves)
    unnamed = "default" if shown else ""
    return [labels.label(curve.key, shown) or unnamed for curve in curves]


def _value_axis(points: list[Dot], unit: str, relative: bool) -> Any:
    extent = []
    for dot in points:
        extent += [dot[field] for field in ("value", "low", "high", "ideal") if dot[field]]
    if relative:
        return log_axis(alt.Y, "value", "speed-up", [1, *extent], "x")
    return log_axis(alt.Y, "value", f"{unit} per second", extent)


def _perfect_scaling(packed: list[Dot], x: Any, y: Any, color: Any, relative: bool) -> list[Any]:
    ideal = [dot | {"value": dot["ideal"]} for dot in packed]
    if not relative:
        return [marks("line", ideal, x, y, color, strokeDash=[4, 4], strokeWidth=1, opacity=0.6)]
    top = max(ideal, key=lambda dot: dot["ideal"])
    return [
        marks("line", ideal, x, y, alt.Detail("series:N"), color=GREY, strokeDash=[4, 4], strokeWidth=1),
        marks("rule", [{"value": 1}], y, color=INK),
        marks("text", [top], x, y, text="ideal", color=GREY, align="right", dx=-20, dy=-6),
    ]


def _measurements(points: list[Dot], packed: list[Dot], x: Any, y: Any, color: Any) -> list[Any]:
    """Draw every point with its interval. The line joins each count's placement on the fewest nodes."""
    intervals = [dot | {"value": dot["low"]} for dot in points if dot["low"]]
    shape = [_placement()] if len(packed) < len(points) else []
    return [
        marks("line", packed, x, y, color),
        marks("rule", intervals, x, y, color, alt.Y2("high:Q"), strokeWidth=1.5),
        marks("point", points, x, y, color, *shape, tips=True, filled=True, size=60, opacity=1),
    ]


def _points(curve: Curve, series: str, relative: bool, noun: str) -> Iterator[Dot]:
    baseline = curve.baseline
    assert baseline and baseline.samples_per_s
    scale = 1 if relative else baseline.samples_per_s
    previous_workers = None
    for point in spaced(curve.measured, _MOST_POINTS):
        value = point.speedup or 1
        figures = f"{labels.speedup(point)}, {labels.rate(point.samples_per_s, curve.unit)}"
        yield {
            "series": series,
            "workers": point.workers,
            "nodes": point.nodes or 0,
            "placement": _SPREAD if point.workers == previous_workers else _PACKED,
            "value": value * scale,
            "low": point.speedup_low and max(point.speedup_low, value / _LONGEST_BAR) * scale,
            "high": point.speedup_high and min(point.speedup_high, value * _LONGEST_BAR) * scale,
            "ideal": point.workers / baseline.workers * scale,
            "tip": joined(series, f"{placed(point.workers, point.nodes, noun)}: {figures}"),
        }
        previous_workers = point.workers


def _placement() -> Any:
    scale = alt.Scale(domain=[_PACKED, _SPREAD], range=["circle", "triangle-down"])
    return alt.Shape("placement:N", scale=scale, legend=alt.Legend(title=None, direction="vertical"))


def _node_boundary(packed: list[Dot], x: Any) -> list[Any]:
    """Return the layers of a vertical line between the worker counts on one node and those on several.

    There are none if either kind is missing, or if the curves' ranges overlap.
    """
    within = max((row["workers"] for row in packed if row["nodes"] == 1), default=math.inf)
    beyond = min((row["workers"] for row in packed if row["nodes"] > 1), default=0)
    if within >= beyond:
        return []
    boundary = [{"workers": math.sqrt(within * beyond)}]
    return [
        marks("rule", boundary, x, color=GREY, strokeDash=[1, 3]),
        marks("text", boundary, x, text="one node", color=GREY, align="right", dx=-4, y=-8),
        marks("text", boundary, x, text="several", color=GREY, align="left", dx=4, y=-8),
    ]
