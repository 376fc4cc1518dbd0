"""Other people's timings, read into the table of trials that a sweep would have written."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing import meaning, own, runs, sources
from orchestrator.importing.reader import Ambiguous, Reader
from orchestrator.results.tables import Tables
from orchestrator.spreadsheet import Sheet

__all__ = ["Ambiguous", "read_timings"]


def read_timings(
    source: sources.Source | Sequence[str | os.PathLike[str]],
    *,
    batch_is: str | None = None,
    epoch_is: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> Tables:
    """Reads a file, several or a folder of them, standard input (`-`) or a DataFrame.

    Every assumption becomes one of the `warnings`.
    """
    for flag, value in (("--batch-is", batch_is), ("--epoch-is", epoch_is)):
        if value not in (None, *meaning.CHOICES[flag]):
            raise InputError(f"{flag} {value}: expected {' or '.join(meaning.CHOICES[flag])}.")
    table: Sheet | pd.DataFrame
    if isinstance(source, list | tuple):
        place, name = f"{source[0]} and the others", "timings"
        table = runs.joined([*map(Path, source)], place)
    else:
        assert isinstance(source, str | os.PathLike | pd.DataFrame)
        place = sources.name_of(source)
        name = "timings" if isinstance(source, pd.DataFrame) or source == "-" else Path(place).absolute().stem
        is_folder = not isinstance(source, pd.DataFrame) and os.path.isdir(os.path.expanduser(source))  # noqa: PTH111, PTH112
        table = runs.joined([Path(place)], place) if is_folder else sources.open_table(source)
    if own.is_own(table):
        trials, warnings = own.own_trials(table, place)
        if batch_is or epoch_is or columns:
            warnings.append("This is a sweep's own table of trials, so the flags for reading tables were not used.")
        return Tables(trials, name=name, warnings=tuple(warnings))
    return Reader(sources.as_sheet(table, place), name, batch_is, epoch_is, dict(columns or {})).checked()
