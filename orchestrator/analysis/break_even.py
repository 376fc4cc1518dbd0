"""Finds where speed-up crosses 1: along workers, batch size and model size, and only between measured values."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from statistics import median_low
from typing import Any, Literal, NamedTuple

from orchestrator.analysis.answers import BreakEven, Curve, CurvePoint, Scale
from orchestrator.spec.note import Note

_SETTING_AXES = ("batch_per_worker", "global_batch", "model_size")
_NEARLY_PERFECT = 0.95

_Edge = Literal["speedup", "speedup_low", "speedup_high"]


@dataclass(frozen=True)
class _AxisPoint:
    """A measured point, and its value `at` on the axis: its workers, batch or model size."""

    at: Any
    point: CurvePoint
    ideal: float
    """The speed-up of perfect scaling."""
    parameters: int | None = None

    @property
    def faster(self) -> bool:
        return self.point.verdict == "faster"

    def speedup(self, edge: _Edge = "speedup") -> float:
        return float(getattr(self.point, edge) or self.point.speedup or 1)


class _LineKey(NamedTuple):
    """What the points of one line share. A line is a series of speed-ups along one axis, all else being equal."""

    axis: str
    held: tuple[tuple[str, Any], ...]
    scale: Scale
    baseline: Scale


def break_even(curves: Sequence[Curve], noun: str = "worker") -> list[BreakEven]:
    """Return the break-evens along each curve's workers, and then those along the settings that curves differ in."""
    entries: list[BreakEven] = []
    for curve in curves:
        line = _line_of_workers(curve)
        if line:
            entries += _along(line, curve.key, "workers", noun)
    for key, line in _lines_of_settings(curves).items():
        if len(line) > 1:
            entries += _along(line, dict(key.held), key.axis, noun)
    return entries


def _line_of_workers(curve: Curve) -> list[_AxisPoint]:
    """Return the fastest placement of each worker count above the baseline's."""
    line = []
    for workers, placements in groupby(curve.measured, key=lambda point: point.workers):
        if curve.baseline_workers and workers > curve.baseline_workers:
            fastest = max(placements, key=lambda point: point.speedup or 0)
            line.append(_AxisPoint(workers, fastest, workers / curve.baseline_workers))
    return line


def _lines_of_settings(curves: Sequence[Curve]) -> dict[_LineKey, list[_AxisPoint]]:
    """Group the measured points, other than baselines, into series that differ only in one batch or in model size."""
    lines = defaultdict(list)
    for curve in curves:
        baseline = curve.baseline
        if baseline is None:
            continue
        for axis in _SETTING_AXES:
            if axis not in curve.key:
                continue
            held = tuple(item for item in curve.key.items() if item[0] != axis)
            for point in curve.measured[1:]:
                on_axis = _AxisPoint(curve.key[axis], point, point.workers / baseline.workers, curve.parameters)
                lines[_LineKey(axis, held, point.scale, baseline.scale)].append(on_axis)
    return lines


def _along(line: list[_AxisPoint], key: dict[str, Any], axis: str, noun: str) -> Iterator[BreakEven]:
    """Yield a `BreakEven` for each place where speed-up crosses 1 along `line`, a series of points on `axis`.

    If there is none, yield one whose status is `always`, `never` or `inconclusive`.
    """
    numeric = all(_is_number(entry.at) for entry in line)
    ordered = numeric or all(entry.parameters for entry in line)  # Named sizes go by their parameter counts.
    if numeric:
        line = sorted(line, key=lambda entry: entry.at)
    elif ordered:
        line = sorted(line, key=lambda entry: entry.parameters or 0)

    values = tuple(entry.at for entry in line)
    workers, nodes = (None, None) if axis == "workers" else line[0].point.scale
    undecided = BreakEven(key, workers, nodes, axis, "inconclusive", measured=values)
    turns = _turns(line) if ordered else []
    if not turns:
        yield _without_crossing(undecided, line, ordered, noun)
    for left, right in turns:
        yield _crossing(undecided, line, left, right, noun)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _turns(line: list[_AxisPoint]) -> list[tuple[int, int]]:
    """Return the pairs of indices between which the verdict changes sides.

    `same` counts as no gain, and `inconclusive` takes no side.
    """
    clear = [index for index, entry in enumerate(line) if entry.point.verdict != "inconclusive"]
    return [(left, right) for left, right in pairwise(clear) if line[left].faster != line[right].faster]


def _without_crossing(undecided: BreakEven, line: list[_AxisPoint], ordered: bool, noun: str) -> BreakEven:
    verdicts = tuple(entry.point.verdict for entry in line)
    about = _subject(undecided, noun) | {"values": undecided.measured}
    if set(verdicts) == {"faster"}:
        return replace(undecided, status="always", text=Note("break_even.always", ordered=ordered, **about))
    if set(verdicts) <= {"slower", "same"}:
        return replace(undecided, status="never", text=Note("break_even.never", ordered=ordered, **about))
    return replace(undecided, text=Note("break_even.inconclusive", verdicts=verdicts, **about))


def _crossing(undecided: BreakEven, line: list[_AxisPoint], left: int, right: int, noun: str) -> BreakEven:
    """Fill in `undecided` for a speed-up that crosses 1 between `line[left]` and `line[right]`."""
    rising = line[right].faster
    between = (line[left].at, line[right].at)
    entry = replace(undecided, status="crosses", faster_side="above" if rising else "below", between=between)
    if all(map(_is_number, entry.measured)):
        slow, fast = (left, right) if rising else (right, left)
        entry = _located(entry, _path(line, slow, fast), rising)

    about = _subject(entry, noun) | {"rising": rising}
    if entry.value is None or entry.axis == "workers":
        return replace(entry, text=Note("break_even.between", between=between, **about))
    return replace(entry, text=Note("break_even.at", value=entry.value, low=entry.low, high=entry.high, **about))


def _subject(entry: BreakEven, noun: str) -> dict[str, Any]:
    """Return the values that every note on a break-even has."""
    return {"axis": entry.axis, "workers": entry.workers, "nodes": entry.nodes, "noun": noun}


def _path(line: list[_AxisPoint], slow: int, fast: int) -> list[_AxisPoint]:
    """Return the points from index `slow` to index `fast`, in that order, to interpolate a crossing through.

    If the interval at `slow` reaches 1, the path starts further from `fast`.
    """
    step = 1 if fast > slow else -1
    # A `same` point may itself be above 1, so start from the nearest that is surely below.
    while line[slow].speedup("speedup_high") >= 1 and 0 <= slow - step < len(line):
        if line[slow - step].faster:
            break
        slow -= step
    return [line[index] for index in range(slow, fast + step, step)]


def _located(entry: BreakEven, path: list[_AxisPoint], rising: bool) -> BreakEven:
    """Return `entry` with the axis value at which speed-up crosses 1 along `path`, and that value's interval.

    The interval runs from where `speedup_high` reaches 1 to where `speedup_low` does. `rising` says that larger values
    are the faster side.
    """
    slowest = min(path, key=lambda step: step.speedup())
    value = median_low(_crossings(path, "speedup", by_overhead=True) or [slowest.at])
    if any(step.point.speedup_low is None for step in path):
        return replace(entry, value=value)

    # The shape between two measured values is unknown too, so the interval spans both ways of drawing it.
    earliest = [value]
    latest = [value]
    for by_overhead in (True, False):
        earliest += _crossings(path, "speedup_high", by_overhead)[:1]
        latest += _crossings(path, "speedup_low", by_overhead)[-1:]
    slow_side_bounded = path[0].speedup("speedup_high") < 1
    if rising:
        return replace(entry, value=value, low=min(earliest) if slow_side_bounded else None, high=max(latest))
    return replace(entry, value=value, low=min(latest), high=max(earliest) if slow_side_bounded else None)


def _crossings(path: list[_AxisPoint], edge: _Edge, by_overhead: bool) -> list[float]:
    """Return the axis values at which `edge`, the speed-up or one end of its interval, passes 1 along `path`.

    Interpolation is linear in the logarithm of the speed-up or, with `by_overhead`, of the overhead (time lost over
    useful time). Overhead falls as a power of the work in a step, so its line is the straighter.
    """
    crossings = []
    for start, end in pairwise(path):
        at_start, at_end = start.speedup(edge), end.speedup(edge)
        if (at_start < 1) == (at_end < 1):
            continue
        if by_overhead and _has_overhead(start, end):
            at_start = _inverse_overhead(at_start, start.ideal)
            at_end = _inverse_overhead(at_end, start.ideal)
        share = math.log(at_start) / math.log(at_start / at_end)
        if min(start.at, end.at) > 0:
            crossings.append(start.at * (end.at / start.at) ** share)
        else:
            crossings.append(start.at + (end.at - start.at) * share)
    return crossings


def _has_overhead(start: _AxisPoint, end: _AxisPoint) -> bool:
    """Return whether both points have the same perfect-scaling speed-up, above 1, and reach under 95% of it."""
    return start.ideal == end.ideal > 1 and max(start.speedup(), end.speedup()) < _NEARLY_PERFECT * start.ideal


def _inverse_overhead(speedup: float, ideal: float) -> float:
    """Return the overhead at break-even over the overhead at this speed-up. Like the speed-up, it is 1 there."""
    overhead = ideal / min(speedup, _NEARLY_PERFECT * ideal) - 1
    return (ideal - 1) / overhead
