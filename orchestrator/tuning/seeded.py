"""Compares the ends of seeded runs. They can rule a change out, and must never pass one on no evidence."""

import json
import math
from collections.abc import Callable

import numpy as np

from orchestrator.results.parquet import Row
from orchestrator.results.stored_notes import gist
from orchestrator.spec.tuning import PROVED, Finding

STEPS, EPOCH_STEPS = 16, 8
ROUNDING = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 5e-3, "bf16": 2e-2}
"""How far runs may end apart. In a short format, a weight's last bit flips a coarse rounding, and that grows."""
MOST_SELF_DISTANCE = 10  # times the rounding. A job that differs more from itself would hide a real change.
_NOTHING = Finding("unproved", "the seeded run gave neither a loss nor weights to compare")


def compared(ours: Row, theirs: Row, theirs_again: Callable[[], Row], precision: str) -> Finding:
    """Compare a candidate's run with the job's own, which is repeated only if they differ by more than rounding."""
    if theirs["status"] != "ok":
        return Finding("unproved", f"the seeded run of the unchanged job failed: {gist(theirs['error'])}")
    if ours["status"] != "ok":
        return Finding("failed", failure(ours))
    if is_finite(theirs).verdict != "proved":
        return _NOTHING if not _values(theirs).size else Finding("unproved", "the job's own loss is not finite")
    rounding, apart = ROUNDING.get(precision, ROUNDING["fp32"]), distance(ours, theirs)
    if apart <= rounding:
        return PROVED
    again = theirs_again()
    from_itself = distance(again, theirs) if again["status"] == "ok" else math.inf
    if from_itself > MOST_SELF_DISTANCE * rounding:
        return Finding("unproved", "two seeded runs of the unchanged job differ too much to show a change")
    if apart <= 3 * from_itself:
        return PROVED
    losses = [row.get("loss") for row in (ours, theirs)]
    figures = f": loss {losses[0]:.6g} against {losses[1]:.6g}" if None not in losses and losses[0] != losses[1] else ""
    return Finding("failed", f"changes the results of a seeded run{figures}")


def is_finite(row: Row) -> Finding:
    """Make the one check that is left for a change which is allowed to alter the results."""
    if row["status"] != "ok":
        return Finding("failed", failure(row))
    if not (values := _values(row)).size:
        return _NOTHING
    return PROVED if np.isfinite(values).all() else Finding("failed", "the loss is no longer finite")


def distance(one: Row, other: Row) -> float:
    """Compare the last losses, and most weights: Adam turns rounding into whole steps where a gradient is near zero."""
    ours, theirs = _weights(one), _weights(other)
    if len(ours) != len(theirs) or (one.get("loss") is None) != (other.get("loss") is None):
        return math.inf
    found = [0.0]
    if other.get("loss") is not None:
        found.append(abs(one["loss"] - other["loss"]) / max(abs(other["loss"]), 0.01))
    if len(theirs):
        found.append(10 * np.quantile(abs(ours - theirs), 0.75) / (np.median(abs(theirs)) + 1e-3))
    return float(np.nan_to_num(np.max(found), nan=np.inf, posinf=np.inf))


def failure(row: Row) -> str:
    outcome = {"oom": "ran out of memory", "timeout": "hung", "skipped": "cannot run"}.get(row["status"], "crashed")
    return f"{outcome}: {gist(row['error'])}"


def _weights(row: Row) -> np.ndarray:
    return np.array(json.loads(row.get("weights") or "[]"), dtype=float)


def _values(row: Row) -> np.ndarray:
    return np.append(_weights(row), [] if row.get("loss") is None else row["loss"])
