"""Reads other people's timings into the table of trials that a sweep would have written.

A source passes through these modules in turn:

1. `sources` (or `runs`, for several files) reads it into a sheet of text cells, with `logs` and `naming` for a log.
2. `roles` and `choices` decide what each column holds, and `shapes` brings the table to one timing a row.
3. `records` and `rates` parse the cells, and `settings` finds the columns that tell curves apart.
4. `meaning` decides what the batch and the epoch are, and `curves` builds the trials.
5. `reader` drives steps 2 to 4, and tries another reading where `doubts` finds the speed-ups unlikely.

An export of a sweep's own trials needs none of the guessing, and goes through `own`.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing import meaning, own, runs, sources
from orchestrator.importing.reader import Ambiguous, TimingsReader
from orchestrator.results.tables import Tables
from orchestrator.spec.note import Note

__all__ = ["Ambiguous", "read_timings"]

_UNNAMED = "timings"


def read_timings(
    source: sources.TimingsSource | Sequence[str | os.PathLike[str]],
    *,
    batch_is: str | None = None,
    epoch_is: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> Tables:
    """Read timings into `Tables` from a file, several files, a folder, standard input (`-`) or a DataFrame.

    Every assumption becomes one of the result's `warnings`.
    """
    given = (("batch", batch_is, meaning.BATCH_MEANINGS), ("epoch", epoch_is, meaning.EPOCH_MEANINGS))
    for flag, value, choices in given:
        if value is not None and value not in choices:
            raise InputError(f"--{flag}-is {value}: expected {' or '.join(choices)}.")
    opened, name = _open(source)

    if own.is_own(opened.table):
        trials, notes = own.own_trials(opened.table, opened.place)
        if batch_is or epoch_is or columns:
            notes.append(Note("timings.flags_unused"))
        return Tables(trials, name=name, warnings=tuple(notes))

    sheet = sources.as_sheet(opened.table, opened.place)
    return TimingsReader(sheet, opened.notes, name, batch_is, epoch_is, dict(columns or {})).read()


def _open(source: sources.TimingsSource | Sequence[str | os.PathLike[str]]) -> tuple[sources.OpenedTable, str]:
    """Return the source as one table, and the name that its report is given."""
    if isinstance(source, list | tuple):
        paths = [Path(path) for path in source]
        return runs.joined(paths, f"{source[0]} and the others"), _UNNAMED
    assert isinstance(source, str | os.PathLike | pd.DataFrame)
    if isinstance(source, pd.DataFrame) or source == "-":
        return sources.open_table(source), _UNNAMED

    path = Path(source)
    name = path.absolute().stem
    # Unlike pathlib, os.path raises nothing for an unknown user or a name that is too long.
    if os.path.isdir(os.path.expanduser(source)):  # noqa: PTH111, PTH112
        return runs.joined([path], os.fspath(source)), name
    return sources.open_table(source), name
