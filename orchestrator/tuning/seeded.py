"""Compares the final loss and weights of seeded runs. With nothing to compare, a change is unproved."""

import json
import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import numpy as np

from orchestrator.results.parquet import Row
from orchestrator.results.stored_notes import gist
from orchestrator.spec.note import Note

STEPS = 16
EPOCH_STEPS = 8
ROUNDING = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 5e-3, "bf16": 2e-2}
"""How far runs may end apart. In a short format, a weight's last bit flips a coarse rounding, and that grows."""
MOST_SELF_DISTANCE = 10
"""In units of the rounding. A job whose runs differ more from each other would hide a real change."""


class SeededCheck(NamedTuple):
    """What seeded runs showed about a candidate. It is `unproved` if there was nothing to compare."""

    verdict: Literal["proved", "unproved", "failed"]
    why: Note


PASSED = SeededCheck("proved", Note("tune.same_results"))
_NOTHING_TO_COMPARE = SeededCheck("unproved", Note("tune.nothing_to_compare"))


def worst_check(checks: Iterable[SeededCheck]) -> SeededCheck:
    """Return the first check that failed, or else the first that showed nothing, or else `PASSED`."""
    return max(checks, key=lambda check: ("proved", "unproved", "failed").index(check.verdict), default=PASSED)


def compared(ours: Row, theirs: Row, theirs_again: Callable[[], Row], precision: str) -> SeededCheck:
    """Check that a candidate's seeded run, `ours`, has the final loss and weights of the unchanged job's, `theirs`.

    If they differ by more than rounding, the job's own run is repeated, to learn how much it differs from itself.
    """
    if theirs["status"] != "ok":
        return SeededCheck("unproved", Note("tune.own_run_failed", error=gist(theirs["error"])))
    if ours["status"] != "ok":
        return SeededCheck("failed", failure(ours))
    if not _values(theirs).size:
        return _NOTHING_TO_COMPARE
    if check_finite(theirs) != PASSED:
        return SeededCheck("unproved", Note("tune.own_loss_not_finite"))

    rounding = ROUNDING.get(precision, ROUNDING["fp32"])
    from_theirs = distance(ours, theirs)
    if from_theirs <= rounding:
        return PASSED
    again = theirs_again()
    from_itself = distance(again, theirs) if again["status"] == "ok" else math.inf
    if from_itself > MOST_SELF_DISTANCE * rounding:
        return SeededCheck("unproved", Note("tune.not_repeatable"))
    if from_theirs <= 3 * from_itself:
        return PASSED
    return SeededCheck("failed", Note("tune.changes_results", loss=ours.get("loss"), own_loss=theirs.get("loss")))


def check_finite(row: Row) -> SeededCheck:
    """Check that the loss and weights are finite, which is all that can be asked of a change that may alter them."""
    if row["status"] != "ok":
        return SeededCheck("failed", failure(row))
    values = _values(row)
    if not values.size:
        return _NOTHING_TO_COMPARE
    if not np.isfinite(values).all():
        return SeededCheck("failed", Note("tune.loss_not_finite"))
    return PASSED


def distance(one: Row, other: Row) -> float:
    """Return how far apart two runs ended: the larger relative difference, of their last losses or of their weights."""
    ours = _weights(one)
    theirs = _weights(other)
    if len(ours) != len(theirs) or (one.get("loss") is None) != (other.get("loss") is None):
        return math.inf
    differences = [0.0]
    if other.get("loss") is not None:
        differences.append(abs(one["loss"] - other["loss"]) / max(abs(other["loss"]), 0.01))
    if len(theirs):
        # Not the largest difference: Adam turns rounding into whole steps where a gradient is near zero.
        upper_quartile = np.quantile(abs(ours - theirs), 0.75)
        typical_weight = np.median(abs(theirs)) + 1e-3
        differences.append(10 * upper_quartile / typical_weight)
    return float(np.nan_to_num(np.max(differences), nan=np.inf, posinf=np.inf))


def failure(row: Row) -> Note:
    """Return the reason for rejecting a candidate whose trial did not succeed."""
    return Note("tune.trial_failed", status=row["status"], error=gist(row["error"]))


def _weights(row: Row) -> np.ndarray:
    return np.array(json.loads(row.get("weights") or "[]"), dtype=float)


def _values(row: Row) -> np.ndarray:
    """Return the weights of a run and its loss, as far as it has them."""
    if row.get("loss") is None:
        return _weights(row)
    return np.append(_weights(row), row["loss"])
