"""Builds the table of trials from parsed rows: works out both batches and the throughput, and finds the curves.

A weak curve holds the batch per worker as the workers grow, and a strong curve holds the global batch. A family is
the rows that are alike in every setting, and may have curves of both kinds.
"""

import numpy as np
import pandas as pd

from orchestrator.importing.grouping import groups, on_curve, placements, varies_within
from orchestrator.importing.own import with_all_columns
from orchestrator.importing.records import Records
from orchestrator.spec.note import Note

_HELD = {"weak": "batch_per_worker", "strong": "global_batch"}
_WHOLE_NUMBERS = ("workers", "nodes", "batch_per_worker", "global_batch", "grad_accumulation")
_NOUNS_OF_A_BATCH = ("samples", "images", "sequences")
_WORK_NOUNS = {"step": "steps", "epoch": "epochs", "pass": "epochs", "job": "runs", None: "runs"}
_UNLIKE_REPEATS = 1.5
"""Repeats whose rates differ by more than this factor get a warning."""


def build_trials(
    records: Records, settings: pd.DataFrame, batch_is: str | None, fixed_steps: bool, notes: list[Note]
) -> pd.DataFrame:
    """Return the trials. `fixed_steps` says that a timing covers a number of steps, and not an amount of data."""
    table = records.table
    trials = _given_batches(table, batch_is)
    # If the table counts nodes, a batch per GPU times the nodes is only proportional to the global batch.
    in_samples = records.worker_noun == "worker" or bool(trials["batch_per_worker"].isna().all())
    if records.worker_noun == "worker":
        _infer_accumulation(trials, notes)
    _complete_batches(trials)

    trials["status"] = table["status"]
    trials["error"] = table["error"]
    if fixed_steps:
        rate, unit = _rate_over_fixed_steps(records, trials, in_samples, notes)
    else:
        rate = table["rate"]
        unit = _WORK_NOUNS.get(records.counts, records.noun)
    trials["unit"] = unit
    trials["samples_per_s"] = rate
    trials["step_time_s"] = _step_time(records, trials, in_samples)

    trials = pd.concat([trials, settings], axis=1)
    trials = _place_on_curves(trials, groups(settings), table["scaling"].notna(), notes)
    if not in_samples:
        trials["global_batch"] = trials["global_batch"].where(trials["scaling"] == "strong")
    for name in _WHOLE_NUMBERS:
        trials[name] = np.ceil(trials[name].where(trials[name] < 2**62)).astype("Int64")
    return with_all_columns(trials)


def _given_batches(table: pd.DataFrame, batch_is: str | None) -> pd.DataFrame:
    """Start the trials with the batches that each row gives, and the scaling that they suggest."""
    scaling = table["scaling"].astype(object)
    if batch_is:
        scaling = scaling.fillna("weak" if batch_is == "per-worker" else "strong")

    # Beside a column that says which it is, a plain `batch` is the other one.
    per_worker = table["batch-per-worker"]
    global_batch = table["global-batch"]
    plain_is_global = per_worker.notna() | (global_batch.isna() & (scaling == "strong"))
    per_worker = per_worker.fillna(table["batch"].mask(plain_is_global))
    global_batch = global_batch.fillna(table["batch"].where(plain_is_global))

    is_unstated = table["scaling"].isna()
    scaling = scaling.mask(is_unstated & global_batch.notna(), "strong")
    scaling = scaling.mask(is_unstated & per_worker.notna(), "weak")
    return table[["workers", "nodes"]].assign(
        scaling=scaling,
        batch_per_worker=per_worker,
        global_batch=global_batch,
        grad_accumulation=table["grad-accumulation"],
    )


def _infer_accumulation(trials: pd.DataFrame, notes: list[Note]) -> None:
    """Fill in the accumulation where the global batch is a whole multiple of all workers' batches together."""
    implied = trials["global_batch"] / (trials["batch_per_worker"] * trials["workers"])
    is_multiple = (implied > 1) & (implied % 1 == 0)
    trials["grad_accumulation"] = trials["grad_accumulation"].fillna(implied.where(is_multiple))
    disagrees = implied.notna() & (implied != trials["grad_accumulation"].fillna(1))
    if disagrees.any():
        notes.append(Note("timings.batches_disagree"))


def _complete_batches(trials: pd.DataFrame) -> None:
    """Fill in a missing `batch_per_worker` from `global_batch`, and the reverse, in place."""
    if trials["grad_accumulation"].notna().any():
        trials["grad_accumulation"] = trials["grad_accumulation"].fillna(1)
    batches = _batches_per_step(trials)
    trials["batch_per_worker"] = trials["batch_per_worker"].fillna(trials["global_batch"] / batches)
    trials["global_batch"] = trials["global_batch"].fillna(trials["batch_per_worker"] * batches)


def _batches_per_step(trials: pd.DataFrame) -> pd.Series:
    return trials["workers"] * trials["grad_accumulation"].fillna(1)


def _rate_over_fixed_steps(
    records: Records, trials: pd.DataFrame, in_samples: bool, notes: list[Note]
) -> tuple[pd.Series, str]:
    """Return the throughput and its unit, for timings whose work grows with the global batch."""
    rate = records.table["rate"]
    work = _WORK_NOUNS[records.counts]
    global_batch = trials["global_batch"]
    if global_batch[rate.notna()].notna().all():
        unit = "samples" if work == "steps" and in_samples else f"batch-weighted {work}"
        return rate * global_batch, unit

    # Without the batch, it is still known how a step's work compares with one worker's.
    if global_batch.notna().any():
        notes.append(Note("timings.some_without_batch"))
    relative_work = _batches_per_step(trials).mask(trials["scaling"] == "strong", 1)
    unit = work if (relative_work == 1).all() else f"one-{records.worker_noun} {work}"
    return rate * relative_work, unit


def _step_time(records: Records, trials: pd.DataFrame, in_samples: bool) -> pd.Series | float:
    """Return each row's seconds a step, or NaN where the timings and the batch do not give it."""
    if records.counts == "step":
        return 1 / records.table["rate"]
    if records.counts == "item" and in_samples and records.noun in _NOUNS_OF_A_BATCH:
        return trials["global_batch"] / trials["samples_per_s"]
    return np.nan


def _place_on_curves(trials: pd.DataFrame, family: pd.Series, is_stated: pd.Series, notes: list[Note]) -> pd.DataFrame:
    """Give each row its `scaling`, and repeat a row for every further curve that it lies on.

    `is_stated` marks the rows whose scaling the table gives, and which lie only on curves of that kind.
    """
    placement = placements(trials)
    alike = groups(family, trials["grad_accumulation"])
    point = groups(alike, placement, trials["batch_per_worker"], trials["global_batch"])
    _check_repeats(trials, point, notes)

    on = _curve_members(trials, alike, is_stated)
    # Along these curves both batches are held, and the accumulation falls as the workers grow.
    both_held = on_curve(groups(family, trials["batch_per_worker"]), trials["global_batch"], trials["workers"])
    on_none = ~(on["weak"] | on["strong"] | both_held)

    if not varies_within(placement, family).any():
        if placement.nunique() > 1:
            notes.append(Note("timings.no_curve"))
    elif on_none.all() and _batch_follows_workers(trials, point, groups(family, placement)):
        notes.append(Note("timings.no_batch_held"))
        return trials.assign(scaling=None, batch_per_worker=np.nan, global_batch=np.nan, grad_accumulation=np.nan)

    parts = [trials[on_none]]
    parts += [trials[rows].assign(scaling=kind) for kind, rows in on.items()]
    if both_held.any():
        parts.append(trials[both_held].assign(scaling="strong", auto_accumulation=True))
    return pd.concat(parts).sort_index(kind="stable").reset_index(drop=True)


def _curve_members(trials: pd.DataFrame, alike: pd.Series, is_stated: pd.Series) -> dict[str, pd.Series]:
    """Return, for `weak` and for `strong`, which rows lie on a curve of that kind."""
    placement = placements(trials)
    on = {}
    for kind, held in _HELD.items():
        is_own_kind = trials["scaling"] == kind
        along_workers = on_curve(alike, trials[held], trials["workers"])
        # Placements of one count of workers are a curve too, but only of the kind that the table speaks of.
        along_placements = on_curve(alike, trials[held], placement) & is_own_kind
        on[kind] = (along_workers | along_placements) & (is_own_kind | ~is_stated)

    # A grid of batches also holds curves of the other kind, by chance. One is kept only if some row has no other.
    for kind, other in (("weak", "strong"), ("strong", "weak")):
        is_at_home_in_other = on[other] & (trials["scaling"] == other)
        needs_this = on[kind] & ~is_at_home_in_other
        curve = groups(alike, trials[_HELD[kind]])
        on[kind] &= needs_this.groupby(curve).transform("any")
    return on


def _batch_follows_workers(trials: pd.DataFrame, point: pd.Series, family_at_placement: pd.Series) -> bool:
    """Return whether the table gives batches, but only one for each combination of settings, workers and nodes."""
    return bool(trials["global_batch"].notna().any() and not varies_within(point, family_at_placement).any())


def _check_repeats(trials: pd.DataFrame, point: pd.Series, notes: list[Note]) -> None:
    """Add a warning if rows with the same number in `point` differ in throughput by more than 1.5 times."""
    rates = trials["samples_per_s"].groupby(point)
    spread = rates.transform("max") / rates.transform("min")
    if spread.max() > _UNLIKE_REPEATS:
        workers = trials["workers"][spread.idxmax()]
        notes.append(Note("timings.unlike_repeats", workers=float(workers), spread=float(spread.max())))
