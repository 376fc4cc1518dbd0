"""What the figures themselves call into question: a warm-up, a rate that may be each GPU's, columns that disagree."""

from dataclasses import replace

import numpy as np
import pandas as pd

from orchestrator.importing.records import Records
from orchestrator.importing.settings import groups
from orchestrator.results import schema
from orchestrator.results.tables import Note

COLD, SETTLED = 0.8, 0.9
"""A run whose first rate is under the one share of its last rates is warming up, until it reaches the other."""
TOO_GOOD, FLAT, DIFFERENT = 1.2, 1.05, 1.15
_MEASURED = {column.name for column in schema.MEASUREMENTS} - schema.OBSERVED | {"workers", "nodes"}


def without_warm_up(records: Records, settings: pd.DataFrame, said: list[str]) -> Records:
    table = records.table
    if not records.in_turn:
        return records
    cold = []
    run = groups(settings, table[["workers", "nodes", "batch", "batch-per-worker", "global-batch"]])
    for _, rates in table["rate"].dropna().groupby(run):
        late = rates.iloc[1:].tail(max(3, len(rates) // 3)).median()
        if rates.iloc[0] < COLD * late:
            cold += list(rates.index[: (rates >= SETTLED * late).argmax()])
    if cold:
        said.append(Note(f"Left out {len(cold)} of {len(table)} timings as warm-up: the slow ones at a run's start."))
    return replace(records, table=table.drop(index=cold))


def speedups(trials: pd.DataFrame) -> pd.DataFrame:
    """Of each curve's counts, over its fewest: `speedup` and `growth`. Curves are numbered as they first appear."""
    timed = trials[trials["samples_per_s"] > 0]
    held = timed["global_batch"].where(timed["scaling"] == "strong", timed["batch_per_worker"])
    batches = ("batch_per_worker", "global_batch", "grad_accumulation")
    curve = groups(timed[[name for name in timed if name not in (*_MEASURED, *batches)]], held)
    logs = np.log(timed["samples_per_s"].astype(float)).groupby([curve.rename("curve"), timed["workers"].astype(float)])
    points = logs.mean().rename("log").reset_index()
    first = points.groupby("curve").transform("first")
    points = points.assign(speedup=np.exp(points["log"] - first["log"]), growth=points["workers"] / first["workers"])
    return points[points["growth"] > 1].set_index(["curve", "workers"])[["speedup", "growth"]]


def too_good(found: pd.DataFrame) -> str | None:
    efficiency = (found["speedup"] / found["growth"]).max()
    return f"Efficiency reaches {efficiency:.0%}, which is seldom real" if efficiency > TOO_GOOD else None


def flat(found: pd.DataFrame) -> str | None:
    """As a rate for each GPU would be."""
    by_curve = found["speedup"].groupby("curve")
    if len(found) and (by_curve.last() <= FLAT).all():
        return "The rate does not rise with the workers"
    if len(found) and (by_curve.agg(lambda own: own.duplicated().any())).all():
        return "The rate is exactly the same on different counts"
    return None


def gap(used: pd.DataFrame, other: pd.DataFrame) -> tuple[float, float, float] | None:
    """The workers, and the two speed-ups, where they differ most. Opposite verdicts come first."""
    if not len(used) or not used.index.equals(other.index):
        return None
    ours, theirs = used["speedup"], other["speedup"]
    distance = np.log(ours / theirs).abs() + 100 * opposed(ours, theirs)
    at = distance.idxmax()
    return (at[1], ours[at], theirs[at]) if distance[at] > np.log(DIFFERENT) else None


def opposed(one: pd.Series | float, other: pd.Series | float) -> pd.Series | bool:
    return (np.maximum(one, other) > FLAT) & (np.minimum(one, other) < 1 / FLAT)
