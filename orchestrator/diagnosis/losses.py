"""The time that one point loses against perfect scaling, split by cause, with intervals."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from orchestrator.analysis.ratios import t_quantile
from orchestrator.diagnosis.windows import RUNGS, Ladder, low_median

FLOOR = 0.05
"""The share of the step below which a loss is not worth naming."""
_BORROWED_FREEDOM = 4
"""How much the noise of all windows counts beside a cause's own repeats, in degrees of freedom."""


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    high: float | None = None

    def exceeds(self, bound: float) -> bool:
        return self.low is not None and self.low > bound


@dataclass(frozen=True)
class Losses:
    """Seconds a step."""

    total: Estimate
    by_cause: dict[str, Estimate]
    named: tuple[str, ...]
    """The largest first."""
    likeliest: str
    """The largest loss, sure or not, leaving aside the lesser of `named`."""
    breakdown: dict[str, float]
    rungs: tuple[str, ...]
    """Those that could be set against the baseline."""
    late_rank: int | None
    """The index of a rank whose batches alone are slow."""


def parts(ladder: Ladder, step_s: float) -> dict[str, float]:
    """A baseline's own step. Its bottom rung is `compute`, whatever else that holds."""
    means = [float(rung.mean() * step_s / ladder.rungs["train"].mean()) for rung in ladder.rungs.values()]
    return dict(zip(_labels(list(ladder.rungs)), np.diff(means, prepend=0).tolist(), strict=True))


def losses(own: Ladder, base: Ladder, step_s: float, shrink: float, strong: bool, alone: bool) -> Losses | None:
    """`shrink` turns the baseline's step into the ideal one; `alone` says that the baseline is one worker.

    Every quantity is a weighted sum of the rungs of both ladders, so each has a value in every round.
    """
    _, own_rows, base_rows = np.intersect1d(own.rounds, base.rounds, return_indices=True)
    if not len(own_rows):
        return None
    shared = [name for name in own.rungs if name in base.rungs]
    # If only one of the two has its input taken away, its lower rungs have no counterpart.
    comparable = alone and ("replay" in own.rungs) == ("replay" in base.rungs)
    names = list(own.rungs) if comparable else shared
    columns = [own.rungs[name][own_rows] for name in names] + [base.rungs[name][base_rows] for name in shared]
    times = np.maximum(np.column_stack(columns), 1e-12) * step_s / own.rungs["train"][own_rows].mean()
    sums = _Sums(times, names, shared)

    unit = np.eye(times.shape[1])
    mine, theirs = _gaps(names, unit[: len(names)]), _gaps(shared, unit[len(names) :])
    lost = {label: weights - shrink * theirs.get(label, 0) for label, weights in mine.items()}
    whole = unit[len(names) - 1] - shrink * unit[-1]
    del lost["compute"]
    rest = whole - sum(lost.values())
    breakdown = {label: sums.value(weights) for label, weights in mine.items()}

    # Straggling that the baseline has too: its one worker is the straggler, and the others look faster than solo.
    if "straggler" in lost and sums.value(lost.get("contention", 0 * whole)) < -FLOOR * step_s:
        lost["straggler"], lost["contention"] = lost["straggler"] + lost["contention"], 0 * whole
    late_rank, late_s = _late_batches(own, step_s)
    input_s = sums.value(lost.get("input", 0 * whole))
    # Behind a shared lock one rank always goes last, which looks late in a short window. But then all ranks lose more.
    if "straggler" not in lost or not 0 < input_s < 2 * late_s:
        late_rank = None
    else:
        moved = lost["input"] * min(1.0, late_s / input_s)
        lost["input"], lost["straggler"] = lost["input"] - moved, lost["straggler"] + moved
        breakdown["input"] -= sums.value(moved)
        breakdown["straggler"] += sums.value(moved)

    by_cause = {label: sums.estimate(weights, scatter="borrow") for label, weights in lost.items()}
    label = _label_of_rest(names, strong)
    by_cause[label] = sums.estimate(rest, scatter="floor")
    if names[0] != "solo" and alone:  # The baseline stands in for solo.
        breakdown[label] = max(by_cause[label].value, 0)
        breakdown["compute"] -= breakdown[label]

    total = sums.estimate(whole)
    named = _named(by_cause, total, sums.estimate(whole - rest, scatter="borrow"), FLOOR * step_s)
    likeliest = max((name for name in by_cause if name not in named[1:]), key=lambda name: by_cause[name].value)
    if named[:1] == ("unexplained",) and likeliest != "unexplained":  # No part of it is sure, so it stays whole.
        weights = sum((lost | {label: rest})[name] for name in named[1:])
        by_cause = {name: by_cause[name] for name in named[1:]}
        by_cause["unexplained"] = sums.estimate(whole - weights)
    return Losses(total, by_cause, named, likeliest, breakdown, tuple(names), late_rank)


def _named(by_cause: dict[str, Estimate], total: Estimate, within: Estimate, floor_s: float) -> tuple[str, ...]:
    """`within` is the part of `total` that shows between windows of one trial, free of the noise between trials."""
    if total.value <= floor_s:
        return ()
    named = [name for name, loss in by_cause.items() if loss.exceeds(0) and loss.value > floor_s]
    margin_s = floor_s / 2  # Every job loses a little, so a loss must be surely more than that.
    if not total.exceeds(margin_s):
        named = [name for name in named if by_cause[name].exceeds(margin_s)]
        named = [name for name in named if name == "small_batch" or within.exceeds(margin_s)]
    named.sort(key=lambda name: -by_cause[name].value)
    placed = [name for name in named if name != "unexplained"]
    # Chance differences between trials land in `unexplained`, so it needs the surest loss.
    if not total.exceeds(floor_s):
        return tuple(placed)
    unplaced_s = total.value - sum(by_cause[name].value for name in placed)
    if not placed or unplaced_s > 2 * by_cause[placed[0]].value:
        return ("unexplained", *placed)
    return tuple(named)


class _Sums:
    """Weighted sums of the columns of `times`, whose rows are rounds: first a point's rungs, then its baseline's."""

    def __init__(self, times: np.ndarray, own: list[str], base: list[str]) -> None:
        self._means, self._rounds = times.mean(axis=0), len(times)
        logs = np.log(times / self._means)
        self._steady = times / np.exp(logs.mean(axis=1, keepdims=True))  # with each round's drift taken out
        squares, self._freedom = 0.0, 0
        for start, names in ((0, own), (len(own), base)):
            # `slowest` comes from the same window as `median`, so it says nothing more of the noise.
            block = logs[:, [start + index for index, name in enumerate(names) if name != "slowest"]]
            residuals = block - block.mean(axis=0) - block.mean(axis=1, keepdims=True) + block.mean()
            squares += float((residuals**2).sum())
            self._freedom += (block.shape[0] - 1) * (block.shape[1] - 1)
        self._window_variance = squares / max(self._freedom, 1)

    def value(self, weights: np.ndarray) -> float:
        return float(self._means @ weights)

    def estimate(self, weights: np.ndarray, scatter: Literal["ignore", "borrow", "floor"] = "ignore") -> Estimate:
        """Three repeats say little of their own spread, so a gap between windows of one trial may borrow from how
        much all the windows scatter (a moderated t). Trials differ by more: between them it is only a floor."""
        value, freedom = self.value(weights), self._rounds - 1
        if freedom < 1:
            return Estimate(value)
        variance = float((self._steady @ weights).var(ddof=1))
        expected = self._window_variance * float(((self._means * weights) ** 2).sum())
        extra = max(0, min(_BORROWED_FREEDOM, self._freedom - freedom))
        if scatter == "borrow":
            variance, freedom = (freedom * variance + extra * expected) / (freedom + extra), freedom + extra
        elif scatter == "floor" and expected > 0:
            variance = max(variance, expected)
            freedom += int(extra * expected / variance / 2)
        reach = t_quantile(freedom) * math.sqrt(variance / self._rounds)
        return Estimate(value, value - reach, value + reach)


def _labels(rungs: list[str]) -> list[str]:
    top = "input" if "replay" in rungs else "communication"
    return ["compute", *(top if name == "train" else RUNGS[name] for name in rungs[1:])]


def _gaps(rungs: list[str], columns: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(_labels(rungs), [columns[0], *(upper - lower for lower, upper in pairwise(columns))], strict=True))


def _label_of_rest(rungs: list[str], strong: bool) -> str:
    """What to call the gap between the bottom rung and the baseline's."""
    if rungs[0] == "solo":
        return "small_batch" if strong else "unexplained"
    return "unexplained" if strong or "replay" not in rungs else RUNGS[rungs[0]]


def _late_batches(ladder: Ladder, step_s: float) -> tuple[int | None, float]:
    """A rank that real data slows more than the others in every trial, and by how much."""
    input_s = ladder.input_by_rank()
    if input_s is None:
        return None, 0.0
    rank = int(input_s.mean(axis=0).argmax())
    late_s = input_s[:, rank] - low_median(input_s)
    waits = ladder.by_rank("apart", "wait_s").mean(axis=0)
    contradicted = waits[rank] - low_median(waits) < late_s.mean() / 2  # Unknown waits contradict nothing.
    return (None, 0.0) if contradicted or late_s.min() <= FLOOR * step_s else (rank, float(late_s.mean()))
