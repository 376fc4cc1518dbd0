"""Finds when a run slowed down for good or for a while, and on which ranks and line.

The plain steps are put into bins, and the logarithm of each bin's time for a sample is split into level parts by binary
segmentation. Neighbours that differ little are joined again. A part that is slower than the one before is a slow-down.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from orchestrator.recording.joining import Joined
from orchestrator.recording.lines import Sampled, Work, growth
from orchestrator.recording.slow_ranks import stand_out
from orchestrator.spec.record import Slowdown

MOST_BINS = 400
LEAST_STEPS_IN_BIN = 4
LEAST_BINS = 4
LEAST_PART_S = 0.5
LEAST_CHANGE = math.log(1.15)
STANDARD_ERRORS = 5
LEAST_SHARE = 0.25
"""Ranks, or a line, are named if they have this share of the change."""


class Part(NamedTuple):
    steps: range
    level: float
    """The logarithm of its time for a sample."""
    step_s: float


def parts_of(joined: Joined) -> list[Part]:
    """Split a start into parts of level speed. There are none if it is too short to tell."""
    plain = np.flatnonzero(joined.plain)
    bin_count = min(MOST_BINS, len(plain) // LEAST_STEPS_IN_BIN)
    if bin_count < 2 * LEAST_BINS:
        return []
    edges = np.linspace(0, len(plain), bin_count + 1).astype(int)
    time_s = np.add.reduceat(joined.training_s[plain], edges[:-1])
    # A batch or a sequence that grows on a schedule makes steps longer, and training no slower.
    amounts = (joined.mean["tokens"], joined.samples, joined.steps)
    amount = next(amount for amount in amounts if amount[plain].all())
    levels = np.log(np.maximum(time_s, 1e-9) / np.add.reduceat(amount[plain], edges[:-1]))

    noise = 1.05 * np.median(np.abs(np.diff(levels)))  # For normal noise, this is its standard deviation.
    least_bins = max(LEAST_BINS, math.ceil(LEAST_PART_S / max(np.median(time_s), 1e-9)))
    cuts = _joined_again([0, *_cuts(levels, 0, bin_count, noise, least_bins), bin_count], levels)
    parts = []
    for first, last in pairwise(cuts):
        steps = plain[edges[first] : edges[last]]
        step_s = float(joined.training_s[steps].sum() / joined.steps[steps].sum())
        parts.append(Part(range(steps[0], steps[-1] + 1), float(np.median(levels[first:last])), step_s))
    return parts


def _cuts(levels: np.ndarray, first: int, last: int, noise: float, least_bins: int) -> list[int]:
    """Return where the mean of `levels[first:last]` changes by more than noise explains."""
    count = last - first
    if count < 2 * least_bins:
        return []
    before = np.arange(least_bins, count - least_bins + 1)
    sums = np.cumsum(levels[first:last] - levels[first:last].mean())[before - 1]
    scores = np.abs(sums) / np.sqrt(before * (count - before) / count)
    if scores.max() <= STANDARD_ERRORS * max(noise, 1e-3):
        return []
    cut = first + int(before[scores.argmax()])
    return [*_cuts(levels, first, cut, noise, least_bins), cut, *_cuts(levels, cut, last, noise, least_bins)]


def _joined_again(cuts: list[int], levels: np.ndarray) -> list[int]:
    """Remove the cut with the least change between the medians on its sides, until each that is left has enough."""
    while len(cuts) > 2:
        changes = np.abs(np.diff([np.median(levels[first:last]) for first, last in pairwise(cuts)]))
        if changes.min() >= LEAST_CHANGE:
            break
        del cuts[int(changes.argmin()) + 1]
    return cuts


def slowdowns(
    joined: Joined, parts: list[Part], sampled: Sampled, steps_before: int, began_at: float
) -> list[Slowdown]:
    """Return one start's slow-downs. `steps_before` were taken in earlier starts, and the run began at `began_at`."""
    found = []
    steps_until = steps_before + np.cumsum(joined.steps) - joined.steps
    for index, (before, after) in enumerate(pairwise(parts)):
        if after.level < before.level or after.step_s < before.step_s:
            continue
        recovered = next((part for part in parts[index + 2 :] if part.level < before.level + LEAST_CHANGE), None)
        first = after.steps.start
        last = recovered.steps.start if recovered else len(joined.steps)
        added_s = after.step_s - before.step_s
        slowdown = Slowdown(
            step=int(steps_until[first]),
            at_s=float(joined.time_of_day(joined.end_s[first - 1]) - began_at),
            until_step=int(steps_until[last]) if recovered else None,
            until_s=float(joined.time_of_day(joined.end_s[last - 1]) - began_at),
            before_s=before.step_s,
            after_s=after.step_s,
            lost_s=added_s * float(joined.steps[first:last].sum()),
            **_where(joined, sampled, sampled.parts[index], sampled.parts[index + 1], added_s),
        )
        found.append(slowdown)
    return found


def _where(
    joined: Joined, sampled: Sampled, before: dict[int, Work], after: dict[int, Work], added_s: float
) -> dict[str, Any]:
    """Return the ranks whose own work grew more than the others', and the line that grew most on the worst of them."""
    ranks = sorted(before.keys() & after.keys())
    if not ranks:
        return {}
    grown_s = {rank: after[rank].own_s - before[rank].own_s for rank in ranks}
    errors_s = {rank: math.hypot(before[rank].error_s, after[rank].error_s) for rank in ranks}
    culprits = list(stand_out(grown_s, errors_s, LEAST_SHARE * added_s))
    # Too few samples may single out no rank. The one that grew most still shows the line best.
    worst = max(ranks, key=grown_s.__getitem__)
    only_waits = grown_s[worst] < LEAST_SHARE * added_s
    lines = growth(before[worst].lines, after[worst].lines, with_waits=not culprits or only_waits)
    line = sampled.culprit(lines, LEAST_SHARE * added_s)
    nodes = tuple(sorted({joined.facts[rank]["node"] for rank in culprits}))
    return {"ranks": tuple(sorted(culprits)), "nodes": nodes, "kind": line and line[1], **sampled.located(line)}
