"""Predictions, drawn so that nobody takes them for measurements."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve, Prediction
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import figure, placed
from orchestrator.report.charts.figure import BLUE, ORANGE, Figure, colors, log_axis, marks, panel, workers_axis
from orchestrator.report.text import spaced

_PREDICTED = "predicted, with its 80% interval"
_MOST_POINTS = 64

Dots = list[dict[str, Any]]


def predictions(summary: Summary, asked: Sequence[Prediction]) -> Figure:
    by_curve: dict[tuple, list[Prediction]] = defaultdict(list)
    for prediction in asked:
        if prediction.samples_per_s:
            by_curve[tuple(_key(prediction).items())].append(prediction)
    shown = labels.varying(dict(key) for key in by_curve) | set(labels.MAIN_SETTINGS)
    caption = "Diamonds are predictions, and were not measured. A point whose basis is unknown is not drawn."
    draw = partial(_draw, summary=summary, shown=shown)
    return Figure("predictions", "Predictions", caption, list(by_curve.values()), draw)


def _draw(along_curve: list[Prediction], summary: Summary, shown: set[str]) -> Any:
    key = _key(along_curve[0])
    noun = summary.worker_noun
    curve = next((curve for curve in summary.curves if _has_settings(curve, key)), None)
    measured = _measured_dots(curve, noun) if curve else []
    predicted = [
        _predicted_dot(prediction, noun)
        for prediction in spaced(along_curve, _MOST_POINTS)
        if prediction.basis not in ("measured", "recorded") or not measured
    ]
    unit = (curve or summary.curves[0]).unit
    return panel(_layers(measured, predicted, noun, unit), "Predicted throughput", labels.label(key, shown))


def _layers(measured: Dots, predicted: Dots, noun: str, unit: str) -> list[Any]:
    dots = measured + predicted
    rates = []
    for dot in dots:
        rates += [dot[field] for field in ("rate", "low", "high") if dot.get(field)]
    x = workers_axis((dot["workers"] for dot in dots), noun)
    y = log_axis(alt.Y, "rate", f"{unit} per second", rates)
    kinds = [measured[0]["kind"] if measured else "measured", _PREDICTED]
    color = colors("kind", kinds, [BLUE, ORANGE])
    shapes = alt.Scale(domain=kinds, range=["circle", "diamond"])
    shape = alt.Shape("kind:N", scale=shapes, title=None)
    intervals = [dot | {"rate": dot["low"]} for dot in predicted if dot["low"]]
    return [
        marks("line", measured, x, y, color=BLUE),
        marks("rule", intervals, x, y, alt.Y2("high:Q"), color=ORANGE, strokeWidth=2),
        marks("point", dots, x, y, color, shape, tips=True, filled=True, size=80, opacity=1),
    ]


def _measured_dots(curve: Curve, noun: str) -> Dots:
    dots = []
    for point in spaced(curve.measured, _MOST_POINTS):
        tip = f"{placed(point.workers, point.nodes, noun)}: {labels.rate(point.steady.samples_per_s, curve.unit)}"
        dots.append({"kind": point.basis, "workers": point.workers, "rate": point.steady.samples_per_s, "tip": tip})
    return dots


def _predicted_dot(prediction: Prediction, noun: str) -> dict[str, Any]:
    where = placed(prediction.workers, prediction.nodes, noun)
    return {
        "kind": _PREDICTED,
        "workers": prediction.workers,
        "rate": prediction.samples_per_s,
        "low": prediction.low,
        "high": prediction.high,
        "tip": f"{where}: {figure(prediction.samples_per_s or 0, 3)}, {prediction.basis}",
    }


def _has_settings(curve: Curve, key: dict[str, Any]) -> bool:
    return all(curve.key.get(name) == value for name, value in key.items())


def _key(prediction: Prediction) -> dict[str, Any]:
    """Return the key of the curve that a prediction would lie on."""
    if prediction.key.get("scaling") == "strong" or prediction.batch_per_worker is None:
        return prediction.key
    return prediction.key | {"batch_per_worker": prediction.batch_per_worker}
