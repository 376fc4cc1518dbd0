"""Reads a sheet into trials, and reads it again in another way where the speed-ups look wrong."""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing import doubts, meaning, settings, shapes
from orchestrator.importing.measures import SPEED_UP_NOUN
from orchestrator.importing.records import Records, read_records
from orchestrator.importing.roles import MEASURES, is_side_figure, recognise
from orchestrator.importing.units import Unit, has, words_of
from orchestrator.results.tables import Tables
from orchestrator.spec.note import Note
from orchestrator.spreadsheet import Sheet

_MOST_CROSS_CHECKS = 3
_KNOWN_TOTALS = ("samples_per_s", "train_samples_per_second")  # This product's, and the Hugging Face Trainer's.


class Ambiguous(InputError):
    """Raised for a table that can be read in two ways, which give different speed-ups."""

    def __init__(self, message: str, readings: dict[str, Tables]) -> None:
        super().__init__(message)
        self.readings = readings
        """The readings, by the flag that chooses each, such as `--epoch-is dataset`."""

    def __reduce__(self) -> tuple[type, tuple[str, dict[str, Tables]]]:
        return type(self), (str(self), self.readings)


@dataclass(frozen=True)
class TimingsReader:
    """Turns one sheet into `Tables`, following the user's `--batch-is`, `--epoch-is` and `--column` flags."""

    sheet: Sheet
    notes: tuple[Note, ...]
    """What was left out in opening the sheet."""
    name: str
    batch_is: str | None
    epoch_is: str | None
    stated: dict[str, str]
    """The roles given with `--column`, by column."""

    def read(self) -> Tables:
        """Return the sheet's trials as they are likeliest meant, with a first warning if the speed-ups look wrong.

        If other flags would give different speed-ups, `other_readings` has both results, keyed by their flags.
        """
        tables, records = self._read_with({}, self.epoch_is)
        speedups = doubts.speedups(tables.trials)
        doubt = doubts.too_good(speedups)
        if any(words_of(name) == words_of(records.measure) for name in self.stated):
            # The user has said what the measure is, so no other reading is offered.
            return _with_warning(tables, Note("timings.doubt", doubt=doubt)) if doubt else tables

        checked = None if doubt else self._cross_check(tables, records.measure, speedups)
        if checked is not tables and _may_be_per_worker(records):  # No other column bears the rate out.
            doubt = doubt or doubts.flat(speedups)
        return self._question_the_rate(tables, records, doubt) if doubt else checked or tables

    def _question_the_rate(self, tables: Tables, records: Records, doubt: Note) -> Tables:
        """Return `tables` with a warning about `doubt`, a note on why the speed-ups look wrong.

        If the rate could be either the total or each worker's, `other_readings` has the table read both ways.
        """
        measure = records.measure
        can_be_either = _may_be_per_worker(records) or records.per == "worker"
        if can_be_either and self.sheet.header.count(measure) == 1:
            as_read, other = "throughput", "throughput-per-worker"
            if records.per:
                as_read, other = other, as_read
            with contextlib.suppress(InputError):
                other_tables, _ = self._read_with({measure: other}, self.epoch_is)
                readings = {_column_flag(measure, as_read): tables, _column_flag(measure, other): other_tables}
                question = Note("timings.total_or_each", doubt=doubt, column=measure, flags=tuple(readings))
                return replace(_with_warning(tables, question), other_readings=readings)
        return _with_warning(tables, Note("timings.check_measure", doubt=doubt, column=measure))

    def _cross_check(self, tables: Tables, measure: str, speedups: pd.DataFrame) -> Tables | None:
        """Return `tables`, with a warning if another column of timings gives other speed-ups than `measure` does.

        If one column shows a gain where the other shows a loss, `other_readings` has the result of each. Return None
        if there is no other column.
        """
        agreed = None
        for name, role in list(self._other_measures(measure))[:_MOST_CROSS_CHECKS]:
            try:
                other_tables, _ = self._read_with({name: role}, self.epoch_is or "dataset")
            except InputError:
                continue
            gap = doubts.widest_gap(speedups, doubts.speedups(other_tables.trials))
            if gap is None:
                agreed = tables
                continue
            difference = Note(
                "timings.gap",
                workers=gap.workers,
                noun=tables.worker_noun,
                column=measure,
                speedup=gap.speedup,
                other=name,
                other_speedup=gap.other_speedup,
            )
            if not gap.opposed or role == "total-time":  # That holds the start too.
                return _with_warning(tables, Note("timings.columns_differ", gap=difference, column=measure))

            other_flags = _column_flag(name, role)
            if role == "epoch-time" and not self.epoch_is:
                other_flags += " --epoch-is dataset"
            readings = {_column_flag(name, "ignore"): tables, other_flags: other_tables}
            question = Note("timings.columns_disagree", gap=difference, flags=tuple(readings))
            return replace(_with_warning(tables, question), other_readings=readings)
        return agreed

    def _other_measures(self, measure: str) -> Iterator[tuple[str, str]]:
        """Yield the name and role of each column that times the same training by another kind of work."""
        used = recognise(measure).unit
        if used is None:
            return
        for name in self.sheet.header:
            unit = recognise(name).unit
            if unit is None or name in self.stated or is_side_figure(name):
                continue
            role = _role_for(unit)
            if role and unit.counts != (used.counts or "item") and (self.sheet.prose or unit.counts != "job"):
                yield name, role

    def _read_with(self, roles: dict[str, str], epoch_is: str | None) -> tuple[Tables, Records]:
        """Read the sheet once, with these roles added to the user's. Raise `Ambiguous` if it has two readings."""
        notes = list(self.notes)
        sheet, columns = shapes.arrange(self.sheet, self.stated | roles, notes)
        if not (sheet.prose or sheet.places):
            settings.fill_down(columns, notes)
        records = read_records(sheet, columns, notes)
        if sheet.prose:
            notes.append(Note("timings.read_as_log", column=records.measure))
            if records.counts == "epoch" and not epoch_is:
                notes.append(Note("timings.epoch_as_pass"))
                epoch_is = "dataset"

        row_settings = settings.read_settings(sheet, columns, records.table, notes)
        records = doubts.without_warm_up(records, row_settings, notes)
        row_settings, rows = settings.share_baselines(row_settings.loc[records.table.index], records.table, notes)
        records = replace(records, table=rows)

        readings = {}
        for flag, tables in meaning.readings(records, row_settings, self.batch_is, epoch_is).items():
            distinct_notes = dict.fromkeys([*notes, *tables.warnings])
            readings[flag] = replace(tables, name=self.name, warnings=tuple(distinct_notes))
        if meaning.NO_FLAG not in readings:
            raise _ambiguous(sheet.name, records.measure, readings)
        return readings[meaning.NO_FLAG], records


def _may_be_per_worker(records: Records) -> bool:
    """Return whether the timings count items, under a name that says neither "total" nor "per worker" or "per node"."""
    if records.counts != "item" or records.per or records.noun == SPEED_UP_NOUN:
        return False
    is_total = records.measure in _KNOWN_TOTALS or has("total|global|all|overall|aggregate", words_of(records.measure))
    return not is_total


def _role_for(unit: Unit) -> str | None:
    """Return the role by which `--column` would name a measure in this unit."""
    for role, meant in MEASURES.items():
        if meant.is_rate == unit.is_rate and meant.counts == unit.counts and meant.per == unit.per:
            return role
    return None


def _column_flag(name: str, role: str) -> str:
    return "--column " + shlex.quote(f"{name}={role}")


def _with_warning(tables: Tables, warning: Note) -> Tables:
    return replace(tables, warnings=(warning, *tables.warnings))


def _ambiguous(place: str, measure: str, readings: dict[str, Tables]) -> Ambiguous:
    """Build the error that asks the user to choose between `readings` with `--epoch-is` or `--batch-is`."""
    if "--epoch-is steps" in readings:
        doubt = "covers a full pass over the data or a fixed number of steps"
    else:
        doubt = "was measured at one batch for each worker or at one global batch"
    flags = " or ".join(readings)
    return Ambiguous(f"{place}: the speed-ups depend on whether '{measure}' {doubt}. Add {flags}.", readings)
