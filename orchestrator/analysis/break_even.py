"""Where speed-up crosses 1: along workers, batch size and model size. Only between values that were measured."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from statistics import median_low
from typing import Any

from orchestrator.analysis.answers import BreakEven, Curve, CurvePoint
from orchestrator.analysis.words import counted, figure, placed

_PHRASES = {
    "batch_per_worker": "{} samples per worker",
    "global_batch": "a global batch of {}",
    "model_size": "model size {}",
}
_NEARLY_PERFECT = 0.95


@dataclass(frozen=True)
class _Stop:
    """One measured value of an axis."""

    at: Any
    point: CurvePoint
    ideal: float
    """The speed-up of perfect scaling."""
    parameters: int | None = None

    def speedup(self, field: str) -> float:
        return float(getattr(self.point, field) or self.point.speedup or 1)


def break_even(curves: Sequence[Curve], noun: str = "worker") -> list[BreakEven]:
    found: list[BreakEven] = []
    lines: dict[tuple[Any, ...], list[_Stop]] = defaultdict(list)
    for curve in curves:
        if not (baseline := curve.baseline_workers):
            continue
        others = [point for point in curve.measured if point.verdict != "baseline"]
        best = [max(same, key=lambda p: p.speedup or 0) for _, same in groupby(others, key=lambda p: p.workers)]
        if stops := [_Stop(p.workers, p, p.workers / baseline) for p in best if p.workers > baseline]:
            found += _along(stops, curve.key, "workers", noun)
        for axis in _PHRASES:
            if axis in curve.key:
                held = tuple(item for item in curve.key.items() if item[0] != axis)
                for point in others:  # Speed-ups over unlike baselines do not lie on one line.
                    line = (axis, held, point.workers, point.nodes, baseline, curve.baseline_nodes)
                    lines[line].append(_Stop(curve.key[axis], point, point.workers / baseline, curve.parameters))
    for (axis, held, *_), stops in lines.items():
        if len(stops) > 1:
            found += _along(stops, dict(held), axis, noun)
    return found


def _along(stops: list[_Stop], key: dict[str, Any], axis: str, noun: str) -> Iterator[BreakEven]:
    numeric = all(isinstance(stop.at, int | float) and not isinstance(stop.at, bool) for stop in stops)
    ordered = numeric or all(stop.parameters for stop in stops)
    if ordered:
        stops = sorted(stops, key=lambda stop: stop.at if numeric else stop.parameters or 0)
    first = stops[0].point
    workers, nodes = (None, None) if axis == "workers" else (first.workers, first.nodes)
    entry = partial(BreakEven, key, workers, nodes, axis, measured=tuple(stop.at for stop in stops))
    who = f"more {noun}s" if axis == "workers" else placed(first.workers, first.nodes, noun)
    phrase = (_PHRASES.get(axis) or f"{{}} {noun}s").format

    # `same` counts as no gain. `inconclusive` takes no side.
    clear = [index for index, stop in enumerate(stops) if stop.point.verdict != "inconclusive"]
    faster = [stop.point.verdict == "faster" for stop in stops]
    turns = [(left, right) for left, right in pairwise(clear) if faster[left] != faster[right]]
    if not turns or not ordered:
        span = phrase(f"{stops[0].at} to {stops[-1].at}" if ordered and len(stops) > 1 else _listed(stops))
        if all(faster):
            yield entry("always", text=f"{who} are faster throughout the range measured ({span})")
        elif len(clear) == len(stops) and not any(faster):
            yield entry("never", text=f"{who} gain nothing within the range measured ({span})")
        else:
            yield entry("inconclusive", text=f"{who} {_what_is_known(stops, phrase)}")
        return

    for left, right in turns:
        rising, between = faster[right], (stops[left].at, stops[right].at)
        slow, fast, step = (left, right, 1) if rising else (right, left, -1)
        value, low, high = _locate(stops, slow, fast, step) if numeric else (None, None, None)
        if value is None or axis == "workers":
            where = f"between {phrase(f'{between[0]} and {between[1]}')}"
        else:
            bounds = f" ({_range(low, high)})" if low is not None or high is not None else ""
            where = f"{'from' if rising else 'at'} about {phrase(figure(value))}{bounds}"
        text = f"{who} {'break even' if rising else 'stop being faster than the baseline'} {where}"
        yield entry("crosses", "above" if rising else "below", value, low, high, between, text=text)


def _locate(stops: list[_Stop], slow: int, fast: int, step: int) -> tuple[float, float | None, float | None]:
    """The crossing and its interval: from where the intervals' upper edge reaches 1 to where their lower edge does."""
    # A `same` point may itself be above 1, so start from the nearest that is surely below.
    while stops[slow].speedup("speedup_high") >= 1 and 0 <= slow - step < len(stops):
        if stops[slow - step].point.verdict == "faster":
            break
        slow -= step
    path = [stops[index] for index in range(slow, fast + step, step)]
    level = min(path, key=lambda stop: stop.speedup("speedup")).at
    value = median_low(_crossings(path, "speedup", by_overhead=True) or [level])
    if any(stop.point.speedup_low is None for stop in path):
        return value, None, None
    # The shape between two measured values is unknown too, so the interval spans both ways of drawing it.
    earliest = [x for way in (True, False) for x in _crossings(path, "speedup_high", way)[:1]]
    latest = [x for way in (True, False) for x in _crossings(path, "speedup_low", way)[-1:]]
    before, after = (min, max) if step > 0 else (max, min)
    near = before([value, *earliest]) if path[0].speedup("speedup_high") < 1 else None
    far = after([value, *latest])
    return (value, near, far) if step > 0 else (value, far, near)


def _crossings(path: list[_Stop], field: str, by_overhead: bool) -> list[float]:
    """Where a line through the stops passes 1, straight in the logarithm of the speed-up or of the overhead.

    Overhead, time lost over time of use, falls as a power of the work in a step, so its line is the straighter.
    """
    found = []
    for a, b in pairwise(path):
        ya, yb = a.speedup(field), b.speedup(field)
        if (ya < 1) == (yb < 1):
            continue
        most = _NEARLY_PERFECT * a.ideal
        if by_overhead and a.ideal == b.ideal > 1 and max(a.speedup("speedup"), b.speedup("speedup")) < most:
            ya, yb = ((a.ideal - 1) / (a.ideal / min(y, most) - 1) for y in (ya, yb))
        share = math.log(ya) / math.log(ya / yb)
        found.append(a.at * (b.at / a.at) ** share if min(a.at, b.at) > 0 else a.at + (b.at - a.at) * share)
    return found


def _what_is_known(stops: list[_Stop], phrase: Callable[[str], str]) -> str:
    sides = (("are faster", ("faster",)), ("gain nothing", ("slower", "same")), ("are inconclusive", ("inconclusive",)))
    groups = ((words, [stop for stop in stops if stop.point.verdict in verdicts]) for words, verdicts in sides)
    return "; ".join(f"{words} at {phrase(_listed(group))}" for words, group in groups if group)


def _listed(stops: list[_Stop]) -> str:
    shown = ", ".join(str(stop.at) for stop in stops[:6])
    return shown if len(stops) <= 6 else f"{shown} and {counted(len(stops) - 6, 'other')}"


def _range(low: float | None, high: float | None) -> str:
    if low is not None and high is not None:
        return f"{figure(low)} to {figure(high)}"
    return f"at least {figure(low)}" if low is not None else f"at most {figure(high or 0)}"
