"""Which trial runs next when the search brackets each break-even instead of filling the grid.

Every choice follows from the trials so far, so the search resumes from any history, a grid's included.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise
from math import log
from typing import Any

from orchestrator.analysis.answers import CurvePoint
from orchestrator.search.rounds import LOOKS, CurveLog, History, Request, allowance, curves_of
from orchestrator.spec.point import Point


class Need(IntEnum):
    """Why a point should run. In this order, a sweep that is cut short has a rough answer everywhere.

    From `SETTLE` on, it runs only within the allowance.
    """

    FINISH = 0
    """Its repeats have begun, and stopping between two looks would bend its interval."""
    SCOUT = 1
    CONFIRM = 2
    SETTLE = 3
    """Its verdict is open after a look, and its line has no answer without it."""
    BOUND = 4
    """It would give an interval to a break-even that has none."""
    NARROW = 5
    """Its verdict is open, and would narrow a bracket."""


@dataclass(frozen=True, eq=False)
class _Stop:
    """One point of a line."""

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
        return self.curve.judged()[self.point.workers, self.point.nodes]

    @property
    def gains(self) -> bool:
        return (self.judged.speedup or 0) > 1 and self.judged.verdict != "same"

    @property
    def open(self) -> bool:
        return self.judged.verdict == "inconclusive"


Wants = Iterator[tuple[Need, _Stop]]


def adaptive(points: Sequence[Point], history: History, *, repeats: int | None, seed: int) -> Iterator[Request]:
    """Bisect with single rounds, then repeat the points on either side of each crossing."""
    curves = curves_of(points, history, seed)
    for curve in curves:
        yield from curve.skip_again(curve.points[:1])
    looks = (repeats,) if repeats else LOOKS
    maps = _maps(curves)
    spare = allowance(points) - sum(curve.trials for curve in curves)
    queue: list[tuple[Need, int, int, CurveLog, list[Point]]] = []

    def plan(index: int) -> None:
        if found := _next_round(maps[index], looks):
            need, curve, due = found
            heapq.heappush(queue, (need, sum(curve.trials for curve in maps[index]), index, curve, due))

    for index in range(len(maps)):
        plan(index)
    while queue:
        need, _, index, curve, due = heapq.heappop(queue)
        if need >= Need.SETTLE and not repeats and _trials_to_next_look(curve, due) > spare:
            continue
        before = curve.trials
        yield from curve.measure(due, curve.next_round)
        spare -= curve.trials - before
        plan(index)


def _trials_to_next_look(curve: CurveLog, due: list[Point]) -> int:
    rounds = [min(look - done for look in LOOKS if look > done) for done in map(curve.paired, due)]
    return sum(rounds) + max(rounds)  # The baseline runs in every round.


def _maps(curves: list[CurveLog]) -> list[list[CurveLog]]:
    """Groups of curves in order along the axis searched: the batch, or the model size if that has more values."""

    def along(axis_of: Callable[[Point], str]) -> list[list[CurveLog]]:
        found = defaultdict(list)
        for curve in sorted(curves, key=lambda curve: getattr(curve.points[0], axis_of(curve.points[0]))):
            blank: dict[str, Any] = {axis_of(curve.points[0]): 0}
            found[replace(curve.points[0], **blank).curve_id].append(curve)
        return list(found.values())

    by_batch = along(lambda p: "batch_per_worker" if p.scaling == "weak" or p.auto_accumulation else "global_batch")
    if all(isinstance(curve.points[0].model_size, int | float) for curve in curves):
        return min(by_batch, along(lambda point: "model_size"), key=len)
    return by_batch


def _next_round(curves: list[CurveLog], looks: tuple[int, ...]) -> tuple[Need, CurveLog, list[Point]] | None:
    lines = defaultdict(list)
    for curve in curves:
        for point in curve.points:
            lines[point.workers, point.nodes].append(_Stop(curve, point))
    wants = [want for line in lines.values() for want in _wants(line, looks, alone=len(lines) == 1)]
    if not wants:
        return None
    need, first = min(wants, key=lambda want: (want[0], want[1].rounds, -_distance(want[1])))
    # Others of that curve join the round, where they share its baseline. Repeats past a look wait for their turn.
    due = [stop.point for why, stop in wants if stop.curve is first.curve and why <= max(need, Need.CONFIRM)]
    return need, first.curve, list({point.id: point for point in due}.values())


def _wants(line: list[_Stop], looks: tuple[int, ...], alone: bool) -> Wants:
    """What one count of workers still needs along the axis."""
    too_large = next((index for index, stop in enumerate(line) if "oom" in stop.statuses), len(line))
    fitting = [stop for stop in line[:too_large] if stop.statuses <= {"ok"}]
    if not fitting:
        return
    if not fitting[-1].statuses:  # The largest is tried first. If it does not fit, the limit is bisected.
        fits = max((index for index, stop in enumerate(fitting) if stop.statuses), default=-1)
        yield Need.SCOUT, fitting[-1 if too_large == len(line) else (fits + len(fitting)) // 2]
        return
    if alone and fitting[-1].rounds < looks[0]:
        yield Need.CONFIRM, fitting[-1]
    # A speed-up needs the curve's own baseline, and the baseline has none.
    stops = [s for s in fitting if s.curve.live()[0] is s.curve.points[0] and s.point is not s.curve.points[0]]
    for stop in stops:
        if stop.statuses and stop.rounds not in (1, *looks) and stop.rounds < looks[-1]:
            yield Need.FINISH if stop.rounds > looks[0] else Need.CONFIRM if stop.rounds else Need.SCOUT, stop
    if stops:
        yield from _bracket(stops, looks)


def _bracket(stops: list[_Stop], looks: tuple[int, ...]) -> Wants:
    seen = [index for index, stop in enumerate(stops) if stop.rounds]
    if not seen or seen[-1] < len(stops) - 1:
        yield Need.SCOUT, stops[-1]
        return
    turns = [(left, right) for left, right in pairwise(seen) if stops[left].gains != stops[right].gains]
    for left, right in turns:
        if right - left > 1:
            yield Need.SCOUT, stops[(left + right) // 2]
        elif young := [stop for stop in stops[left : right + 1] if stop.rounds < looks[0]]:
            yield from ((Need.CONFIRM, stop) for stop in young)
        else:
            # A point next to the crossing may never get a verdict. Its neighbour bounds the crossing sooner.
            near, far = sorted([stops[left::-1], stops[right:]], key=lambda side: _distance(side[0]))
            yield from _bound(near[1:] if near[0].open and near[1:] else near, looks)
            yield from _bound(far, looks)
    if turns:
        return
    if seen[0] > 0:  # Gains usually end somewhere below. With none at the top, the other end is the one to try.
        yield Need.SCOUT, stops[(seen[0] - 1) // 2 if stops[-1].gains else 0]
        return
    # One side throughout: that stands or falls with the end nearer to 1, and with any verdict that is open.
    closest = min(stops[0], stops[-1], key=_distance)
    for index in seen:
        if stops[index] is closest or stops[index].open:
            yield from _bound([stops[index]], looks)


def _bound(side: list[_Stop], looks: tuple[int, ...]) -> Wants:
    """Works for a clear verdict on one side of a crossing. `side` leads away from it."""
    for index, stop in enumerate(side):
        bounded = any(further.rounds and not further.open for further in side[index:])
        if stop.rounds < looks[0]:
            yield Need.BOUND if bounded and len(side) > 1 else Need.CONFIRM, stop
            return
        if not stop.open:
            return
        if stop.rounds in looks[:-1]:
            yield Need.NARROW if bounded else Need.SETTLE, stop
        if bounded:
            return


def _distance(stop: _Stop) -> float:
    """From break-even. Of open verdicts, the furthest is the likeliest to be settled."""
    return abs(log(stop.judged.speedup or 1)) if stop.rounds else 0
