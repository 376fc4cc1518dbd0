"""The rounds that every search is made of.

A search is a lazy generator of requests. The runner stores each trial's row before it asks for the next, and
whatever the history already holds is not asked for again: that is all there is to resuming.
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import pandas as pd

from orchestrator.analysis.answers import CurvePoint
from orchestrator.analysis.scaling import scaling
from orchestrator.spec.point import Point

# Adding rounds until a verdict appears would bend the intervals, so the data are examined only after these many.
LOOKS = (3, 6, 12)
LAYOUT_SHARE, FINALISTS = 3, 2
"""A search for the best layout tries one in so many, and repeats so many."""


@dataclass(frozen=True)
class Request:
    point: Point
    repeat: int
    skip: str | None = None
    """If given, the trial is not run: it becomes a `skipped` row with this reason."""


class History(Protocol):
    def row(self, point: Point, repeat: int) -> Mapping[str, Any] | None:
        """The stored row of `trials.parquet`, from this run or an earlier one."""


def looks(repeats: int | None) -> int:
    """The `looks` column. Both searches stop repeating by the same rule."""
    return len(LOOKS) if repeats is None else 1


def has_layouts(points: Sequence[Point]) -> bool:
    def layout(point: Point) -> tuple[object, ...]:
        return point.tensor_parallel, point.options.get("shard_size"), point.options.get("activation_checkpointing")

    return len(set(map(layout, points))) > 1


def expected_trials(points: Sequence[Point], repeats: int | None, search: str) -> tuple[int, int]:
    """The fewest and the most trials of a new sweep in which nothing fails.

    For an adaptive search it is the usual range, which a noisy job can exceed.
    """
    fewest, most = (LOOKS[0], LOOKS[-1]) if repeats is None else (repeats, repeats)
    if search != "adaptive":
        return len(points) * fewest, len(points) * most
    if has_layouts(points):
        counts = Counter((point.workload, str(point.model_size), point.workers) for point in points).values()
        trials = sum(max(n // LAYOUT_SHARE, min(n, FINALISTS)) + min(n, FINALISTS) * (fewest - 1) for n in counts)
        return trials, trials
    batches = {point.batch_per_worker if point.scaling == "weak" else point.global_batch for point in points}
    values = max(len(batches), len({str(point.model_size) for point in points}), 1)
    # Along the axis searched, at least one value is repeated. Usually two or three are, and a few more run once.
    usual = len(points) * min(2 * fewest + 6, values * fewest) // values
    return len(points) * fewest // values, usual if repeats else max(usual, allowance(points))


def allowance(points: Sequence[Point]) -> int:
    """An adaptive search repeats open verdicts only within this many trials: under half a grid's, unless tiny."""
    return max(int(0.45 * len(points) * LOOKS[0]), min(len(points), 6) * LOOKS[-1])


class MemoryLimits:
    """The smallest batch that ran out of memory, among points that are otherwise the same."""

    def __init__(self) -> None:
        self._smallest: dict[str, int] = {}

    def record(self, point: Point) -> None:
        family = self._family(point)
        self._smallest[family] = min(point.batch_per_worker, self._smallest.get(family, point.batch_per_worker))

    def obstacle(self, point: Point) -> str | None:
        batch = self._smallest.get(self._family(point)) if self._smallest else None
        if batch is None or point.batch_per_worker <= batch:
            return None
        return f"A smaller batch, {batch} per worker, ran out of memory."

    @staticmethod
    def _family(point: Point) -> str:
        accumulation = 0 if point.auto_accumulation else point.grad_accumulation
        return replace(point, batch_per_worker=0, global_batch=0, grad_accumulation=accumulation).id


class CurveLog:
    """One curve's points, and their trials so far. Its rounds are numbered from 0 without a gap."""

    def __init__(self, points: Iterable[Point], history: History, limits: MemoryLimits, seed: int) -> None:
        self.points = sorted(points, key=lambda point: (point.workers, point.nodes))
        self.rows: dict[str, dict[int, Mapping[str, Any]]] = {point.id: {} for point in self.points}
        """By the point's id, then by round."""
        self.next_round = 0
        self._ended: set[str] = set()
        self._judged: dict[tuple[int, int | None], CurvePoint] | None = None
        self._history, self._limits, self._seed = history, limits, seed

    def catch_up(self) -> None:
        """Take in the rounds that the history already holds."""
        for repeat in itertools.count():
            if not sum(self._read(point, repeat) for point in self.points):
                return

    @property
    def trials(self) -> int:
        return sum(map(len, self.rows.values()))

    def live(self) -> list[Point]:
        """The points that may still be repeated. The first is the baseline."""
        return [point for point in self.points if point.id not in self._ended]

    def paired(self, point: Point, before: int | None = None) -> int:
        """In how many rounds a live point ran beside the baseline."""
        baseline = self.rows[self.live()[0].id]
        return sum(repeat in baseline and (before is None or repeat < before) for repeat in self.rows[point.id])

    def progress(self, before: int | None = None) -> int:
        return min((self.paired(point, before) for point in self.live()), default=0)

    def judged(self) -> dict[tuple[int, int | None], CurvePoint]:
        """What the analysis makes of the trials so far, by workers and nodes."""
        if self._judged is None:
            trials = pd.DataFrame([row for rounds in self.rows.values() for row in rounds.values()])
            self._judged = {(point.workers, point.nodes): point for curve in scaling(trials) for point in curve.points}
        return self._judged

    def has_open_verdict(self) -> bool:
        return any(self.judged()[point.workers, point.nodes].verdict == "inconclusive" for point in self.live()[1:])

    def measure(self, points: Sequence[Point], repeat: int, *, baseline_last: bool = False) -> Iterator[Request]:
        """One round of `points` and the baseline."""
        if not points:
            return
        baseline = self.live()[0]
        order = sorted({p.id: p for p in (baseline, *points)}.values(), key=lambda point: self.lot(repeat, point.id))
        if repeat == 0:  # A job that cannot run at all is best seen on the fewest workers.
            order.sort(key=lambda point: (point is baseline) == baseline_last)
        for point in order:
            if self._read(point, repeat):
                continue
            untried = not self.rows[point.id]
            yield Request(point, repeat, point.obstacle or (self._limits.obstacle(point) if untried else None))
            if not self._read(point, repeat):
                raise RuntimeError(f"Trial {point.id}-{repeat} must be stored before the next one is asked for.")

    def skip_again(self, points: Sequence[Point]) -> Iterator[Request]:
        """Resuming drops `skipped` rows. Those that still cannot run come back at no cost of a baseline's trial."""
        for point in points if self.next_round else ():
            if not self.rows[point.id] and (obstacle := point.obstacle or self._limits.obstacle(point)):
                yield Request(point, 0, obstacle)
                self._read(point, 0)

    def lot(self, repeat: int, name: str) -> bytes:
        """A place in a seeded shuffle, which neither resuming nor added points disturb."""
        return hashlib.sha256(f"{self._seed} {repeat} {name}".encode()).digest()

    def _read(self, point: Point, repeat: int) -> bool:
        row = self._history.row(point, repeat)
        if row is None:
            return False
        self.rows[point.id][repeat] = row
        self._judged = None
        self.next_round = max(self.next_round, repeat + 1)
        if row["status"] != "ok":
            self._ended.add(point.id)
        if row["status"] == "oom":
            self._limits.record(point)
        return True


def curves_of(points: Sequence[Point], history: History, seed: int) -> list[CurveLog]:
    by_curve: dict[str, list[Point]] = {}
    for point in points:
        by_curve.setdefault(point.curve_id, []).append(point)
    limits = MemoryLimits()
    curves = [CurveLog(members, history, limits, seed) for members in by_curve.values()]
    for curve in curves:
        curve.catch_up()
    return curves
