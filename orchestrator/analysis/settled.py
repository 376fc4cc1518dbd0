"""Tells whether narrower intervals could change which point of a curve is recommended."""

from collections.abc import Iterable

from orchestrator.analysis.answers import CurvePoint, is_efficient


def could_pay(point: CurvePoint, min_efficiency: float) -> bool:
    """Return whether a point would be both faster and efficient enough at the upper end of its interval."""
    if point.verdict not in ("faster", "inconclusive"):
        return False
    return is_efficient(_efficiency_at(point, point.speedup_high), min_efficiency)


def is_settled(points: Iterable[CurvePoint], min_efficiency: float) -> bool:
    """Return whether one curve's advice is the same wherever in their intervals the true speed-ups lie."""
    compared = [point for point in points if point.verdict not in (None, "baseline")]
    if any(point.speedup_low is None for point in compared):
        return False
    contenders = [point for point in compared if could_pay(point, min_efficiency)]
    if not contenders:
        return True
    *others, best = sorted(contenders, key=lambda point: point.speedup or 0)
    if best.verdict != "faster" or not is_efficient(_efficiency_at(best, best.speedup_low), min_efficiency):
        return False
    return all((other.speedup_high or 0) < (best.speedup_low or 0) for other in others)


def _efficiency_at(point: CurvePoint, speedup: float | None) -> float | None:
    if not (point.efficiency and point.speedup and speedup):
        return point.efficiency
    return point.efficiency * speedup / point.speedup
