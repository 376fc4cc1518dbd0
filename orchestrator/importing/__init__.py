"""Other people's timings, read into the table of trials that a sweep would have written."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing import layout, meaning, own, settings, sources
from orchestrator.importing.records import read_records
from orchestrator.results.tables import Tables

__all__ = ["Ambiguous", "read_timings"]


class Ambiguous(InputError):
    """The table can be read in two ways that give different speed-ups."""

    def __init__(self, message: str, readings: dict[str, Tables]) -> None:
        super().__init__(message)
        self.readings = readings
        """By the flag that chooses each, such as `--epoch-is dataset`."""

    def __reduce__(self) -> tuple[type, tuple[str, dict[str, Tables]]]:
        return type(self), (str(self), self.readings)


def read_timings(
    source: sources.Source,
    *,
    batch_is: str | None = None,
    epoch_is: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> Tables:
    """Reads a file, standard input (`-`) or a DataFrame. Every assumption becomes one of the `warnings`."""
    for flag, value in (("--batch-is", batch_is), ("--epoch-is", epoch_is)):
        if value not in (None, *meaning.CHOICES[flag]):
            raise InputError(f"{flag} {value}: expected {' or '.join(meaning.CHOICES[flag])}.")
    place = sources.name_of(source)
    name = "timings" if isinstance(source, pd.DataFrame) or source == "-" else Path(source).stem
    table = sources.open_table(source)
    if own.is_own(table):
        trials, warnings = own.own_trials(table, place)
        if batch_is or epoch_is or columns:
            warnings.append("This is a sweep's own table of trials, so the flags for reading tables were not used.")
        return Tables(trials, name=name, warnings=tuple(warnings))

    sheet = sources.as_sheet(table, place)
    warnings = list(sheet.notes)
    sheet, found = layout.arrange(sheet, columns or {}, warnings)
    settings.fill_down(found, warnings)
    records = read_records(sheet, found, warnings)
    apart = settings.read_settings(sheet, found, records.table, warnings)
    apart, rows = settings.share_baselines(apart, records.table, warnings)
    readings = {
        flag: replace(tables, name=name, warnings=tuple(dict.fromkeys((*warnings, *tables.warnings))))
        for flag, tables in meaning.readings(replace(records, table=rows), apart, batch_is, epoch_is).items()
    }
    if "" in readings:
        return readings[""]
    doubt = (
        "covers a full pass over the data or a fixed number of steps"
        if "--epoch-is steps" in readings
        else "was measured at one batch for each worker or at one global batch"
    )
    raise Ambiguous(
        f"{place}: the speed-ups depend on whether '{records.measure}' {doubt}. Add {' or '.join(readings)}.", readings
    )
