"""What a whole run is spent on, for each worker count."""

from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import duration, placed
from orchestrator.report.charts.figure import Figure, colors, marks, panel

_PARTS = {
    "steps": "training steps",
    "validation": "validation",
    "checkpoint": "checkpoints",
    "loader_start": "loader restarts",
    "other": "pauses",
}


def whole_run(summary: Summary) -> Figure:
    def draw(curve: Curve) -> Any:
        runs = {placed(p.workers, p.nodes, summary.worker_noun): p.whole_run for p in curve.measured if p.whole_run}
        epochs = all(run.epoch_s for run in runs.values())
        bars = []
        for name, run in runs.items():
            total_s = (run.epoch_s or 0) if epochs else 1000 / run.samples_per_s
            for order, (part, title) in enumerate(_PARTS.items()):
                tip = f"{name}, {title}: {duration(seconds := run.share[part] * total_s)}"
                bars.append({"name": name, "part": title, "seconds": seconds, "order": order, "tip": tip})
        x = alt.X("seconds:Q", title=labels.plain(f"seconds for {'an epoch' if epochs else f'1,000 {curve.unit}'}"))
        y = alt.Y("name:N", sort=list(runs), title=None)
        layer = marks("bar", bars, x, y, colors("part", list(_PARTS.values())), alt.Order("order:Q"), tips=True)
        about = labels.label(curve.key, labels.varying(each.key for each in summary.curves) | set(labels.MAIN_SETTINGS))
        return panel([layer], "The whole run", about, height=34 * len(runs), width=310)

    def recurring(curve: Curve) -> float:
        return max((1 - point.whole_run.share["steps"] for point in curve.measured if point.whole_run), default=-1)

    caption = "Training steps, and the work that recurs between them. Start-up is left out."
    watched = sorted((curve for curve in summary.curves if recurring(curve) >= 0), key=recurring, reverse=True)
    return Figure("whole-run", "The whole run", caption, watched, draw, 2)
