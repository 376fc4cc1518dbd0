"""What got faster or slower between two runs, point by point."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr

from orchestrator.analysis.curves import numbers, split, start_numbers, succeeded, telling_failure, texts
from orchestrator.analysis.differences import Difference, environment_differences
from orchestrator.analysis.ratios import ALPHA, Ratio, t_quantile
from orchestrator.analysis.words import counted
from orchestrator.errors import InputError
from orchestrator.results.tables import Tables

_IDENTITY = {"model", "model_size", "scaling"}
"""Points that differ in these are different work. Any other setting may be the very change under test."""
_REHEARSED = ("basis", "link", "node_link")
_SAMPLES = {None, "samples", "images", "sequences", "frames"}


@dataclass(frozen=True)
class Timed:
    """One point of one run."""

    key: dict[str, Any]
    workers: int
    nodes: int | None
    status: str
    samples_per_s: float | None
    """The geometric mean of its repeats."""
    repeats: int
    log_variance: float
    unit: str | None
    failures: int = 0
    """Trials that gave no throughput, beside those that did."""
    point_id: str | None = None


@dataclass(frozen=True)
class Match:
    before: Timed
    after: Timed
    ratio: Ratio | None
    """Throughput after, over before. None unless both ran."""
    p_slower: float | None = None
    """One-sided, and None for single timings."""
    trips: bool = False

    @property
    def verdict(self) -> str:
        if self.ratio:
            return self.ratio.verdict
        return "broken" if self.before.repeats else "mended" if self.after.repeats else "not_run"


@dataclass(frozen=True)
class SlowerLine:
    """Seconds a step, with recurring work spread over its period."""

    workers: int
    file: str
    line: int
    code: str
    before_s: float
    after_s: float


@dataclass(frozen=True)
class Comparison:
    matches: tuple[Match, ...]
    only_before: tuple[Timed, ...]
    only_after: tuple[Timed, ...]
    differences: tuple[Difference, ...]
    fail_below: float | None
    warnings: tuple[str, ...]
    worker_noun: str
    slower_lines: tuple[SlowerLine, ...] = ()
    rehearsal: str | None = None
    """`before` or `after`, if that run alone was rehearsed."""

    def miss(self, match: Match) -> float | None:
        """The rehearsed step time over the real one, less 1."""
        if not (self.rehearsal and match.ratio):
            return None
        return match.ratio.value ** (1 if self.rehearsal == "before" else -1) - 1

    @property
    def tripped(self) -> bool:
        return any(match.trips for match in self.matches)


def compare(before: Tables, after: Tables, fail_below: float | None = None) -> Comparison:
    """The gate trips on a point that no longer runs, or whose ratio is below `fail_below` by more than chance."""
    if before.worker_noun != after.worker_noun:
        raise InputError(f"One table counts {before.worker_noun}s and the other {after.worker_noun}s. Give both alike.")
    old, new = _points(before.trials), _points(after.trials)
    shared, differences = _shared_settings(old, new)
    by_nodes = all(any(point.nodes for point in side) for side in (old, new))
    rehearsed = [any("basis" in point.key for point in side) for side in (old, new)]
    if rehearsal := {(True, False): "before", (False, True): "after"}.get((rehearsed[0], rehearsed[1])):
        # Each of its links stands beside the one real run, on the same nodes if there is a point to be had.
        shared = [name for name in shared if name not in _REHEARSED]
        spreads = [{(point.workers, point.nodes) for point in side if point.workers > 1} for side in (old, new)]
        by_nodes = by_nodes and bool(spreads[0] & spreads[1])
    olds, news = _by_place(old, shared, by_nodes), _by_place(new, shared, by_nodes)
    pairs: list[tuple[Timed | None, Timed | None]] = [(point, news.get(place)) for place, point in olds.items()]
    if rehearsal == "before":
        pairs = [(point, news.get(_place(point, shared, by_nodes))) for point in old]
    elif rehearsal == "after":
        pairs = [(olds.get(_place(point, shared, by_nodes)), point) for point in new]
    matches = [_match(first, second) for first, second in pairs if first and second]
    if not any(match.before.repeats or match.after.repeats for match in matches):
        raise InputError(
            f"No timed point is in both runs. The first has {_example(old, shared)}; the second has "
            f"{_example(new, shared)}. Run both with the same workers and model size, and the same batches or one each."
        )
    if fail_below is not None:
        if not any(match.before.repeats for match in matches):
            raise InputError("No matched point ran in the first run, so --fail-below has nothing to go by.")
        matches = _gate(matches, fail_below)
    matched = {id(point) for match in matches for point in (match.before, match.after)}
    only_before, only_after = (tuple(point for point in side if id(point) not in matched) for side in (old, new))
    warnings = [*dict.fromkeys(before.warnings + after.warnings), *_cautions(matches, only_before, fail_below)]
    warnings += _recurring_work(before, after, matches)
    differences += environment_differences(before.environment, after.environment)
    noun = before.worker_noun
    return Comparison(
        tuple(matches),
        only_before,
        only_after,
        tuple(differences),
        fail_below,
        tuple(warnings),
        noun,
        () if rehearsal else tuple(_slower_lines(before, after, matches)),
        rehearsal,
    )


def _recurring_work(before: Tables, after: Tables, matches: list[Match]) -> list[str]:
    """A warning for the point whose whole run departs most from its steady steps, if by a tenth."""
    old, new = (
        dict(zip(runs["point_id"], 1 + runs["recurring_s"] / runs["step_time_s"], strict=True))
        for runs in (before.whole_runs, after.whole_runs)
    )
    watched = [
        (old[match.before.point_id] / new[match.after.point_id], match.ratio.value, match.after.workers)
        for match in matches
        if match.ratio and old.get(match.before.point_id, 0) > 0 and new.get(match.after.point_id, 0) > 0
    ]
    apart, steady, workers = max(watched, key=lambda each: abs(math.log(each[0])), default=(1, 1, 1))
    if 1 / 1.1 < apart < 1.1:
        return []
    return [
        f"These ratios are of steady steps. With validation, checkpoints and pauses, the second run on "
        f"{counted(workers, after.worker_noun)} is at {steady * apart:.2f}x of the first, not {steady:.2f}x."
    ]


def _slower_lines(before: Tables, after: Tables, matches: list[Match]) -> Iterator[SlowerLine]:
    """For each point, the line that grew most, if by a tenth of a step. Lines go by their text, as edits move them."""
    for match in matches:
        old, new = (
            each.sites[each.sites["point_id"] == timed.point_id]
            for each, timed in ((before, match.before), (after, match.after))
        )
        if old.empty or new.empty:
            continue
        was, now = (own.groupby([own["file"], own["code"].str.strip()])["time_s"].sum() for own in (old, new))
        file, code = now.sub(was, fill_value=0).idxmax()
        before_s, after_s = float(was.get((file, code), 0)), float(now.get((file, code), 0))
        if after_s - before_s > 0.1 * was.sum():
            there = new[(new["file"] == file) & (new["code"].str.strip() == code)]
            line = int(there["line"].iloc[there["time_s"].argmax()])
            yield SlowerLine(match.after.workers, file, line, code, before_s, after_s)


def _points(trials: pd.DataFrame) -> list[Timed]:
    point_ids = texts(trials, "point_id")
    ok, rate, starts = succeeded(trials), numbers(trials, "samples_per_s"), start_numbers(trials)
    status, unit = texts(trials, "status"), texts(trials, "unit")
    points = []
    for curve in split(trials):
        for (workers, nodes), rows in zip(curve.points, curve.rows_by_point(), strict=True):
            good = rows[ok[rows]]
            if len(good):
                start = np.unique(starts[good], return_inverse=True)[1]  # Repeats in one start count once.
                logs = np.bincount(start, np.log(rate[good])) / np.bincount(start)
                mean, variance = float(f"{math.exp(logs.mean()):.12g}"), logs.var(ddof=1) if len(logs) > 1 else 0
                timed = Timed(curve.key, workers, nodes, "ok", mean, len(logs), float(variance), unit[good[0]])
                points.append(replace(timed, failures=len(rows) - len(good), point_id=point_ids[good[0]]))
            else:
                row = telling_failure(rows, status)
                worst = "failed" if row is None else status[row]
                points.append(Timed(curve.key, workers, nodes, worst, None, 0, 0.0, None))
    return points


def _shared_settings(old: list[Timed], new: list[Timed]) -> tuple[list[str], list[Difference]]:
    """The settings that points must agree in, and those that are constant in each run but differ between the two."""
    shared, differences = [], []
    for name in dict.fromkeys(name for point in old + new for name in point.key):
        first, second = ({point.key.get(name) for point in side} for side in (old, new))
        is_constant, is_known = len(first) == len(second) == 1, {None} not in (first, second)
        if not is_constant or (name in _IDENTITY and is_known):
            shared.append(name)
        elif first != second:
            differences.append(Difference(name, first.pop(), second.pop()))
    return shared, differences


def _by_place(points: list[Timed], shared: Collection[str], by_nodes: bool) -> dict[tuple[Any, ...], Timed]:
    """Against a table that gives no nodes, the placement on the fewest stands for its count of workers."""
    found: dict[tuple[Any, ...], Timed] = {}
    for point in points:
        found.setdefault(_place(point, shared, by_nodes), point)
    return found


def _place(point: Timed, shared: Collection[str], by_nodes: bool) -> tuple[Any, ...]:
    return (*map(point.key.get, shared), point.workers, point.nodes if by_nodes else None)


def _example(points: list[Timed], shared: Collection[str]) -> str:
    if not points:
        return "no trials"
    counts = ", ".join(map(str, sorted({point.workers for point in points})[:8]))
    settings = ", ".join(f"{name} {value}" for name, value in points[0].key.items() if name in shared)
    return f"{counts} workers" + (f" ({settings})" if settings else "")


def _match(before: Timed, after: Timed) -> Match:
    if before.samples_per_s is None or after.samples_per_s is None:
        return Match(before, after, None)
    if before.unit != after.unit and not {before.unit, after.unit} <= _SAMPLES:
        raise InputError(f"The first run counts {before.unit} and the second {after.unit}. Give both in one unit.")
    value = after.samples_per_s / before.samples_per_s
    if before.repeats == after.repeats == 1:
        return Match(before, after, Ratio(value))
    error, freedom = _standard_error(before, after)
    if error == 0:
        return Match(before, after, Ratio(value, value, value), float(value >= 1))
    reach = math.exp(min(t_quantile(freedom) * error, 100))
    return Match(
        before, after, Ratio(value, value / reach, value * reach), float(stdtr(freedom, math.log(value) / error))
    )


def _standard_error(before: Timed, after: Timed) -> tuple[float, int]:
    """Of the log ratio, with its degrees of freedom. Rounds of different runs share no drift, so nothing is paired."""
    n, m = before.repeats, after.repeats
    if n == m or min(n, m) == 1:
        pooled = ((n - 1) * before.log_variance + (m - 1) * after.log_variance) / (n + m - 2)
        return math.sqrt(pooled * (1 / n + 1 / m)), n + m - 2
    # Welch: pooling unequal counts would trust the longer run's noise for both.
    a, b = before.log_variance / n, after.log_variance / m
    share = a / (a + b) if a + b else 0.5
    return math.sqrt(a + b), max(1, round(1 / (share**2 / (n - 1) + (1 - share) ** 2 / (m - 1))))


def _gate(matches: list[Match], fail_below: float) -> list[Match]:
    """Holm's correction keeps the chance that any point of an unchanged job trips within ALPHA."""
    tested = sorted((match.p_slower, index) for index, match in enumerate(matches) if match.p_slower is not None)
    slower = set()
    for rank, (p, index) in enumerate(tested):
        if 2 * p > ALPHA / (len(tested) - rank):  # Both tails, as in the intervals: only a `slower` point trips.
            break
        slower.add(index)

    def trips(index: int, match: Match) -> bool:
        if match.ratio is None:
            return match.verdict == "broken"
        return match.ratio.value < fail_below and (match.p_slower is None or index in slower)

    return [replace(match, trips=trips(index, match)) for index, match in enumerate(matches)]


def _cautions(matches: list[Match], only_before: tuple[Timed, ...], fail_below: float | None) -> list[str]:
    cautions = []
    ratios = [match.ratio for match in matches if match.ratio]
    if any(ratio.low is None for ratio in ratios):
        cautions.append("Single timings: their ratios have no interval, and noise could change a close one.")
    if flaky := [match.after for match in matches if match.after.failures > match.before.failures]:
        cautions.append(
            f"More trials failed in the second run, at {counted(len(flaky), 'point')}: "
            f"{sum(point.failures for point in flaky)} of {sum(point.failures + point.repeats for point in flaky)}. "
            "The ratios are of those that ran."
        )
    if fail_below is not None and not any(match.trips for match in matches):
        if doubtful := sum(ratio.value < fail_below for ratio in ratios):
            cautions.append(
                f"{doubtful} of {len(ratios)} points read below {fail_below:g}, but noise could explain that. "
                "More repeats would settle it."
            )
        if only_before:
            cautions.append(
                f"The gate did not see {len(only_before)} of the first run's points: the second lacks them."
            )
    return cautions
