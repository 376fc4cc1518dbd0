"""Predictions, drawn so that nobody takes them for measurements."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.answers import CurvePoint, Prediction
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import figure, placed
from orchestrator.report.charts.figure import BLUE, ORANGE, Figure, colors, log_axis, marks, panel, workers_axis
from orchestrator.report.text import spaced

_MEASURED, _PREDICTED = "measured", "predicted, with its 80% interval"
_MOST_POINTS = 64


def predictions(summary: Summary, asked: Sequence[Prediction]) -> Figure:
    groups: dict[tuple, list[Prediction]] = defaultdict(list)
    for one in asked:
        if one.samples_per_s:
            groups[tuple(_key(one).items())].append(one)
    shown = labels.varying(dict(key) for key in groups) | set(labels.MAIN_SETTINGS)
    noun = summary.worker_noun

    def dot(kind: str, at: CurvePoint | Prediction, said: str, **interval: float | None) -> dict[str, Any]:
        tip = f"{placed(at.workers, at.nodes, noun)}: {said}"
        return {"kind": kind, "workers": at.workers, "rate": at.samples_per_s, **interval, "tip": tip}

    def draw(own: list[Prediction]) -> Any:
        key = _key(own[0])
        curves = [curve for curve in summary.curves if all(curve.key.get(name) == key[name] for name in key)]
        measured = [
            dot(_MEASURED, point, labels.rate(point.samples_per_s, curve.unit))
            for curve in curves[:1]
            for point in spaced(curve.measured, _MOST_POINTS)
        ]
        guessed = [
            dot(_PREDICTED, one, f"{figure(one.samples_per_s or 0, 3)}, {one.basis}", low=one.low, high=one.high)
            for one in spaced(own, _MOST_POINTS)
            if one.basis != "measured" or not measured
        ]
        dots = [*measured, *guessed]
        reach = [row[field] for row in dots for field in ("rate", "low", "high") if row.get(field)]
        x = workers_axis((row["workers"] for row in dots), noun)
        y = log_axis(alt.Y, "rate", f"{(curves or summary.curves)[0].unit} per second", reach)
        color = colors("kind", [_MEASURED, _PREDICTED], [BLUE, ORANGE])
        shapes = alt.Scale(domain=[_MEASURED, _PREDICTED], range=["circle", "diamond"])
        shape = alt.Shape("kind:N", scale=shapes, title=None)
        intervals = [row | {"rate": row["low"]} for row in guessed if row["low"]]
        layers = [
            marks("line", measured, x, y, color=BLUE),
            marks("rule", intervals, x, y, alt.Y2("high:Q"), color=ORANGE, strokeWidth=2),
            marks("point", dots, x, y, color, shape, tips=True, filled=True, size=80, opacity=1),
        ]
        return panel(layers, "Predicted throughput", labels.label(key, shown))

    caption = "Diamonds are predictions, and were not measured. A point whose basis is unknown is not drawn."
    return Figure("predictions", "Predictions", caption, list(groups.values()), draw)


def _key(one: Prediction) -> dict[str, Any]:
    """The key of the curve that it would lie on."""
    if one.key.get("scaling") == "strong" or one.batch_per_worker is None:
        return one.key
    return one.key | {"batch_per_worker": one.batch_per_worker}
