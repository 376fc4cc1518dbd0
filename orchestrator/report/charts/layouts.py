"""Speed against memory, for the layouts of each worker count."""

from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.answers import BestLayout
from orchestrator.analysis.layouts import Candidate, candidates, job_of, layout
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import counted, size
from orchestrator.report.charts.figure import COLORS, INK, Figure, colors, marks, panel
from orchestrator.report.layouts import asks_about_layouts
from orchestrator.report.text import spaced

_MOST_DOTS = len(COLORS)


def layouts(summary: Summary) -> Figure:
    groups = zip(summary.best_layouts, candidates(summary.curves), strict=True) if asks_about_layouts(summary) else ()
    subjects = [(best, group) for best, group in groups if len(group) > 1 and best.peak_memory_bytes]
    jobs = labels.varying(job_of(curve.key) for curve in summary.curves) | {"workload"}

    def draw(subject: tuple[BestLayout, list[Candidate]]) -> Any:
        best, group = subject
        every = [layout(*each) for each in group]
        shown, unit = labels.varying(one.key for one in every) - {"max_batch"}, group[0][0].unit
        name, scale = ("GB", 1e9) if (best.peak_memory_bytes or 0) >= 1e9 else ("MB", 1e6)
        tied = {one.point_id for one in best.ties}
        dots = [
            {
                "memory": (one.peak_memory_bytes or 0) / scale,
                "rate": one.samples_per_s,
                "rank": rank,
                "name": f"{rank}. {_short(one.key, shown) or counted(one.nodes or 1, 'node')}",
                "ringed": rank == 1 or one.point_id in tied,
                "tip": f"{labels.label(one.key, shown)}: {labels.rate(one.samples_per_s, unit)}, "
                + size(one.peak_memory_bytes or 0),
            }
            for rank, one in enumerate(every, 1)
        ]
        named = dots[:_MOST_DOTS]
        x = alt.X(
            "memory:Q",
            title=f"peak memory of a worker ({name})",
            scale=_from_zero(dots, "memory"),
            axis=alt.Axis(tickCount=5),
        )
        y = alt.Y(
            "rate:Q",
            title=labels.plain(f"{unit} per second"),
            scale=_from_zero(dots, "rate"),
            axis=alt.Axis(tickCount=5),
        )
        layers = [
            marks("point", spaced(dots[_MOST_DOTS:], 200), x, y, tips=True, filled=True, size=40, color="#c3c9d1"),
            marks(
                "point",
                named,
                x,
                y,
                colors("name", [str(dot["name"]) for dot in named]),
                tips=True,
                filled=True,
                size=70,
            ),
            marks("point", [dot for dot in dots if dot["ringed"]], x, y, size=190, color=INK, strokeWidth=1),
            marks("text", named, x, y, alt.Text("rank:Q"), dx=12, dy=-7, color=INK),
        ]
        return panel(layers, f"Layouts on {counted(best.workers, summary.worker_noun)}", labels.label(best.key, jobs))

    caption = "Higher is faster, and further left needs less memory. The fastest and its ties are ringed."
    return Figure("layouts", "Speed against memory", caption, subjects[::-1], draw)


def _from_zero(dots: list[dict[str, Any]], field: str) -> Any:
    return alt.Scale(domain=[0, 1.12 * max(dot[field] for dot in dots)])


def _short(key: dict[str, Any], shown: set[str]) -> str:
    words = {
        "tensor parallel": "TP",
        "no checkpointing, ": "",
        "activation checkpointing": "checkpointing",
        "torch-": "",
    }
    text = labels.label(key, shown)
    for long, short in words.items():
        text = text.replace(long, short)
    return text
