"""Speed-up and throughput against workers."""

import math
from collections.abc import Iterator
from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import placed
from orchestrator.report.charts.figure import (
    COLORS,
    GREY,
    INK,
    Figure,
    colors,
    log_axis,
    panel,
    rows,
    workers_axis,
)
from orchestrator.report.charts.grouping import legible_groups, scaling_of, subject
from orchestrator.report.sampling import spaced

_MOST_POINTS = 64
_LONGEST_BAR = 4  # One wild interval would otherwise flatten every line of its panel.
_PACKED, _SPREAD = "packed on fewest nodes", "spread over more"


def speedup(summary: Summary) -> Figure:
    curves = [curve for curve in summary.curves if len(curve.measured) > 1]
    caption = (
        "Samples a second over the baseline's. Below the 1x line, adding workers makes training slower. "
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
        ideal = rows(row | {"value": row["ideal"]} for row in packed).encode(x, y)
        if relative:
            layers = [
                ideal.mark_line(color=GREY, strokeDash=[4, 4], strokeWidth=1, aria=False).encode(detail="series:N")
            ]
            layers += _guides(packed, x, y)
        else:
            layers = [ideal.mark_line(strokeDash=[4, 4], strokeWidth=1, opacity=0.6, aria=False).encode(color)]
        layers += _node_boundary(packed, x) if noun != "node" else []
        layers += [
            rows(packed).mark_line(aria=False).encode(x, y, color),
            rows(row | {"value": row["low"]} for row in points if row["low"])
            .mark_rule(strokeWidth=1.5, aria=False)
            .encode(x, y, color, y2="high:Q"),
        ]
        marks = rows(points).mark_point(filled=True, size=60, opacity=1).encode(x, y, color, description="tip:N")
        if len(packed) < len(points):
            scale = alt.Scale(domain=[_PACKED, _SPREAD], range=["circle", "triangle-down"])
            marks = marks.encode(
                shape=alt.Shape("placement:N", scale=scale, legend=alt.Legend(title=None, direction="vertical"))
            )
        about = subject(group, differing) + (f" ({len(own)} of {len(group):,} curves)" if own != group else "")
        return panel([*layers, marks], title + scaling_of(own[0]), about)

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


def _guides(points: list[dict[str, Any]], x: Any, y: Any) -> list[Any]:
    top = max(points, key=lambda row: row["ideal"])
    return [
        rows([{"value": 1}]).mark_rule(color=INK, aria=False).encode(y),
        rows([top | {"value": top["ideal"]}])
        .mark_text(text="ideal", color=GREY, align="right", dx=-20, dy=-6, aria=False)
        .encode(x, y),
    ]


def _node_boundary(packed: list[dict[str, Any]], x: Any) -> list[Any]:
    """Only where all the panel's curves leave their first node at the same place."""
    within = max((row["workers"] for row in packed if row["nodes"] == 1), default=math.inf)
    beyond = min((row["workers"] for row in packed if row["nodes"] > 1), default=0)
    if within >= beyond:
        return []
    boundary = rows([{"workers": math.sqrt(within * beyond)}]).encode(x)
    return [
        boundary.mark_rule(color=GREY, strokeDash=[1, 3], aria=False),
        boundary.mark_text(text="one node", color=GREY, align="right", dx=-4, y=-8, aria=False),
        boundary.mark_text(text="several", color=GREY, align="left", dx=4, y=-8, aria=False),
    ]
