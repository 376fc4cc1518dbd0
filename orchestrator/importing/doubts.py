"""Finds what the figures call into question: a warm-up, a rate that may be each GPU's, or columns that disagree."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from orchestrator.importing.grouping import groups, held_batch
from orchestrator.importing.records import BATCHES, Records
from orchestrator.results import schema
from orchestrator.spec.note import Note

_TOO_GOOD = 1.2
"""An efficiency over this is more likely a misreading than real."""
_FLAT = 1.05
"""A speed-up within this factor of 1 is neither a gain nor a loss."""
_DIFFERENT = 1.15
"""Two columns disagree if their speed-ups differ by more than this factor."""

_MEASURED = {column.name for column in schema.MEASUREMENTS} - schema.OBSERVED
_NO_SETTINGS = _MEASURED | {"workers", "nodes", "batch_per_worker", "global_batch", "grad_accumulation"}


class SpeedupGap(NamedTuple):
    """The worker count at which the speed-ups from two columns of timings differ most, and both speed-ups."""

    workers: float
    speedup: float
    other_speedup: float
    opposed: bool
    """Whether one is a gain and the other a loss."""


def without_warm_up(records: Records, settings: pd.DataFrame, notes: list[Note]) -> Records:
    """Drop the slow timings at the start of each run, where the rows are a run's steps or epochs in order."""
    if not records.in_turn:
        return records
    table = records.table
    run = groups(settings, table[["workers", "nodes", *BATCHES]])
    cold_rows = []
    for _, rates in table["rate"].dropna().groupby(run):
        cold_rows += _warm_up_rows(rates)
    if cold_rows:
        notes.append(Note("timings.warm_up", left_out=len(cold_rows), total=len(table)))
    return replace(records, table=table.drop(index=cold_rows))


def _warm_up_rows(rates: pd.Series) -> list[int]:
    """Return the index labels of a run's first rows, if it starts well below its last rates, up to where it nears them.

    Well below is by 20%, or by 5% if that is also far more than those rates vary.
    """
    last_third = rates.iloc[1:].tail(max(3, len(rates) // 3))
    steady_rate = last_third.median()
    margin = np.clip(5 * last_third.std() / steady_rate, 0.05, 0.2) if len(last_third) > 2 else 0.2
    if rates.iloc[0] < (1 - margin) * steady_rate:
        first_settled = (rates >= (1 - margin / 2) * steady_rate).argmax()
        return list(rates.index[:first_settled])
    return []


def speedups(trials: pd.DataFrame) -> pd.DataFrame:
    """Return each point's `speedup` and its `growth` in workers, over its curve's fewest workers.

    The index is the curve and the workers. Curves are numbered as they first appear, and their baselines are left out.
    """
    timed = trials[trials["samples_per_s"] > 0]
    settings = [name for name in timed if name not in _NO_SETTINGS]
    curve = groups(timed[settings], held_batch(timed)).rename("curve")
    log_rates = np.log(timed["samples_per_s"].astype(float))
    by_point = log_rates.groupby([curve, timed["workers"].astype(float)])
    points = by_point.mean().rename("log_rate").reset_index()

    baseline = points.groupby("curve").transform("first")
    points["speedup"] = np.exp(points["log_rate"] - baseline["log_rate"])
    points["growth"] = points["workers"] / baseline["workers"]
    return points[points["growth"] > 1].set_index(["curve", "workers"])[["speedup", "growth"]]


def too_good(points: pd.DataFrame) -> Note | None:
    """Return a note if any of these points, as `speedups` returns them, is over 120% efficient. Otherwise None."""
    efficiency = (points["speedup"] / points["growth"]).max()
    if efficiency > _TOO_GOOD:
        return Note("timings.too_good", efficiency=float(efficiency))
    return None


def flat(points: pd.DataFrame) -> Note | None:
    """Return a note if no curve ends over 5% above its baseline, or if every curve repeats a speed-up exactly.

    Either suggests that the rate is each GPU's, and not the total. `points` is as `speedups` returns it.
    """
    if points.empty:
        return None
    by_curve = points["speedup"].groupby("curve")
    if (by_curve.last() <= _FLAT).all():
        return Note("timings.does_not_rise")
    if by_curve.agg(lambda curve: curve.duplicated().any()).all():
        return Note("timings.exactly_the_same")
    return None


def widest_gap(points: pd.DataFrame, other_points: pd.DataFrame) -> SpeedupGap | None:
    """Return where two columns' `speedups` differ most, or None if they agree or cannot be matched."""
    if points.empty or not points.index.equals(other_points.index):
        return None
    ours = points["speedup"]
    theirs = other_points["speedup"]
    opposed = (np.maximum(ours, theirs) > _FLAT) & (np.minimum(ours, theirs) < 1 / _FLAT)
    distance = np.log(ours / theirs).abs()
    if opposed.any():  # Opposite verdicts matter more than any gap between two gains.
        point = distance[opposed].idxmax()
    elif distance.max() > np.log(_DIFFERENT):
        point = distance.idxmax()
    else:
        return None
    _, workers = point
    return SpeedupGap(float(workers), float(ours[point]), float(theirs[point]), bool(opposed[point]))
