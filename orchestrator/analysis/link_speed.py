"""Finds the link speed from which a rehearsed worker count reaches the minimum efficiency."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from orchestrator.analysis.answers import BreakEven, Curve, CurvePoint
from orchestrator.spec.note import Note

ByLink = dict[float, float]
"""Efficiencies by the link's bits a second, the slowest link first."""


def pay_off(curves: Sequence[Curve], min_efficiency: float, noun: str) -> Iterator[BreakEven]:
    """Yield the link speed from which efficiency reaches `min_efficiency`, for each point on several nodes.

    Only points that were rehearsed over several links have one.
    """
    placements: dict[tuple[Any, ...], dict[float, CurvePoint]] = defaultdict(dict)
    for curve in curves:
        settings = tuple((name, value) for name, value in curve.key.items() if name != "link")
        for point in curve.measured:
            if point.link_bits_per_s and (point.nodes or 1) > 1 and point.verdict != "baseline":
                placements[settings, point.workers, point.nodes][point.link_bits_per_s] = point
    for (settings, workers, nodes), points in placements.items():
        if len(points) > 1:
            undecided = BreakEven(
                dict(settings), workers, nodes, "link", "inconclusive", measured=tuple(sorted(points))
            )
            who = Note("link.placement", workers=workers, nodes=nodes, noun=noun)
            yield _decided(undecided, points, min_efficiency, who)


def _decided(entry: BreakEven, points: dict[float, CurvePoint], target: float, who: Note) -> BreakEven:
    """Return `entry` with the link speed at which efficiency reaches `target`, or a status that says why there is none.

    `points` are keyed by the link's bits a second, and `who` names the workers and nodes in the text.
    """
    links = entry.measured
    slowest = links[0]
    fastest = links[-1]
    likely = {link: points[link].efficiency or 0 for link in links}
    at_worst = {link: _efficiency_at(points[link], points[link].speedup_low) for link in links}
    at_best = {link: _efficiency_at(points[link], points[link].speedup_high) for link in links}

    value = _crossing(likely, target)
    if value is not None:
        low = _crossing(at_best, target)
        high = _crossing(at_worst, target)
        text = Note("link.crosses", who=who, value=value, low=low, high=high, measured=links, target=target)
        return replace(entry, status="crosses", faster_side="above", value=value, low=low, high=high, text=text)
    if min(at_worst.values()) >= target:
        return replace(entry, status="always", text=Note("link.always", who=who, slowest=slowest))
    if max(at_best.values()) < target:
        text = Note("link.never", who=who, fastest=fastest, efficiency=likely[fastest])
        return replace(entry, status="never", text=text)
    too_slow = [link for link in links[:-1] if at_best[link] < target]
    if too_slow:
        return replace(entry, text=Note("link.unsure_above", who=who, too_slow=too_slow[-1], target=target))
    return replace(entry, text=Note("link.unsure", who=who, target=target))


def _efficiency_at(point: CurvePoint, speedup: float | None) -> float:
    """Return the efficiency that the point would have at one end of its speed-up's interval."""
    if not (speedup and point.speedup):
        return point.efficiency or 0
    return (point.efficiency or 0) * speedup / point.speedup


def _crossing(efficiencies: ByLink, target: float) -> float | None:
    """Return the link speed at which efficiency last rises through the target.

    A step's time is about linear in the time that a bit takes, so 1 / efficiency is interpolated over 1 / speed.
    """
    for slow, fast in reversed(list(pairwise(efficiencies))):
        below = efficiencies[slow]
        above = efficiencies[fast]
        if 0 < below < target <= above:
            share = (1 / below - 1 / target) / (1 / below - 1 / above)
            seconds_per_bit = 1 / slow + share * (1 / fast - 1 / slow)
            return 1 / seconds_per_bit
    return None
