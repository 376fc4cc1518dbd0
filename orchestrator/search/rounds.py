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

from orchestrator.analysis.answers import MIN_EFFICIENCY, Curve, CurvePoint
from orchestrator.analysis.curves import split
from orchestrator.analysis.scaling import judge
from orchestrator.analysis.settled import is_settled
from orchestrator.analysis.stored_profile import StoredProfile, priced_alike
from orchestrator.analysis.whole_run import with_whole_run
from orchestrator.spec.point import Point

# Adding rounds until a verdict appears would bend the intervals, so the data are examined only after these many.
LOOKS = (3, 6, 12)
LAYOUT_SHARE = 3
"""A search for the best layout times one layout in this many."""
FINALISTS = 2
"""How many of the fastest layouts that search repeats."""


@dataclass(frozen=True)
class Request:
    """A trial that a search asks for."""

    point: Point
    repeat: int
    skip: str | None = None
    """If given, the trial is not run: it becomes a `skipped` row with this reason."""


class History(Protocol):
    """What is stored so far, from this run or an earlier one."""

    def row(self, point: Point, repeat: int) -> Mapping[str, Any] | None:
        """Return a trial's row of `trials.parquet`."""

    def profile(self, point: Point) -> Mapping[str, Any] | None:
        """Return a point's row of `whole_run.parquet`."""


def judged_curves(rows: Iterable[Mapping[str, Any]], points: Iterable[Point], history: History) -> list[Curve]:
    """Return the curves of these trial rows, with the speed-ups and verdicts that the report would compute.

    Where `history` has a point's profile, they are those of the whole run.
    """
    profiles = {}
    for point in points:
        row = history.profile(point)
        if row:
            profiles[point.id] = StoredProfile.from_row(row)
    trials = pd.DataFrame(list(rows))
    curve_rows = split(trials)
    steady = judge(trials, curve_rows, MIN_EFFICIENCY)
    return with_whole_run(trials, priced_alike(profiles, steady), curve_rows, steady, MIN_EFFICIENCY)


def judged(rows: Iterable[Mapping[str, Any]], points: Iterable[Point], history: History) -> dict[str, CurvePoint]:
    """Return the points of `judged_curves`, by id."""
    by_id: dict[str, CurvePoint] = {}
    for curve in judged_curves(rows, points, history):
        by_id |= {str(point.point_id): point for point in curve.points}
    return by_id


def looks(repeats: int | None) -> int:
    """Return how many times a search may test the trials for a verdict: 1 if `repeats` is fixed, else `len(LOOKS)`."""
    return len(LOOKS) if repeats is None else 1


def has_layouts(points: Sequence[Point]) -> bool:
    """Return whether the points differ in how the model is split, sharded or checkpointed."""

    def layout(point: Point) -> tuple[object, ...]:
        return point.tensor_parallel, point.options.get("shard_size"), point.options.get("activation_checkpointing")

    return len(set(map(layout, points))) > 1


def expected_trials(points: Sequence[Point], repeats: int | None, search: str) -> tuple[int, int]:
    """Return the fewest and the most trials of a new sweep in which nothing fails.

    For an adaptive search it is the usual range, which a noisy job can exceed.
    """
    fewest_rounds = repeats or LOOKS[0]
    most_rounds = repeats or LOOKS[-1]
    if search != "adaptive":
        return len(points) * fewest_rounds, len(points) * most_rounds
    if has_layouts(points):
        trials = _layout_trials(points, fewest_rounds)
        return trials, trials

    batches = {point.batch_per_worker if point.scaling == "weak" else point.global_batch for point in points}
    sizes = {str(point.model_size) for point in points}
    axis_values = max(len(batches), len(sizes), 1)
    # Along the axis searched, at least one value is repeated. Usually two or three are, and a few more run once.
    fewest = len(points) * fewest_rounds // axis_values
    usual = len(points) * min(2 * fewest_rounds + 6, axis_values * fewest_rounds) // axis_values
    if repeats:
        return fewest, usual
    return fewest, max(usual, allowance(points))


def _layout_trials(points: Sequence[Point], rounds: int) -> int:
    trials = 0
    for layouts in Counter((point.workload, str(point.model_size), point.workers) for point in points).values():
        finalists = min(layouts, FINALISTS)
        trials += max(layouts // LAYOUT_SHARE, finalists) + finalists * (rounds - 1)
    return trials


def allowance(points: Sequence[Point]) -> int:
    """Return the number of trials past which an adaptive search stops repeating inconclusive points.

    It is 45% of the trials of a three-round grid, but at least enough for twelve rounds of up to six points.
    """
    return max(int(0.45 * len(points) * LOOKS[0]), min(len(points), 6) * LOOKS[-1])


class MemoryLimits:
    """Remembers the smallest batch that ran out of memory, among points that are otherwise the same."""

    def __init__(self) -> None:
        self._smallest: dict[str, int] = {}

    def record(self, point: Point) -> None:
        family = self._family(point)
        self._smallest[family] = min(point.batch_per_worker, self._smallest.get(family, point.batch_per_worker))

    def obstacle(self, point: Point) -> str | None:
        """Return a reason to skip the point if it ran out of memory with a smaller batch, and otherwise None."""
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
        self.has_neighbours = False
        """Whether the sweep has this curve at another batch or model size too, and so asks for a break-even."""
        self._ended: set[str] = set()
        self._judged: dict[str, CurvePoint] | None = None
        self._history = history
        self._limits = limits
        self._seed = seed

    def catch_up(self) -> None:
        """Load this curve's stored trials from the history, up to the first round that has none."""
        for repeat in itertools.count():
            stored = [self._read(point, repeat) for point in self.points]
            if not any(stored):
                return

    @property
    def trials(self) -> int:
        return sum(map(len, self.rows.values()))

    def live(self) -> list[Point]:
        """Return the points that have no failed or skipped trial, and so may be repeated. The first is the baseline."""
        return [point for point in self.points if point.id not in self._ended]

    def paired(self, point: Point, before: int | None = None) -> int:
        """Count the rounds in which both the point and the baseline ran. With `before`, count only earlier rounds."""
        rounds = self.rows[point.id].keys() & self.rows[self.live()[0].id].keys()
        return sum(before is None or repeat < before for repeat in rounds)

    def progress(self, before: int | None = None) -> int:
        """Return the fewest rounds that any point of `live()` has run together with the baseline."""
        return min((self.paired(point, before) for point in self.live()), default=0)

    def judged(self, point: Point) -> CurvePoint:
        """Return the verdict that the report would show on a point, from the trials so far."""
        return self._verdicts()[point.id]

    def is_worth_repeating(self, points: Sequence[Point]) -> bool:
        """Return whether more rounds could settle an open verdict of these points, and the answer still needs that.

        A break-even needs to know on which side of 1 a speed-up lies. The choice of workers often does not.
        """
        if not any(self.judged(point).worth_repeating for point in points):
            return False
        return self.has_neighbours or not is_settled(self._verdicts().values(), MIN_EFFICIENCY)

    def measure(self, points: Sequence[Point], repeat: int, *, baseline_last: bool = False) -> Iterator[Request]:
        """Yield a request for each of `points` and the baseline in round `repeat`, shuffled, unless it is stored.

        In round 0 the baseline goes first, or last with `baseline_last`.
        """
        if not points:
            return
        baseline = self.live()[0]
        distinct = {point.id: point for point in (baseline, *points)}
        order = sorted(distinct.values(), key=lambda point: self.lot(repeat, point.id))
        if repeat == 0:  # A job that cannot run at all is best seen on the fewest workers.
            others = [point for point in order if point.id != baseline.id]
            order = [*others, baseline] if baseline_last else [baseline, *others]
        for point in order:
            if self._read(point, repeat):
                continue
            yield Request(point, repeat, self._obstacle(point))
            if not self._read(point, repeat):
                raise RuntimeError(f"Trial {point.id}-{repeat} must be stored before the next one is asked for.")

    def skip_again(self, points: Sequence[Point]) -> Iterator[Request]:
        """Yield a skip request for each of `points` that has no row and cannot run, if the curve has begun.

        Resuming drops `skipped` rows. This restores them without running the baseline again.
        """
        if not self.next_round:
            return
        for point in points:
            obstacle = self._obstacle(point)
            if obstacle and not self.rows[point.id]:
                yield Request(point, 0, obstacle)
                self._read(point, 0)

    def lot(self, repeat: int, name: str) -> bytes:
        """Return a pseudo-random sort key for `name` in round `repeat`.

        It depends only on those and the seed, so resuming or adding points leaves the order as it was.
        """
        return hashlib.sha256(f"{self._seed} {repeat} {name}".encode()).digest()

    def _verdicts(self) -> dict[str, CurvePoint]:
        if self._judged is None:
            rows = itertools.chain.from_iterable(rounds.values() for rounds in self.rows.values())
            self._judged = judged(rows, self.points, self._history)
        return self._judged

    def _obstacle(self, point: Point) -> str | None:
        """Return why a point cannot run, or None. A smaller batch's `oom` rules out only a point that has not run."""
        if point.obstacle or self.rows[point.id]:
            return point.obstacle
        return self._limits.obstacle(point)

    def _read(self, point: Point, repeat: int) -> bool:
        """Take in a trial's row from the history, and return whether there is one."""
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
    """Group the points into curves, each with the trials that the history holds."""
    by_curve: dict[str, list[Point]] = {}
    for point in points:
        by_curve.setdefault(point.curve_id, []).append(point)
    limits = MemoryLimits()
    curves = [CurveLog(members, history, limits, seed) for members in by_curve.values()]
    families = Counter(map(_without_sizes, curves))
    for curve in curves:
        curve.has_neighbours = families[_without_sizes(curve)] > 1
        curve.catch_up()
    return curves


def _without_sizes(curve: CurveLog) -> str:
    """Return an id that curves share if they differ only in their batch and model size."""
    baseline = curve.points[0]
    accumulation = 0 if baseline.auto_accumulation else baseline.grad_accumulation
    return replace(
        baseline, batch_per_worker=0, global_batch=0, grad_accumulation=accumulation, model_size=None
    ).curve_id
