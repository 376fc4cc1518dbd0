"""The whole run's rate before tuning, after it, and with each change taken out again."""

from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.words import counted, figure
from orchestrator.report.charts.figure import BLUE, COLORS, GREY, Figure, marks, panel
from orchestrator.tuning.tuned import Tuned


def before_and_after(tuned: Tuned) -> Figure:
    def draw(_: Tuned) -> Any:
        rates = [("before", tuned.before_samples_per_s, GREY)]
        if tuned.changes[1:]:
            rates += [
                (f"all but {each.name}", tuned.after_samples_per_s / each.gain, COLORS[4]) for each in tuned.changes
            ]
        rates += [("after", tuned.after_samples_per_s, BLUE)] * bool(tuned.changes)
        rows = [
            {
                "name": labels.plain(name),
                "rate": rate,
                "color": color,
                "text": figure(rate, 3),
                "tip": labels.rate(rate, tuned.unit),
            }
            for name, rate, color in rates
        ]
        scale = alt.Scale(domain=[0, 1.15 * max(rate for _, rate, _ in rates)])
        x = alt.X("rate:Q", title=labels.plain(f"{tuned.unit}/s"), scale=scale)
        y = alt.Y("name:N", sort=[row["name"] for row in rows], title=None)
        bars = marks("bar", rows, x, y, alt.Color("color:N", scale=None), tips=True)
        texts = marks("text", rows, x, y, alt.Text("text:N"), align="left", dx=4)
        return panel([bars, texts], "The whole run", counted(tuned.workers, "worker"), height=34 * len(rows), width=310)

    caption = "Timed afresh after the search, in the same rounds." if tuned.changes else "The job as it is."
    return Figure("tune", "Before and after", caption, [tuned], draw)
