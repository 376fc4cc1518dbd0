"""Finds work that grows with the ranks, or that every rank repeats, and the line where it starts.

A line that loses time is set beside the baseline's. If it reads larger tensors, the lines that made them are followed
back to where the size first grew. If it runs more often, its callers are.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.diagnosis.profiled import ProfiledPoint
from orchestrator.spec.line_count import LineCount, Operand, Place
from orchestrator.spec.note import Note

_NEARLY = 0.75
"""A count has grown with the ranks if it has gone this much of the way from the baseline's to a multiple of it."""
_EXACTLY = 0.03
"""Without a gather, a size must be this close to such a multiple, since batches differ in size by chance."""


@dataclass(frozen=True)
class Growth:
    """A line at which work starts to grow."""

    start: Place
    what: Note
    lines: tuple[Place, ...]
    """The lines that lose time by it. None of them calls another."""
    repeated: bool
    """Whether all ranks do the very same work."""
    by_size: bool
    is_last: bool = True
    """Whether no later line starts growth in the same lines."""


class _Start(NamedTuple):
    place: Place
    name: str | None
    """The variable that has grown, if it is not the number of runs."""
    factor: float


def growths(profiled: ProfiledPoint, baseline: ProfiledPoint) -> list[Growth]:
    """Return the lines where growth starts, the last to run first: after that one, no rank has data of its own."""
    if profiled.point.workers <= baseline.point.workers or not baseline.counts:
        return []
    comparison = _Comparison(profiled, baseline)
    costly: dict[Place, list[tuple[Place, _Start]]] = defaultdict(list)
    for place, seconds in profiled.seconds_by_line.items():
        works = max(seconds, key=seconds.__getitem__) in ("compute", "input")
        if works and profiled.lost_s(place, baseline) > sum(seconds.values()) / 4:
            for start in comparison.starts(place, loads="input" in seconds):
                costly[start.place].append((place, start))
    order = list(profiled.counts)
    found: list[Growth] = []
    for first_grown in sorted(costly, key=order.index, reverse=True):
        growth = _growth(profiled, baseline, costly[first_grown])
        found.append(replace(growth, is_last=all(later.lines != growth.lines for later in found)))
    return found


def callers(profiled: ProfiledPoint, place: Place) -> list[Place]:
    """Return the lines through which a line was first reached, the nearest first."""
    chain: list[Place] = []
    count = profiled.counts.get(place)
    while count and count.caller and count.caller not in chain:
        chain.append(count.caller)
        count = profiled.counts.get(count.caller)
    return chain


def _growth(profiled: ProfiledPoint, baseline: ProfiledPoint, found: list[tuple[Place, _Start]]) -> Growth:
    places = {place for place, _ in found}
    lines = tuple(sorted(place for place in places if places.isdisjoint(callers(profiled, place))))
    worst, start = max(found, key=lambda pair: profiled.lost_s(pair[0], baseline))
    workers = baseline.point.workers
    if start.name is None:
        what = Note("sites.runs_more", factor=start.factor, workers=workers)
        return Growth(start.place, what, lines, repeated=False, by_size=False)
    repeated = profiled.counts[worst].repeated
    what = Note(
        "sites.grows",
        name=start.name,
        factor=start.factor,
        workers=workers,
        gathers=profiled.counts[start.place].gathers,
        used_at=None if worst == start.place else "{}:{}".format(*worst),
        repeated=repeated,
    )
    return Growth(start.place, what, lines, repeated, by_size=True)


class _Comparison:
    """Compares a point's counts with its baseline's."""

    def __init__(self, profiled: ProfiledPoint, baseline: ProfiledPoint) -> None:
        self._profiled = profiled
        self._counts = profiled.counts
        self._before = baseline.counts
        self._shrink = profiled.shrink(baseline)
        self._more_ranks = profiled.point.workers / baseline.point.workers

    def starts(self, place: Place, loads: bool) -> list[_Start]:
        """Return where the growth of a line's work starts. `loads` says that it works once for each sample."""
        count = self._counts.get(place)
        if count is None:
            return []
        by_size = {start.place: start for start in self._by_size(count)}
        return list(by_size.values()) or list(self._by_runs(count, self._shrink if loads else 1))

    def _by_size(self, count: LineCount) -> Iterator[_Start]:
        for operand in count.operands:
            factor = self._size_factor(count, operand)
            if factor is None or not self._has_grown(factor / self._shrink):
                continue
            for start in self._origins(_Start(operand.made_at or count.place, operand.name, factor), set()):
                if self._counts[start.place].gathers:
                    yield start._replace(factor=start.factor / self._shrink)
                elif any(abs(start.factor / self._more_ranks**power - 1) < _EXACTLY for power in (1, 2)):
                    yield start

    def _origins(self, made: _Start, seen: set[Place]) -> Iterator[_Start]:
        """Yield where a tensor's size first grew: at the line that made it, unless that was given it so."""
        count = self._counts.get(made.place)
        if count is None or made.place in seen:
            return
        seen.add(made.place)
        earlier = [] if count.gathers else [operand for operand in count.operands if self._came_grown(count, operand)]
        if not earlier:
            yield made
        for operand in earlier:
            factor = self._size_factor(count, operand)
            name = operand.name if factor else made.name
            yield from self._origins(_Start(operand.made_at or made.place, name, factor or made.factor), seen)

    def _came_grown(self, count: LineCount, operand: Operand) -> bool:
        maker = self._counts.get(operand.made_at) if operand.made_at else None
        if maker is None or maker is count:
            return False
        factor = self._size_factor(count, operand)
        if factor is None:  # The baseline took another branch, as it does around `if world_size > 1`.
            return maker.gathers or maker.place not in self._before
        return self._has_grown(factor / self._shrink)

    def _size_factor(self, count: LineCount, operand: Operand) -> float | None:
        before = self._before.get(count.place)
        sizes = {other.name: other.size for other in before.operands} if before else {}
        return operand.size / sizes[operand.name] if operand.name in sizes else None

    def _by_runs(self, count: LineCount, shrink: float) -> Iterator[_Start]:
        """Yield the outermost line that runs more often too. From the user's code it does not lead into a library."""
        start = None
        in_library = self._profiled.is_library(count.place[0])
        for place in (count.place, *callers(self._profiled, count.place)):
            if place not in self._before or place not in self._counts:
                break
            factor = self._counts[place].runs / (shrink * self._before[place].runs)
            if not self._has_grown(factor) or (self._profiled.is_library(place[0]) and not in_library):
                break
            start = _Start(place, None, factor)
        if start:
            yield start

    def _has_grown(self, factor: float) -> bool:
        return factor - 1 >= _NEARLY * (self._more_ranks - 1)
