"""The search that brackets each break-even instead of filling the grid.

A *map* is a group of curves that differ only along the axis searched: the batch or the model size. A *line* is the
points of a map that have the same workers and nodes. A *look* is a count of rounds at which verdicts are tested
(`LOOKS`), and an *open* verdict is an inconclusive one.

On each line the search bisects with single rounds until two neighbours lie on either side of a speed-up of 1, and then
repeats those. Every choice follows from the trials so far, so it resumes from any history, a grid's included.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise
from math import log
from typing import Any, NamedTuple

from orchestrator.analysis.answers import CurvePoint
from orchestrator.search.rounds import LOOKS, CurveLog, History, Request, allowance, curves_of
from orchestrator.spec.point import Point


class Priority(IntEnum):
    """Why a point should run, the most urgent first. In this order, a sweep that is cut short has a rough answer.

    From `SETTLE` on, a point runs only within the allowance.
    """

    FINISH = 0
    """Its repeats have begun, and stopping between two looks would bend its interval."""
    SCOUT = 1
    """It has not run, and is the next step of a bisection."""
    CONFIRM = 2
    """An answer rests on it, and it lacks the rounds for a first look."""
    SETTLE = 3
    """Its verdict is open after a look, and its line has no answer without it."""
    BOUND = 4
    """It would give an interval to a break-even that has none."""
    NARROW = 5
    """Its verdict is open, and would narrow a bracket."""


@dataclass(frozen=True, eq=False)
class _LinePoint:
    """One point of a line, and what its trials say so far."""

    curve: CurveLog
    point: Point

    @property
    def statuses(self) -> set[str]:
        return {row["status"] for row in self.curve.rows[self.point.id].values()}

    @property
    def rounds(self) -> int:
        return self.curve.paired(self.point)

    @property
    def judged(self) -> CurvePoint:
        return self.curve.judged(self.point)

    @property
    def gains(self) -> bool:
        return (self.judged.speedup or 0) > 1 and self.judged.verdict != "same"

    @property
    def is_open(self) -> bool:
        return self.judged.verdict == "inconclusive"

    @property
    def has_speedup(self) -> bool:
        """Whether the point can have a speed-up: the curve's smallest point has not failed, and this is another."""
        baseline = self.curve.points[0]
        return self.curve.live()[0] is baseline and self.point is not baseline

    @property
    def distance(self) -> float:
        """How far its speed-up is from 1, as an absolute logarithm. It is 0 until it has run with the baseline."""
        return abs(log(self.judged.speedup or 1)) if self.rounds else 0


class _Wish(NamedTuple):
    """A point that needs another round, and how urgently."""

    priority: Priority
    target: _LinePoint


class _NextRound(NamedTuple):
    """A map's next round. The fields before `curve` are its place in the queue."""

    priority: Priority
    trials_of_map: int
    map_index: int
    curve: CurveLog
    points: list[Point]


def adaptive(points: Sequence[Point], history: History, *, repeats: int | None, seed: int) -> Iterator[Request]:
    """Yield the trials that locate where speed-up crosses 1 along the batch or the model size, by bisection.

    The most urgent round by `Priority` goes first. Unless `repeats` is given, inconclusive points are repeated only
    within `allowance`.
    """
    curves = curves_of(points, history, seed)
    for curve in curves:
        yield from curve.skip_again(curve.points[:1])
    looks = (repeats,) if repeats else LOOKS
    maps = _maps(curves)
    spare_trials = allowance(points) - sum(curve.trials for curve in curves)
    queue: list[_NextRound] = []

    def plan(map_index: int) -> None:
        next_round = _next_round(maps[map_index], map_index, looks)
        if next_round:
            heapq.heappush(queue, next_round)

    for map_index in range(len(maps)):
        plan(map_index)
    while queue:
        due = heapq.heappop(queue)
        if due.priority >= Priority.SETTLE and not repeats and _trials_to_next_look(due) > spare_trials:
            continue
        trials_before = due.curve.trials
        yield from due.curve.measure(due.points, due.curve.next_round)
        spare_trials -= due.curve.trials - trials_before
        plan(due.map_index)


def _trials_to_next_look(due: _NextRound) -> int:
    """Count the trials, the baseline's included, that bring the points of `due` to their next count in `LOOKS`."""
    rounds = []
    for done in map(due.curve.paired, due.points):
        rounds.append(min(look - done for look in LOOKS if look > done))
    return sum(rounds) + max(rounds)  # The baseline runs in every round.


def _maps(curves: list[CurveLog]) -> list[list[CurveLog]]:
    """Group the curves along the axis to search: the batch, or a numeric model size if that has more values."""
    by_batch = _maps_along(curves, _held_batch)
    if all(isinstance(curve.points[0].model_size, int | float) for curve in curves):
        return min(by_batch, _maps_along(curves, lambda point: "model_size"), key=len)
    return by_batch


def _held_batch(point: Point) -> str:
    """Return the name of the batch setting that is the same all along the point's curve."""
    return "batch_per_worker" if point.scaling == "weak" or point.auto_accumulation else "global_batch"


def _maps_along(curves: list[CurveLog], axis_of: Callable[[Point], str]) -> list[list[CurveLog]]:
    """Group the curves that differ only in the setting that `axis_of` names, each group in order along it."""
    maps = defaultdict(list)
    for curve in sorted(curves, key=lambda curve: getattr(curve.points[0], axis_of(curve.points[0]))):
        baseline = curve.points[0]
        without_axis: dict[str, Any] = {axis_of(baseline): 0}
        maps[replace(baseline, **without_axis).curve_id].append(curve)
    return list(maps.values())


def _next_round(curves: list[CurveLog], map_index: int, looks: tuple[int, ...]) -> _NextRound | None:
    """Return the most urgent round for a group of curves along the searched axis, or None if they need no more."""
    lines = _lines(curves)
    wishes: list[_Wish] = []
    for line in lines:
        wishes += _wishes(line, looks, alone=len(lines) == 1)
    if not wishes:
        return None
    first = min(wishes, key=lambda wish: (wish.priority, wish.target.rounds, -wish.target.distance))
    curve = first.target.curve

    # Others of that curve join the round, where they share its baseline. Repeats past a look wait for their turn.
    least_urgent = max(first.priority, Priority.CONFIRM)
    points = {}
    for priority, target in wishes:
        if target.curve is curve and priority <= least_urgent:
            points[target.point.id] = target.point
    trials_of_map = sum(member.trials for member in curves)
    return _NextRound(first.priority, trials_of_map, map_index, curve, list(points.values()))


def _lines(curves: list[CurveLog]) -> list[list[_LinePoint]]:
    lines = defaultdict(list)
    for curve in curves:
        for point in curve.points:
            lines[point.workers, point.nodes].append(_LinePoint(curve, point))
    return list(lines.values())


def _wishes(line: list[_LinePoint], looks: tuple[int, ...], alone: bool) -> Iterator[_Wish]:
    """Yield the points that need another round, to find the largest that fits in memory and then the break-evens.

    `line` has one worker count's points in order along the axis. `alone` says that no other count is searched.
    """
    too_large = next((index for index, entry in enumerate(line) if "oom" in entry.statuses), len(line))
    fitting = [entry for entry in line[:too_large] if entry.statuses <= {"ok"}]
    if not fitting:
        return
    largest = fitting[-1]
    if not largest.statuses:  # The largest is tried first. If it does not fit, the limit is bisected.
        yield _Wish(Priority.SCOUT, largest if too_large == len(line) else _halfway_to_limit(fitting))
        return
    if alone and largest.rounds < looks[0]:
        yield _Wish(Priority.CONFIRM, largest)
    comparable = [entry for entry in fitting if entry.has_speedup]
    if comparable:
        yield from _between_looks(comparable, looks)
        yield from _bracket(comparable, looks)


def _halfway_to_limit(fitting: list[_LinePoint]) -> _LinePoint:
    """Return the point halfway between the largest of `fitting` that ran and its end, past which memory ran out."""
    known_to_fit = max((index for index, entry in enumerate(fitting) if entry.statuses), default=-1)
    return fitting[(known_to_fit + len(fitting)) // 2]


def _between_looks(line: list[_LinePoint], looks: tuple[int, ...]) -> Iterator[_Wish]:
    """Yield the points that have run, but whose count of rounds is neither 1 nor in `looks`, so that they reach one."""
    for entry in line:
        if not entry.statuses or entry.rounds in (1, *looks) or entry.rounds >= looks[-1]:
            continue
        if entry.rounds > looks[0]:
            yield _Wish(Priority.FINISH, entry)
        elif entry.rounds:
            yield _Wish(Priority.CONFIRM, entry)
        else:  # It has run, but never beside the baseline.
            yield _Wish(Priority.SCOUT, entry)


def _bracket(line: list[_LinePoint], looks: tuple[int, ...]) -> Iterator[_Wish]:
    """Yield the points to run next to find where speed-up crosses 1 along `line`, or to show that it does not."""
    if not line[-1].rounds:
        yield _Wish(Priority.SCOUT, line[-1])
        return
    tried = [index for index, entry in enumerate(line) if entry.rounds]
    turns = [(left, right) for left, right in pairwise(tried) if line[left].gains != line[right].gains]
    if turns:
        for left, right in turns:
            yield from _close_in(line, left, right, looks)
    elif tried[0] > 0:  # Gains usually end somewhere below. With none at the top, the other end is the one to try.
        index = (tried[0] - 1) // 2 if line[-1].gains else 0
        yield _Wish(Priority.SCOUT, line[index])
    else:
        yield from _confirm_one_side([line[index] for index in tried], looks)


def _close_in(line: list[_LinePoint], left: int, right: int, looks: tuple[int, ...]) -> Iterator[_Wish]:
    """Yield the points to run next to narrow a crossing of speed-up 1 between indices `left` and `right`.

    That is the midpoint until they are neighbours, then those two, and then what gives each side a clear verdict.
    """
    if right - left > 1:
        yield _Wish(Priority.SCOUT, line[(left + right) // 2])
        return
    unconfirmed = [entry for entry in (line[left], line[right]) if entry.rounds < looks[0]]
    if unconfirmed:
        yield from (_Wish(Priority.CONFIRM, entry) for entry in unconfirmed)
        return
    near, far = sorted([line[left::-1], line[right:]], key=lambda side: side[0].distance)
    # A point next to the crossing may never get a verdict. Its neighbour bounds the crossing sooner.
    if near[0].is_open and len(near) > 1:
        near = near[1:]
    yield from _bound(near, looks)
    yield from _bound(far, looks)


def _confirm_one_side(tried: list[_LinePoint], looks: tuple[int, ...]) -> Iterator[_Wish]:
    """Yield the points to repeat where speed-up seems not to cross 1: the end nearer to 1, and any inconclusive one."""
    closest = min(tried[0], tried[-1], key=lambda entry: entry.distance)
    for entry in tried:
        if entry is closest or entry.is_open:
            yield from _bound([entry], looks)


def _bound(side: list[_LinePoint], looks: tuple[int, ...]) -> Iterator[_Wish]:
    """Yield the points to repeat so that one side of a crossing gets a clear verdict. `side` starts at the crossing."""
    for index, entry in enumerate(side):
        bounded = any(further.rounds and not further.is_open for further in side[index:])
        if entry.rounds < looks[0]:
            yield _Wish(Priority.BOUND if bounded and len(side) > 1 else Priority.CONFIRM, entry)
            return
        if not entry.is_open:
            return
        if entry.rounds in looks[:-1] and entry.curve.is_worth_repeating([entry.point]):
            yield _Wish(Priority.NARROW if bounded else Priority.SETTLE, entry)
        if bounded:
            return
