"""What an experiment's trials show: how much faster the job is without a setting, and whether it is still that job."""

import json
import math
from collections.abc import Sequence

import numpy as np

from orchestrator.analysis.ratios import ALPHA, START_NOISE, Ratio, t_quantile
from orchestrator.results.parquet import Row
from orchestrator.tuning.screening import LEAST_NOISE
from orchestrator.tuning.seeded import ROUNDING

SAME_WORK_WITHIN = 0.1
"""Two windows see other batches, so where their sizes vary, the samples of a step differ a little."""
_UPDATE_TOLERANCE = 100
"""In units of the precision's rounding. An update is far smaller than its weight, whose last bit it inherits."""


def gain(reset: Sequence[Row], unchanged: Sequence[Row], sweeps_own: Sequence[Row], chances: int) -> Ratio:
    """Return the rate with the setting reset over the rate of the unchanged job in the same rounds.

    The noise is pooled over both arms and the sweep's own trials of the point, and is never taken to be very low. The
    interval holds over all the `chances` that luck has to pass for a gain: each suspect, after each round (Bonferroni).
    """
    groups = [np.log([row["samples_per_s"] for row in rows]) for rows in (reset, unchanged, sweeps_own) if rows]
    value = math.exp(groups[0].mean() - groups[1].mean())
    degrees_of_freedom = sum(len(group) - 1 for group in groups)
    if not degrees_of_freedom:
        return Ratio(value)
    squares = sum(((group - group.mean()) ** 2).sum() for group in groups)
    # After one round, all that is known of the noise may come from repeats within one start.
    least_noise = LEAST_NOISE if len(reset) > 1 else START_NOISE
    noise = max(least_noise, math.sqrt(squares / degrees_of_freedom))
    standard_error = noise * math.sqrt(1 / len(reset) + 1 / len(unchanged))
    factor = math.exp(min(t_quantile(degrees_of_freedom, ALPHA / chances) * standard_error, 100))
    return Ratio(value, value / factor, value * factor)


def does_the_same_work(ours: Row, theirs: Row) -> bool:
    """Return whether two trials' steps hold as many distinct samples and tokens, at the same precision."""

    def a_step(row: Row, rate: str) -> float:
        return float((row.get(rate) or 0) * row["step_time_s"] * (row.get("distinct_share") or 1))

    for rate in ("samples_per_s", "tokens_per_s"):
        if not math.isclose(a_step(ours, rate), a_step(theirs, rate), rel_tol=SAME_WORK_WITHIN):
            return False
    return bool(ours.get("precision") == theirs.get("precision"))


def trains_the_same(ours: Row, theirs: Row) -> bool:
    """Return whether the first steps of two seeded trials gave the same loss, and moved the weights alike.

    It is false if there is nothing to compare, or the job draws random numbers that no seed of ours reaches.
    """
    rounding = ROUNDING.get(theirs.get("precision") or "", ROUNDING["fp32"])
    comparisons = []
    if ours.get("loss") is not None and theirs.get("loss") is not None:
        comparisons.append(math.isclose(ours["loss"], theirs["loss"], rel_tol=rounding, abs_tol=rounding / 100))

    our_moves, their_moves = (np.array(json.loads(row.get("weights") or "[]"), dtype=float) for row in (ours, theirs))
    if len(our_moves) != len(their_moves):  # Frozen weights are not sampled, and had not moved.
        our_moves, their_moves = our_moves[our_moves != 0], their_moves[their_moves != 0]
    if len(our_moves) != len(their_moves):
        return False
    moved = (our_moves != 0) | (their_moves != 0)
    if moved.any():
        # Not the largest difference: Adam turns rounding into whole steps where a gradient is near zero.
        difference = np.quantile(abs(our_moves - their_moves)[moved], 0.75)
        usual_move = np.quantile(abs(their_moves[moved]), 0.75)
        comparisons.append(difference <= min(_UPDATE_TOLERANCE * rounding, 0.25) * usual_move)
    return bool(comparisons) and all(comparisons)
