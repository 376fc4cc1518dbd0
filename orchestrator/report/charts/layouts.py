"""Speed against memory, for the layouts of each worker count."""

from functools import partial
from typing import Any, NamedTuple

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.answers import BestLayout
from orchestrator.analysis.layouts import Candidate, candidates, job_of, layout
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import counted, size
from orchestrator.report.charts.figure import COLORS, INK, Figure, colors, marks, panel
from orchestrator.report.layouts import asks_about_layouts
from orchestrator.report.text import spaced

_MOST_NAMED = len(COLORS)
_BYTES_IN = {"GB": 1e9, "MB": 1e6}
_ABBREVIATIONS = {
    "tensor parallel": "TP",
    "no checkpointing, ": "",
    "activation checkpointing": "checkpointing",
    "torch-": "",
}


class _Contest(NamedTuple):
    """The layouts of one job and worker count, which make one panel."""

    best: BestLayout
    candidates: list[Candidate]


def layouts(summary: Summary) -> Figure:
    contests = []
    if asks_about_layouts(summary):
        for best, group in zip(summary.best_layouts, candidates(summary.curves), strict=True):
            if len(group) > 1 and best.peak_memory_bytes:
                contests.append(_Contest(best, group))
    contests.reverse()  # Only the first few are drawn, and the largest worker counts matter most.
    job_settings = labels.varying(job_of(curve.key) for curve in summary.curves) | {"workload"}
    caption = "Higher is faster, and further left needs less memory. The fastest and its ties are ringed."
    draw = partial(_draw, job_settings=job_settings, noun=summary.worker_noun)
    return Figure("layouts", "Speed against memory", caption, contests, draw)


def _draw(contest: _Contest, job_settings: set[str], noun: str) -> Any:
    best = contest.best
    memory_unit = "GB" if (best.peak_memory_bytes or 0) >= _BYTES_IN["GB"] else "MB"
    dots = _dots(contest, _BYTES_IN[memory_unit])
    named = dots[:_MOST_NAMED]
    x = _axis_from_zero(alt.X, "memory", f"peak memory of a worker ({memory_unit})", dots)
    y = _axis_from_zero(alt.Y, "rate", f"{contest.candidates[0].curve.unit} per second", dots)
    color = colors("name", [dot["name"] for dot in named])
    layers = [
        marks("point", spaced(dots[_MOST_NAMED:], 200), x, y, tips=True, filled=True, size=40, color="#c3c9d1"),
        marks("point", named, x, y, color, tips=True, filled=True, size=70),
        marks("point", [dot for dot in dots if dot["ringed"]], x, y, size=190, color=INK, strokeWidth=1),
        marks("text", named, x, y, alt.Text("rank:Q"), dx=12, dy=-7, color=INK),
    ]
    return panel(layers, f"Layouts on {counted(best.workers, noun)}", labels.label(best.key, job_settings))


def _dots(contest: _Contest, unit_bytes: float) -> list[dict[str, Any]]:
    """Return a row for each layout, the fastest first."""
    points = [layout(*candidate) for candidate in contest.candidates]
    shown = labels.varying(point.key for point in points) - {"max_batch"}
    unit = contest.candidates[0].curve.unit
    tied = {tie.point_id for tie in contest.best.ties}
    dots = []
    for rank, point in enumerate(points, 1):
        label = labels.label(point.key, shown)
        memory_bytes = point.peak_memory_bytes or 0
        dot = {
            "memory": memory_bytes / unit_bytes,
            "rate": point.samples_per_s,
            "rank": rank,
            "name": f"{rank}. {_abbreviated(label) or counted(point.nodes or 1, 'node')}",
            "ringed": rank == 1 or point.point_id in tied,
            "tip": f"{label}: {labels.rate(point.samples_per_s, unit)}, {size(memory_bytes)}",
        }
        dots.append(dot)
    return dots


def _axis_from_zero(channel: Any, field: str, title: str, dots: list[dict[str, Any]]) -> Any:
    scale = alt.Scale(domain=[0, 1.12 * max(dot[field] for dot in dots)])
    return channel(f"{field}:Q", title=labels.plain(title), scale=scale, axis=alt.Axis(tickCount=5))


def _abbreviated(label: str) -> str:
    for phrase, abbreviation in _ABBREVIATIONS.items():
        label = label.replace(phrase, abbreviation)
    return label
