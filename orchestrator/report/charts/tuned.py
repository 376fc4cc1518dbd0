"""The whole run's rate before tuning, after it, and with each change taken out again."""

from typing import Any, NamedTuple

import altair as alt

from orchestrator.analysis import labels
from orchestrator.quantities import counted, figure
from orchestrator.report.charts.figure import BLUE, COLORS, GREY, Figure, marks, panel
from orchestrator.tuning.tuned import Tuned


class _RateBar(NamedTuple):
    name: str
    rate: float
    color: str


def before_and_after(tuned: Tuned) -> Figure:
    caption = "Timed afresh after the search, in the same rounds." if tuned.changes else "The job as it is."
    return Figure("tune", "Before and after", caption, [tuned], _draw)


def _bars(tuned: Tuned) -> list[_RateBar]:
    bars = [_RateBar("before", tuned.before_samples_per_s, GREY)]
    if len(tuned.changes) > 1:
        for change in tuned.changes:
            bars.append(_RateBar(f"all but {change.name}", tuned.after_samples_per_s / change.gain, COLORS[4]))
    if tuned.changes:
        bars.append(_RateBar("after", tuned.after_samples_per_s, BLUE))
    return bars


def _draw(tuned: Tuned) -> Any:
    bars = _bars(tuned)
    rows = [
        {
            "name": labels.plain(bar.name),
            "rate": bar.rate,
            "color": bar.color,
            "text": figure(bar.rate, 3),
            "tip": labels.rate(bar.rate, tuned.unit),
        }
        for bar in bars
    ]
    scale = alt.Scale(domain=[0, 1.15 * max(bar.rate for bar in bars)])  # The longest bar's figure needs room too.
    x = alt.X("rate:Q", title=labels.plain(f"{tuned.unit}/s"), scale=scale, axis=alt.Axis(tickCount=4))
    y = alt.Y("name:N", sort=[row["name"] for row in rows], title=None)
    layers = [
        marks("bar", rows, x, y, alt.Color("color:N", scale=None), tips=True),
        marks("text", rows, x, y, alt.Text("text:N"), align="left", dx=4),
    ]
    return panel(layers, "The whole run", counted(tuned.workers, "worker"), height=34 * len(rows), width=310)
