"""Splits the time that a point's steady step loses against perfect scaling by cause, with intervals.

A cause's loss is its gap in the point's ladder, less the same gap in the baseline's, scaled to the point's share of
the work. Each loss is thus a contrast of the two ladders' rungs, and the losses add up to the whole.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from orchestrator.diagnosis.contrasts import Contrasts, Seconds
from orchestrator.diagnosis.windows import RUNGS, Ladder, low_median

FLOOR = 0.05
"""The share of the step below which a loss is not worth naming."""


@dataclass(frozen=True)
class Losses:
    """The seconds that one point's step loses against perfect scaling, in total and by cause."""

    total: Seconds
    by_cause: dict[str, Seconds]
    significant: tuple[str, ...]
    """The causes that are large and sure enough to name, the largest first."""
    likeliest: str
    """The cause with the largest loss, significant or not, leaving out all of `significant` but the first."""
    breakdown: dict[str, float]
    """The point's own step, by cause."""
    rungs: tuple[str, ...]
    """The names in `RUNGS` that could be compared with the baseline."""
    late_rank: int | None
    """The index of a rank whose batches alone are slow."""


class Reference(NamedTuple):
    """The baseline that a point is set against."""

    ladder: Ladder
    shrink: float
    """The factor that turns the baseline's step into the point's ideal one."""
    strong: bool
    """Whether each worker's batch shrinks as workers are added."""
    one_worker: bool
    more_threads: bool = False
    """Whether each of its workers kept more cores busy than one of the point's has threads."""


@dataclass
class _Split:
    """A point's losses as weights for `Contrasts`, so that time can be moved between causes before it is estimated."""

    contrasts: Contrasts
    rungs: list[str]
    total: np.ndarray
    between_rungs: dict[str, np.ndarray]
    """By cause: the losses that show between windows of one trial."""
    rest: np.ndarray
    """The loss of the bottom rung, which shows only between trials."""
    breakdown: dict[str, float]

    def seconds(self, cause: str) -> float:
        return self.contrasts.value(self.between_rungs[cause]) if cause in self.between_rungs else 0.0


def breakdown(ladder: Ladder, step_s: float) -> dict[str, float]:
    """Split `step_s` into seconds by cause, from the gaps between the ladder's step times, with no baseline.

    The lowest step time counts as `compute`, whatever else it holds.
    """
    scale = step_s / ladder.rungs["train"].mean()
    heights = [float(rung.mean() * scale) for rung in ladder.rungs.values()]
    gaps = np.diff(heights, prepend=0).tolist()
    return dict(zip(_causes_of(list(ladder.rungs)), gaps, strict=True))


def losses(ladder: Ladder, reference: Reference, step_s: float) -> Losses | None:
    """Return the seconds that a step loses against perfect scaling, by cause, and which causes are significant.

    Return None if the point and its baseline never ran in the same round.
    """
    split = _split(ladder, reference, step_s)
    if split is None:
        return None
    _fold_shared_straggling(split, step_s)
    late_rank = _move_late_batches(split, ladder, step_s)

    contrasts = split.contrasts
    by_cause = {cause: contrasts.estimate(weights, "borrow") for cause, weights in split.between_rungs.items()}
    rest_cause = "fewer_threads" if reference.more_threads else _cause_of_rest(split.rungs, reference.strong)
    by_cause[rest_cause] = contrasts.estimate(split.rest, "floor")
    if split.rungs[0] != "solo" and reference.one_worker:  # The baseline stands in for solo.
        split.breakdown[rest_cause] = max(by_cause[rest_cause].value, 0)
        split.breakdown["compute"] -= split.breakdown[rest_cause]

    total = contrasts.estimate(split.total)
    within_trials = contrasts.estimate(split.total - split.rest, "borrow")
    significant = _significant(by_cause, total, within_trials, FLOOR * step_s)
    likeliest = _likeliest(by_cause, significant)
    if significant[:1] == ("unexplained",) and likeliest != "unexplained":
        by_cause = _with_unsure_pooled(split, rest_cause, by_cause, significant[1:])
    return Losses(total, by_cause, significant, likeliest, split.breakdown, tuple(split.rungs), late_rank)


def _split(ladder: Ladder, reference: Reference, step_s: float) -> _Split | None:
    """Express each cause's loss as weights on the point's and the baseline's rungs. None if they share no round."""
    baseline_rungs = [name for name in ladder.rungs if name in reference.ladder.rungs]
    # If only one of the two has its input taken away, its lower rungs have no counterpart.
    comparable = reference.one_worker and ("replay" in ladder.rungs) == ("replay" in reference.ladder.rungs)
    rungs = list(ladder.rungs) if comparable else baseline_rungs
    contrasts = _paired(ladder, rungs, reference.ladder, baseline_rungs, step_s)
    if contrasts is None:
        return None

    picks = np.eye(len(rungs) + len(baseline_rungs))  # Each row is the contrast that picks out one rung.
    gaps = _gaps(rungs, picks[: len(rungs)])
    baseline_gaps = _gaps(baseline_rungs, picks[len(rungs) :])
    between_rungs = {cause: gap - reference.shrink * baseline_gaps.get(cause, 0) for cause, gap in gaps.items()}
    del between_rungs["compute"]
    total = picks[len(rungs) - 1] - reference.shrink * picks[-1]
    parts = {cause: contrasts.value(gap) for cause, gap in gaps.items()}
    return _Split(contrasts, rungs, total, between_rungs, total - sum(between_rungs.values()), parts)


def _paired(
    ladder: Ladder, rungs: list[str], baseline: Ladder, baseline_rungs: list[str], step_s: float
) -> Contrasts | None:
    """Return `Contrasts` over the rounds that both ladders ran in, or None if there are none.

    All times are scaled so that the point's full step averages `step_s`.
    """
    _, rows, baseline_rows = np.intersect1d(ladder.rounds, baseline.rounds, return_indices=True)
    if not len(rows):
        return None
    columns = [ladder.rungs[name][rows] for name in rungs]
    columns += [baseline.rungs[name][baseline_rows] for name in baseline_rungs]
    times = np.maximum(np.column_stack(columns), 1e-12) * step_s / ladder.rungs["train"][rows].mean()
    return Contrasts(times, rungs, baseline_rungs)


def _fold_shared_straggling(split: _Split, step_s: float) -> None:
    """Move a clearly negative `contention` loss into `straggler`, which cancels straggling that the baseline has too.

    The baseline's one worker is then the straggler, and the point's other ranks look faster than solo.
    """
    lost = split.between_rungs
    if "straggler" in lost and split.seconds("contention") < -FLOOR * step_s:
        lost["straggler"] = lost["straggler"] + lost["contention"]
        lost["contention"] = np.zeros_like(split.total)


def _move_late_batches(split: _Split, ladder: Ladder, step_s: float) -> int | None:
    """Count data loading that is slow on one rank alone as straggling, and return that rank's index."""
    late = _late_batches(ladder, step_s)
    lost = split.between_rungs
    input_s = split.seconds("input")
    # Behind a shared lock one rank always goes last, which looks late in a short window. But then all ranks lose more.
    if late is None or "straggler" not in lost or not 0 < input_s < 2 * late.seconds:
        return None
    moved = lost["input"] * min(1.0, late.seconds / input_s)
    lost["input"] = lost["input"] - moved
    lost["straggler"] = lost["straggler"] + moved
    split.breakdown["input"] -= split.contrasts.value(moved)
    split.breakdown["straggler"] += split.contrasts.value(moved)
    return late.rank


class _LateRank(NamedTuple):
    rank: int
    seconds: float


def _late_batches(ladder: Ladder, step_s: float) -> _LateRank | None:
    """Return the rank that real data slows more than the others in every trial, if there is one."""
    input_s = ladder.input_by_rank()
    if input_s is None:
        return None
    rank = int(input_s.mean(axis=0).argmax())
    late_s = input_s[:, rank] - low_median(input_s)
    waits = ladder.by_rank("apart", "wait_s").mean(axis=0)
    contradicted = waits[rank] - low_median(waits) < late_s.mean() / 2  # Unknown waits contradict nothing.
    if contradicted or late_s.min() <= FLOOR * step_s:
        return None
    return _LateRank(rank, float(late_s.mean()))


def _significant(by_cause: dict[str, Seconds], total: Seconds, within: Seconds, floor_s: float) -> tuple[str, ...]:
    """Return the causes to name, the largest first.

    `within` is the part of `total` that shows between windows of one trial, free of the noise between trials.
    """
    if total.value <= floor_s:
        return ()
    named = _large_and_sure(by_cause, total, within, floor_s)
    placed = [cause for cause in named if cause != "unexplained"]
    # Chance differences between trials land in `unexplained`, so it needs the surest loss.
    if not total.surely_exceeds(floor_s):
        return tuple(placed)
    unplaced_s = total.value - sum(by_cause[cause].value for cause in placed)
    if not placed or unplaced_s > 2 * by_cause[placed[0]].value:
        return ("unexplained", *placed)
    return tuple(named)


def _large_and_sure(by_cause: dict[str, Seconds], total: Seconds, within: Seconds, floor_s: float) -> list[str]:
    """Return the causes that lose over `floor_s` with an interval above 0, the largest first.

    If the total is not surely over half of `floor_s`, the cause must be, and so must `within` unless the cause is
    `small_batch`.
    """
    named = [cause for cause, loss in by_cause.items() if loss.surely_exceeds(0) and loss.value > floor_s]
    margin_s = floor_s / 2  # Every job loses a little, so a loss must be surely more than that.
    if not total.surely_exceeds(margin_s):
        named = [cause for cause in named if by_cause[cause].surely_exceeds(margin_s)]
        named = [cause for cause in named if cause == "small_batch" or within.surely_exceeds(margin_s)]
    return sorted(named, key=lambda cause: -by_cause[cause].value)


def _likeliest(by_cause: dict[str, Seconds], significant: tuple[str, ...]) -> str:
    candidates = [cause for cause in by_cause if cause not in significant[1:]]
    return max(candidates, key=lambda cause: by_cause[cause].value)


def _with_unsure_pooled(
    split: _Split, rest_cause: str, by_cause: dict[str, Seconds], sure: tuple[str, ...]
) -> dict[str, Seconds]:
    """Return the losses of the `sure` causes, with all the others summed as `unexplained`.

    That sum is significant, though no part of it is.
    """
    weights = split.between_rungs | {rest_cause: split.rest}
    unsure = split.total - sum(weights[cause] for cause in sure)
    return {cause: by_cause[cause] for cause in sure} | {"unexplained": split.contrasts.estimate(unsure)}


def _causes_of(rungs: list[str]) -> list[str]:
    """Return the cause that each rung adds, given which other rungs there are."""
    causes = RUNGS if "replay" in rungs else RUNGS | {"train": "communication"}
    return ["compute", *(causes[name] for name in rungs[1:])]


def _gaps(rungs: list[str], picks: np.ndarray) -> dict[str, np.ndarray]:
    """Return, by cause, the contrast between each rung and the one below."""
    gaps = [picks[0], *(upper - lower for lower, upper in pairwise(picks))]
    return dict(zip(_causes_of(rungs), gaps, strict=True))


def _cause_of_rest(rungs: list[str], strong: bool) -> str:
    """Return the cause of the gap between the point's bottom rung and the baseline's."""
    if rungs[0] == "solo":
        return "small_batch" if strong else "unexplained"
    if strong or "replay" not in rungs:
        return "unexplained"
    return RUNGS[rungs[0]]
