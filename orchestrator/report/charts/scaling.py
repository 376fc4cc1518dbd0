"""Speed-up and throughput against workers."""

import math
from collections.abc import Iterator
from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import placed
from orchestrator.report.charts.figure import COLORS, GREY, INK, Figure, colors, log_axis, marks, panel, workers_axis
from orchestrator.report.charts.grouping import legible_groups, scaling_of, subject
from orchestrator.report.text import spaced

_MOST_POINTS = 64
_LONGEST_BAR = 4  # One wild interval would otherwise flatten every line of its panel.
_PACKED, _SPREAD = "packed on fewest nodes", "spread over more"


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
    differing, noun = labels.varying(curve.key for curve in curves), summary.worker_noun
    relative = name == "speedup"

    def draw(group: list[Curve]) -> Any:
        own = spaced(group, len(COLORS))
        shown = labels.varying(curve.key for curve in own)
        series = [labels.label(curve.key, shown) or ("default" if shown else "") for curve in own]
        points = [row for one, curve in zip(series, own, strict=True) for row in _points(curve, one, relative, noun)]
        reach = [row[field] for row in points for field in ("value", "low", "high", "ideal") if row[field]]
        x = workers_axis((row["workers"] for row in points), noun)
        if relative:
            y = log_axis(alt.Y, "value", "speed-up", [1, *reach], "x")
        else:
            y = log_axis(alt.Y, "value", f"{own[0].unit} per second", reach)
        packed = [row for row in points if row["placement"] == _PACKED]
        color = colors("series", series, characters=20 if len(packed) < len(points) else 48)
        ideal = [row | {"value": row["ideal"]} for row in packed]
        if relative:
            top = max(ideal, key=lambda row: row["ideal"])
            layers = [
                marks("line", ideal, x, y, alt.Detail("series:N"), color=GREY, strokeDash=[4, 4], strokeWidth=1),
                marks("rule", [{"value": 1}], y, color=INK),
                marks("text", [top], x, y, text="ideal", color=GREY, align="right", dx=-20, dy=-6),
            ]
        else:
            layers = [marks("line", ideal, x, y, color, strokeDash=[4, 4], strokeWidth=1, opacity=0.6)]
        layers += _node_boundary(packed, x) if noun != "node" else []
        intervals = [row | {"value": row["low"]} for row in points if row["low"]]
        shape = [_placement()] if len(packed) < len(points) else []
        layers += [
            marks("line", packed, x, y, color),
            marks("rule", intervals, x, y, color, alt.Y2("high:Q"), strokeWidth=1.5),
            marks("point", points, x, y, color, *shape, tips=True, filled=True, size=60, opacity=1),
        ]
        about = subject(group, differing) + (f" ({len(own)} of {len(group):,} curves)" if own != group else "")
        return panel(layers, title + scaling_of(own[0]), about)

    return Figure(name, title, caption, legible_groups(curves) if curves else [], draw)


def _points(curve: Curve, series: str, relative: bool, noun: str) -> Iterator[dict[str, Any]]:
    assert curve.baseline and curve.baseline.samples_per_s
    scale, previous, fewest = 1 if relative else curve.baseline.samples_per_s, None, curve.baseline.workers
    for point in spaced(curve.measured, _MOST_POINTS):
        figures = f"{labels.speedup(point)}, {labels.rate(point.samples_per_s, curve.unit)}"
        yield {
            "series": series,
            "workers": point.workers,
            "nodes": point.nodes or 0,
            "placement": _SPREAD if point.workers == previous else _PACKED,
            "value": (point.speedup or 1) * scale,
            "low": point.speedup_low and max(point.speedup_low, (point.speedup or 1) / _LONGEST_BAR) * scale,
            "high": point.speedup_high and min(point.speedup_high, (point.speedup or 1) * _LONGEST_BAR) * scale,
            "ideal": point.workers / fewest * scale,
            "tip": ", ".join(filter(None, [series, f"{placed(point.workers, point.nodes, noun)}: {figures}"])),
        }
        previous = point.workers


def _placement() -> Any:
    scale = alt.Scale(domain=[_PACKED, _SPREAD], range=["circle", "triangle-down"])
    return alt.Shape("placement:N", scale=scale, legend=alt.Legend(title=None, direction="vertical"))


def _node_boundary(packed: list[dict[str, Any]], x: Any) -> list[Any]:
    """Only where all the panel's curves leave their first node at the same place."""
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
