"""A recorded run's throughput from its launch on, with what interrupted or slowed it."""

from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import duration, placed
from orchestrator.report.charts.figure import BLUE, COLORS, INK, ORANGE, Figure, colors, marks, panel
from orchestrator.spec.record import RecordedRun

_COLORS = {"training": BLUE, "start-up": COLORS[4], "restart": COLORS[3], "slow-down": ORANGE, "hang": INK}
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))


def timeline(summary: Summary) -> Figure:
    runs = [run for run in summary.records or () if run.timeline]
    runs.sort(key=lambda run: (not run.hang, not run.slowdowns, -run.workers))
    caption = "Throughput from the launch on. A dip is validation, a checkpoint or another pause."
    return Figure("timeline", "The run over time", caption, runs, _draw)


def _draw(run: RecordedRun) -> Any:
    unit, unit_s = next((name, seconds) for name, seconds in _UNITS if run.wall_s > 3 * seconds or seconds == 1)
    top = 1.1 * max(stretch.samples_per_s for stretch in run.timeline) or 1
    x = alt.X("from:Q", title=f"{unit} since the launch", scale=alt.Scale(domain=[0, run.wall_s / unit_s], nice=False))
    y = alt.Y("rate:Q", title="samples/s", scale=alt.Scale(domain=[0, top], nice=False), stack=None)

    bands = []
    for what, from_s, to_s in _events(run):
        tip = f"{what}: {duration(to_s - from_s)}"
        bands.append({"what": what, "from": from_s / unit_s, "to": to_s / unit_s, "tip": tip})
    names = [name for name in _COLORS if name == "training" or any(band["what"] == name for band in bands)]
    color = colors("what", names, [_COLORS[name] for name in names])

    corners: list[dict[str, Any]] = []
    start = 0
    for index, stretch in enumerate(run.timeline):
        start += bool(index) and stretch.from_s > run.timeline[index - 1].to_s  # No line is drawn across a restart.
        for at_s in (stretch.from_s, stretch.to_s):
            corner = {"from": at_s / unit_s, "rate": stretch.samples_per_s, "start": start, "order": len(corners)}
            corners.append(corner | {"what": "training"})
    layers = [
        marks("rect", bands, x, alt.X2("to:Q"), color, tips=True, opacity=0.3, clip=True),
        marks("line", corners, x, y, color, alt.Detail("start:N"), alt.Order("order:Q"), strokeWidth=1.5, clip=True),
    ]
    return panel(layers, "The run over time", labels.joined(run.job, placed(run.workers, run.nodes), run.output))


def _events(run: RecordedRun) -> list[tuple[str, float, float]]:
    """Return each event's name, start and end."""
    events = [("start-up", 0.0, run.startup_s)]
    events += [("restart", restart.at_s, restart.at_s + restart.lost_s) for restart in run.restarts]
    events += [("slow-down", slowdown.at_s, slowdown.until_s) for slowdown in run.slowdowns]
    if run.hang:
        events.append(("hang", max(run.wall_s - run.hang.since_s, 0), run.wall_s))
    return events
