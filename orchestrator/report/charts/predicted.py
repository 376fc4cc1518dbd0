"""Predictions, drawn so that nobody takes them for measurements."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import figure, placed
from orchestrator.report.charts.figure import BLUE, ORANGE, Figure, colors, log_axis, panel, rows, workers_axis
from orchestrator.report.sampling import spaced

if TYPE_CHECKING:
    from orchestrator.analysis.prediction import Prediction

_MEASURED, _PREDICTED = "measured", "predicted, with its 80% interval"
_MOST_POINTS = 64


def predictions(summary: Summary, asked: Sequence["Prediction"]) -> Figure:
    groups: dict[tuple, list[Prediction]] = defaultdict(list)
    for one in asked:
        if one.samples_per_s:
            groups[tuple(_key(one).items())].append(one)
    shown = labels.varying(dict(key) for key in groups) | set(labels.MAIN_SETTINGS)
    noun = summary.worker_noun

    def draw(own: list["Prediction"]) -> Any:
        key = _key(own[0])
        curves = [curve for curve in summary.curves if all(curve.key.get(name) == key[name] for name in key)]
        measured = [
            {
                "kind": _MEASURED,
                "workers": point.workers,
                "rate": point.samples_per_s,
                "tip": f"{placed(point.workers, point.nodes, noun)}: {labels.rate(point.samples_per_s, curve.unit)}",
            }
            for curve in curves[:1]
            for point in spaced(curve.measured, _MOST_POINTS)
        ]
        guessed = [
            {
                "kind": _PREDICTED,
                "workers": one.workers,
                "rate": one.samples_per_s,
                "low": one.low,
                "high": one.high,
                "tip": f"{placed(one.workers, one.nodes, noun)}: {figure(one.samples_per_s or 0, 3)}, {one.basis}",
            }
            for one in spaced(own, _MOST_POINTS)
            if one.basis != "measured" or not measured
        ]
        dots: list[dict[str, Any]] = [*measured, *guessed]
        reach = [dot[field] for dot in dots for field in ("rate", "low", "high") if dot.get(field)]
        x = workers_axis((dot["workers"] for dot in dots), noun)
        y = log_axis(alt.Y, "rate", f"{(curves or summary.curves)[0].unit} per second", reach)
        color = colors("kind", [_MEASURED, _PREDICTED], [BLUE, ORANGE])
        shape = alt.Shape(
            "kind:N", scale=alt.Scale(domain=[_MEASURED, _PREDICTED], range=["circle", "diamond"]), title=None
        )
        layers = [
            rows(measured).mark_line(color=BLUE, aria=False).encode(x, y),
            rows(dot | {"rate": dot["low"]} for dot in guessed if dot["low"])
            .mark_rule(color=ORANGE, strokeWidth=2, aria=False)
            .encode(x, y, y2="high:Q"),
            rows(dots).mark_point(filled=True, size=80, opacity=1).encode(x, y, color, shape, description="tip:N"),
        ]
        return panel(layers, "Predicted throughput", labels.label(key, shown))

    caption = "Diamonds are predictions, and were not measured. A point whose basis is unknown is not drawn."
    return Figure("predictions", "Predictions", caption, list(groups.values()), draw)


def _key(one: "Prediction") -> dict[str, Any]:
    """The key of the curve that it would lie on."""
    if one.key.get("scaling") == "strong" or one.batch_per_worker is None:
        return one.key
    return one.key | {"batch_per_worker": one.batch_per_worker}
