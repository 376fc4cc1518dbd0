"""Alternatives side by side: backends, and time against cost."""

from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.advice import Advice, Goal, advise
from orchestrator.analysis.answers import Curve
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import duration, placed
from orchestrator.report.charts.figure import BLUE, COLORS, GREY, INK, Figure, colors, log_axis, marks, panel
from orchestrator.report.charts.grouping import group, scaling_of, subject
from orchestrator.report.recommendation import named
from orchestrator.report.text import spaced

_BACKEND = {"backend", "framework", "strategy"}
_MOST_PLACES = 8
_MOST_DOTS = 200
_FRONTIER, _BEATEN = "frontier, with its worker count", "another is no slower and cheaper"


def backends(summary: Summary) -> Figure:
    measured = [curve for curve in summary.curves if curve.measured]
    differing = labels.varying(curve.key for curve in measured)
    # An option exists only under some backends, so it belongs with the backend's name.
    within = _BACKEND | {name for name in differing if name.startswith("options.")}
    groups = [own for own in group(measured, within) if labels.varying(curve.key for curve in own) & _BACKEND]

    def draw(every: list[Curve]) -> Any:
        own = spaced(every, len(COLORS))
        shown = labels.varying(curve.key for curve in own)
        places = spaced(sorted({(p.workers, p.nodes or 1) for curve in own for p in curve.measured}), _MOST_PLACES)
        names = {place: f"{place[0]}" + (f"/{place[1]}" if place[1] > 1 else "") for place in places}
        series = [labels.label(curve.key, shown) for curve in own]
        bars = [
            {
                "series": name,
                "place": names[point.workers, point.nodes or 1],
                "rate": point.samples_per_s,
                "tip": f"{name}, {placed(point.workers, point.nodes)}: {labels.rate(point.samples_per_s, curve.unit)}",
            }
            for name, curve in zip(series, own, strict=True)
            for point in curve.measured
            if (point.workers, point.nodes or 1) in names
        ]
        across = f"{summary.worker_noun}s" + (" / nodes" if any(nodes > 1 for _, nodes in places) else "")
        x = alt.X("place:N", title=across, sort=list(names.values()), axis=alt.Axis(labelAngle=0))
        y = alt.Y("rate:Q", title=labels.plain(f"{own[0].unit} per second"), axis=alt.Axis(tickCount=5))
        layer = marks("bar", bars, x, y, alt.XOffset("series:N", sort=series), colors("series", series), tips=True)
        about = subject(every, differing) + (f" ({len(own)} of {len(every):,} curves)" if own != every else "")
        return panel([layer], "Backends" + scaling_of(own[0]), about, height=170)

    caption = "Throughput of one job under each backend. The best speed-up need not be the most samples a second."
    return Figure("backends", "Backends side by side", caption, groups, draw, 4)


def time_and_cost(summary: Summary, goal: Goal) -> Figure:
    jobs = [advice for advice in advise(summary, goal) if advice.frontier] if goal.samples else []
    differing, noun = labels.varying(advice.job for advice in jobs), summary.worker_noun

    def draw(advice: Advice) -> Any:
        longest_s = max(one.time_s or 0 for one in advice.configurations)
        unit, unit_s = ("hours", 3600) if longest_s > 7200 else ("minutes", 60) if longest_s > 120 else ("seconds", 1)
        shown, frontier = labels.varying(one.key for one in advice.configurations), set(map(id, advice.frontier))
        beaten = [one for one in advice.configurations if id(one) not in frontier]
        dots: list[dict[str, Any]] = [
            {
                "time": (one.time_s or 0) / unit_s,
                "cost": one.cost or one.worker_hours,
                "kind": _FRONTIER if id(one) in frontier else _BEATEN,
                "workers": one.workers,
                "tip": f"{named(one, shown, noun)}: {duration(one.time_s or 0)}",
            }
            for one in [*spaced(beaten, _MOST_DOTS), *advice.frontier]
        ]
        best = [dot for dot in dots if dot["kind"] == _FRONTIER]
        deadline: list[dict[str, Any]] = [{"time": goal.deadline_s / unit_s}] if goal.deadline_s else []
        x = log_axis(alt.X, "time", f"time ({unit})", (row["time"] for row in [*dots, *deadline]))
        y = log_axis(alt.Y, "cost", "cost" if goal.price_per_hour else f"{noun}-hours", (dot["cost"] for dot in dots))
        color = colors("kind", [_FRONTIER, _BEATEN], [BLUE, GREY])
        layers = [
            marks("rule", deadline, x, color=INK, strokeDash=[4, 4]),
            marks("text", deadline, x, text="deadline", color=INK, y=-7),
            marks("line", best, x, y, color=BLUE),
            marks("point", dots, x, y, color, tips=True, filled=True, size=55, opacity=0.9),
            marks("text", spaced(best, 8), x, y, alt.Text("workers:Q"), dx=7, dy=-9, color=BLUE),
        ]
        about = labels.label(advice.job, differing | set(labels.MAIN_SETTINGS))
        about += f" ({len(dots)} of {len(advice.configurations):,} drawn)" if len(beaten) > _MOST_DOTS else ""
        return panel(layers, labels.plain(f"Time and cost of {goal.samples:,.0f} {advice.unit}"), about)

    caption = "Each dot is one configuration, start-up included. Along the frontier, less time costs more."
    return Figure("time-and-cost", "Time and cost", caption, jobs, draw, 4)
