"""A waterfall of each point's costs, from its step under perfect scaling to the step that was measured."""

from functools import partial
from typing import Any

import altair as alt

from orchestrator.analysis.answers import Cost, CurvePoint
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import duration
from orchestrator.report.charts.figure import BLUE, INK, ORANGE, Figure, marks, panel
from orchestrator.report.charts.subjects import PanelPoint, curve_subtitle, point_title, worst_first
from orchestrator.report.wording.causes import WORDS

_PALE_GREY = "#c3c9d1"

Bar = dict[str, Any]


def lost_time(summary: Summary) -> Figure:
    explained = []
    for curve in summary.curves:
        explained += [PanelPoint(curve, point) for point in curve.measured if point.causes]
    caption = (
        "The step under perfect scaling, then what each cause adds, with its 95% interval. Orange causes are "
        "established; grey ones are too small or too noisy to blame. The least efficient point of each cause is first."
    )
    return Figure("lost-time", "Where the time goes", caption, worst_first(explained), partial(_draw, summary), 4)


def _draw(summary: Summary, subject: PanelPoint) -> Any:
    bars = waterfall(subject.point)
    texts = [bar | {"start": max(bar["start"], bar["end"], bar.get("high") or 0)} for bar in bars]
    intervals = [bar | {"start": bar["low"]} for bar in bars if "low" in bar]
    scale = alt.Scale(domainMax=max(text["start"] for text in texts) * 1.25)
    x = alt.X("start:Q", title="milliseconds a step", scale=scale, axis=alt.Axis(tickCount=5))
    y = alt.Y("name:N", sort=[bar["name"] for bar in bars], title=None, axis=alt.Axis(ticks=False, domain=False))
    title = point_title("From ideal to measured", subject.point, summary)
    layers = _layers(bars, intervals, texts, x, y)
    return panel(layers, title, curve_subtitle(subject.curve, summary), height=28 * len(bars), width=290)


def _layers(bars: list[Bar], intervals: list[Bar], texts: list[Bar], x: Any, y: Any) -> list[Any]:
    return [
        marks("bar", bars, x, y, alt.Color("color:N", scale=None), alt.X2("end:Q"), tips=True),
        marks("rule", intervals, x, y, alt.X2("high:Q"), color=INK),
        marks("text", texts, x, y, alt.Text("text:N"), align="left", dx=4, color=INK),
    ]


def waterfall(point: CurvePoint) -> list[Bar]:
    """Return the bars of a point's steady step, or of its whole run if the profile found one of its causes.

    The costs that add up lead to the measured step. One that overlaps them comes last, as a part of that step.
    """
    costs = list(point.step_costs.values())
    measured_s = point.step_time_s or 0
    if point.whole_run and any(cost.significant and cost.source == "samples" for cost in point.costs):
        costs = list(point.costs)
        measured_s = point.whole_run.step_s
    adding = [cost for cost in costs if not cost.overlaps]

    reached_s = measured_s - sum(cost.seconds for cost in adding)
    # Without diagnostic windows, the losses within a step are still in the first bar.
    bars = [_bar("ideal" if point.step_costs else "all else", 0, reached_s, BLUE)]
    for cost in adding:
        bars.append(_cost_bar(cost, point, reached_s))
        reached_s += cost.seconds
    bars.append(_bar(point.basis, 0, measured_s, BLUE))
    for cost in costs:
        if cost.overlaps and cost.significant:
            bars.append(_bar(f"of it, {WORDS[cost.cause].label}", measured_s - cost.seconds, cost.seconds, ORANGE))
    return bars


def _cost_bar(cost: Cost, point: CurvePoint, start_s: float) -> Bar:
    name = WORDS[cost.cause].label
    if cost.cause == "communication" and point.traffic:  # It is more than gradient sync.
        name = "communication"
    color = ORANGE if cost.significant else _PALE_GREY
    bar = _bar(name, start_s, cost.seconds, color, sign="+" if cost.seconds >= 0 else "")
    if cost.low is not None and cost.high is not None:
        bar |= {"low": (start_s + cost.low) * 1e3, "high": (start_s + cost.high) * 1e3}
    return bar


def _bar(name: str, start_s: float, length_s: float, color: str, sign: str = "") -> Bar:
    text = sign + duration(round(length_s, 5))
    ends_ms = {"start": start_s * 1e3, "end": (start_s + length_s) * 1e3}
    return {"name": name, "color": color, "text": text, "tip": f"{name}: {text}"} | ends_ms
