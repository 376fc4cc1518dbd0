"""Decides what a table's batch and epoch mean, and reads it both ways where nothing says.

A plain `batch` is each worker's, or the global one. An epoch is a pass over the data, or a fixed number of steps,
whose work grows with the global batch. Either doubt can change the speed-ups.
"""

from dataclasses import replace

import pandas as pd

from orchestrator.importing.curves import build_trials
from orchestrator.importing.grouping import groups, held_batch, on_curve
from orchestrator.importing.records import BATCHES, Records
from orchestrator.results.tables import Tables
from orchestrator.spec.note import Note

BATCH_MEANINGS = ("per-worker", "global")
EPOCH_MEANINGS = ("dataset", "steps")
NO_FLAG = ""
"""The key of the only reading of a table that leaves no doubt."""

_LONGEST_STEP_S = 10
"""A time of unstated work that is shorter than this may well be one step's."""
_SAME_PROPORTION = 1.001


def readings(records: Records, settings: pd.DataFrame, batch_is: str | None, epoch_is: str | None) -> dict[str, Tables]:
    """Build the trials, deciding from the flags and the table what its batch and its epoch mean.

    Return `{NO_FLAG: tables}`, unless an open choice changes the speed-ups. Then return both results, each keyed by the
    flag that selects it, such as `--batch-is global`.
    """
    notes: list[Note] = []
    records = _use_work_columns(records, epoch_is, notes)
    table = records.table
    if batch_is and _says_which_batch(table) and table["batch"].isna().all():
        notes.append(Note("timings.batch_flag_unused"))
    if not epoch_is:
        records = _guess_work(records, batch_is, notes)
    if not batch_is and not _says_which_batch(table):
        batch_is = _evident_batch(table, groups(settings))
        if batch_is:
            notes.append(Note("timings.batch_evident", batch_is=batch_is))

    if records.counts in ("epoch", None) and not epoch_is:
        both = {f"--epoch-is {epoch}": _read(records, settings, batch_is, epoch, notes) for epoch in EPOCH_MEANINGS}
    elif records.counts == "step" and not batch_is and not _says_which_batch(table):
        both = {f"--batch-is {batch}": _read(records, settings, batch, epoch_is, notes) for batch in BATCH_MEANINGS}
    else:
        return {NO_FLAG: _read(records, settings, batch_is, epoch_is, notes)}
    return _merge_if_agreed(both, list(settings.columns))


def _gives_batch(table: pd.DataFrame) -> bool:
    return bool(table[BATCHES].notna().any(axis=None))


def _says_which_batch(table: pd.DataFrame) -> bool:
    """Return whether a column's name, or every row's scaling, says which batch the table means."""
    names_batch = table[["batch-per-worker", "global-batch"]].notna().any(axis=None)
    return bool(names_batch or table["scaling"].notna().all())


def _use_work_columns(records: Records, epoch_is: str | None, notes: list[Note]) -> Records:
    """Turn times of a run or an epoch into rates of samples, steps or epochs, if every timed row gives their count."""
    table = records.table
    if records.counts in ("item", "step"):
        return records
    timed = table[table["rate"].notna()]
    has_epochs = records.counts in ("job", None) and timed["epochs"].gt(0).all()

    if timed["samples"].notna().all() and epoch_is != "steps":
        work = "samples"
        records = replace(records, counts="item")
    elif timed["steps"].notna().all():
        work = "steps"
        records = replace(records, counts="step")
    elif has_epochs:
        work = "epochs"
        records = replace(records, counts=records.counts or "epoch")
    else:
        return records

    rate = table["rate"] * table[work]
    if has_epochs and work != "epochs":  # Beside a count of epochs, the samples or steps are those of one.
        rate *= table["epochs"]
    notes.append(Note("timings.work_in_row", column=records.measure, work=work))
    return replace(records, table=table.assign(rate=rate))


def _guess_work(records: Records, batch_is: str | None, notes: list[Note]) -> Records:
    """Guess what times of unstated work cover, and return the records with `counts` set to that.

    They cover a step if they are typically under 10 s and `batch_is` is given, and a whole job if they are longer and
    no batch is given. Otherwise `counts` stays None.
    """
    if records.counts is None:
        is_short = records.table["rate"].median() > 1 / _LONGEST_STEP_S
        if is_short and batch_is:
            notes.append(Note("timings.time_as_step", column=records.measure))
            records = replace(records, counts="step")
        elif not is_short and not batch_is and not _gives_batch(records.table):
            records = replace(records, counts="job")
    if records.counts == "job":
        notes.append(Note("timings.same_samples", column=records.measure))
    return records


def _evident_batch(table: pd.DataFrame, family: pd.Series) -> str | None:
    """Return `per-worker` or `global` if the numbers fit only that meaning of a column `batch`, and else None.

    `family` has the same number for rows with the same settings.
    """
    batch = table["batch"]
    workers = table["workers"]
    if (batch < workers).any():  # A global batch gives every worker at least one sample.
        return "per-worker"
    if batch.nunique() < 2 and _steps_fall_with_workers(table):
        return "per-worker"
    if batch.isna().all() or on_curve(family, batch, workers).any():
        return None
    # The batch changes along every curve, so it is the other batch that is held.
    if on_curve(family, batch / workers, workers).any():
        return "global"
    if on_curve(family, batch * workers, workers).any():
        return "per-worker"
    return None


def _steps_fall_with_workers(table: pd.DataFrame) -> bool:
    """Return whether the steps fall in proportion as the workers grow, which shows that each step grows."""
    worker_steps = table["steps"] * table["workers"]
    if worker_steps.isna().any() or table["workers"].nunique() < 2:
        return False
    return bool(worker_steps.max() < 1.02 * worker_steps.min())


def _read(
    records: Records, settings: pd.DataFrame, batch_is: str | None, epoch_is: str | None, earlier_notes: list[Note]
) -> Tables:
    """Read the records with these meanings. A batch that matters and has no meaning yet is taken as each worker's."""
    notes = list(earlier_notes)
    fixed_steps = records.counts == "step" or (records.counts != "item" and epoch_is == "steps")
    if not batch_is and not _says_which_batch(records.table):
        if _gives_batch(records.table):
            batch_is = "per-worker"
            notes.append(Note("timings.batch_as_per_worker"))
        elif fixed_steps:
            batch_is = "per-worker"
            notes.append(Note("timings.batch_as_held"))
    trials = build_trials(records, settings, batch_is, fixed_steps, notes)
    return Tables(trials, warnings=tuple(notes), worker_noun=records.worker_noun)


def _merge_if_agreed(both: dict[str, Tables], settings: list[str]) -> dict[str, Tables]:
    """Return the first of two readings, under `NO_FLAG`, if they give the same speed-ups. Otherwise return both."""
    first_flag = next(iter(both))
    first, second = both.values()
    if not _same_speedups(first.trials, second.trials, settings):
        return both
    note = Note("timings.readings_agree", flag=first_flag)
    return {NO_FLAG: replace(first, warnings=(*first.warnings, note))}


def _same_speedups(first: pd.DataFrame, second: pd.DataFrame, settings: list[str]) -> bool:
    """Return whether two tables of trials give the same speed-ups: their rates have a constant ratio on every curve."""
    if len(first) != len(second):
        return False
    ratio = first["samples_per_s"] / second["samples_per_s"]
    for trials in (first, second):
        curve = groups(trials[[*settings, "scaling"]], held_batch(trials))
        by_curve = ratio.groupby(curve)
        if (by_curve.max() > by_curve.min() * _SAME_PROPORTION).any():
            return False
    return True
