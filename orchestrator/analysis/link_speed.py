"""From which link on a rehearsed worker count pays off."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from orchestrator.analysis.answers import BreakEven, Curve, CurvePoint
from orchestrator.analysis.words import bit_rate, placed


def pay_off(curves: Sequence[Curve], min_efficiency: float, noun: str) -> Iterator[BreakEven]:
    lines: dict[tuple[Any, ...], dict[float, CurvePoint]] = defaultdict(dict)
    for curve in curves:
        rest = tuple(item for item in curve.key.items() if item[0] != "link")
        for point in curve.measured:
            if point.link_bits_per_s and (point.nodes or 1) > 1 and point.verdict != "baseline":
                lines[rest, point.workers, point.nodes][point.link_bits_per_s] = point
    for (rest, workers, nodes), by_rate in lines.items():
        if len(by_rate) > 1:
            found = _along(
                dict(sorted(by_rate.items())),
                min_efficiency,
                placed(workers, nodes if nodes != workers else None, noun),
            )
            yield BreakEven(dict(rest), workers, nodes, "link", measured=tuple(sorted(by_rate)), **found)


def _along(points: dict[float, CurvePoint], least: float, who: str) -> dict[str, Any]:
    def efficiencies(field: str) -> list[tuple[float, float]]:
        return [
            (rate, (point.efficiency or 0) * (getattr(point, field) or point.speedup or 1) / (point.speedup or 1))
            for rate, point in points.items()
        ]

    (slowest, *_, fastest), bar = points, f"{least:.0%} efficiency"
    if (value := _crossing(efficiencies("speedup"), least)) is not None:
        low, high = (_crossing(efficiencies(field), least) for field in ("speedup_high", "speedup_low"))
        least_text = bit_rate(low / 8) if low else f"under {bit_rate(slowest / 8)}"
        most_text = bit_rate(high / 8) if high else f"over {bit_rate(fastest / 8)}"
        reach = f" ({least_text} to {most_text})" if least_text != most_text else ""
        text = f"{who} pay off from about {bit_rate(value / 8)}{reach}, where they reach {bar}"
        return {"status": "crosses", "faster_side": "above", "value": value, "low": low, "high": high, "text": text}
    if all(each >= least for _, each in efficiencies("speedup_low")):
        return {"status": "always", "text": f"{who} pay off on every link, even at {bit_rate(slowest / 8)}"}
    if all(each < least for _, each in efficiencies("speedup_high")):
        best = points[fastest].efficiency
        return {
            "status": "never",
            "text": f"{who} do not pay off even at {bit_rate(fastest / 8)}: {best:.0%} efficient",
        }
    text = f"{who} are too near {bar} to say from which link they pay off"
    if too_slow := [rate for rate, each in efficiencies("speedup_high") if each < least and rate != fastest]:
        text = f"{who} do not pay off at {bit_rate(too_slow[-1] / 8)}, and on a faster link are too near {bar} to say"
    return {"status": "inconclusive", "text": text}


def _crossing(efficiencies: list[tuple[float, float]], least: float) -> float | None:
    """The last rise through `least`. A step's time is about linear in the time that a byte takes."""
    for (slow, below), (fast, above) in reversed(list(pairwise(efficiencies))):
        if 0 < below < least <= above:
            share = (1 / below - 1 / least) / (1 / below - 1 / above)
            return 1 / (1 / slow + share * (1 / fast - 1 / slow))
    return None
