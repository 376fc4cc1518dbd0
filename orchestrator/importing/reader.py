"""From a table of text to trials, read again in another way where the figures call for it."""

import contextlib
import shlex
from collections.abc import Iterator
from dataclasses import replace

from orchestrator.errors import InputError
from orchestrator.importing import choices, doubts, layout, meaning, settings
from orchestrator.importing.records import Records, read_records
from orchestrator.importing.roles import MEASURES, recognise
from orchestrator.importing.units import has, words_of
from orchestrator.results.tables import Note, Tables
from orchestrator.spreadsheet import Sheet

_MOST_CHECKED = 3
_TOTALS = ("samples_per_s", "train_samples_per_second")  # this product's, and the Hugging Face Trainer's


class Ambiguous(InputError):
    """The table can be read in two ways that give different speed-ups."""

    def __init__(self, message: str, readings: dict[str, Tables]) -> None:
        super().__init__(message)
        self.readings = readings
        """By the flag that chooses each, such as `--epoch-is dataset`."""

    def __reduce__(self) -> tuple[type, tuple[str, dict[str, Tables]]]:
        return type(self), (str(self), self.readings)


class Reader:
    def __init__(
        self, sheet: Sheet, name: str, batch_is: str | None, epoch_is: str | None, stated: dict[str, str]
    ) -> None:
        self._sheet, self._name, self._batch_is, self._epoch_is, self._stated = sheet, name, batch_is, epoch_is, stated

    def checked(self) -> Tables:
        """The likeliest reading. Where its figures cast doubt on it, it says so, and holds the other."""
        tables, records = self._read({}, self._epoch_is)
        found, measure = doubts.speedups(tables.trials), records.measure
        if measure in self._stated or any(words_of(name) == words_of(measure) for name in self._stated):
            return _warned(tables, f"{why}.") if (why := doubts.too_good(found)) else tables
        is_total = has("total|global|all|overall|aggregate", words_of(measure)) or measure in _TOTALS
        may_be_each = records.counts == "item" and not (records.per or is_total or records.noun == "baselines")
        if why := doubts.too_good(found) or (doubts.flat(found) if may_be_each else None):
            roles = ("throughput", "throughput-per-worker")[:: -1 if records.per else 1]
            with contextlib.suppress(InputError):
                if (may_be_each or records.per == "worker") and self._sheet.header.count(measure) == 1:
                    asked = f"{why}. Is '{measure}' the total, or each GPU's?"
                    return self._both(tables, asked, {measure: roles[0]}, {measure: roles[1]}, self._epoch_is)
            return _warned(tables, f"{why}. Check that '{measure}' is what it is taken for.")
        for name, role in list(self._other_measures(measure))[:_MOST_CHECKED]:
            epoch_is = self._epoch_is or "dataset"
            with contextlib.suppress(InputError):
                if gap := doubts.gap(found, doubts.speedups(self._read({name: role}, epoch_is)[0].trials)):
                    said = (
                        f"On {gap[0]:g} {tables.worker_noun}s, '{measure}' gives {gap[1]:.2f}x"
                        + f" and '{name}' {gap[2]:.2f}x"
                    )
                    if doubts.opposed(*gap[1:]):
                        return self._both(
                            tables, f"The columns disagree. {said}.", {name: "ignore"}, {name: role}, epoch_is
                        )
                    return _warned(tables, f"{said}, so they time different things. The figures are of '{measure}'.")
        return tables

    def _other_measures(self, measure: str) -> Iterator[tuple[str, str]]:
        """Columns that time the same training in another way, each with its role."""
        used = recognise(measure)[1]
        for name in self._sheet.header:
            kind, unit = recognise(name)
            if kind == "measure" and unit and used and name not in self._stated and not choices.is_aside(name):
                for role, meant in MEASURES.items():
                    alike = (meant.is_rate, meant.counts, meant.per) == (unit.is_rate, unit.counts, unit.per)
                    if alike and unit.counts not in ("job", used.counts or "item"):
                        yield name, role

    def _both(
        self, tables: Tables, why: str, own: dict[str, str], other: dict[str, str], epoch_is: str | None
    ) -> Tables:
        flags = [
            " ".join(f"--column {shlex.quote(f'{name}={role}')}" for name, role in each.items())
            for each in (own, other)
        ]
        flags[1] += " --epoch-is dataset" * ("epoch-time" in other.values() and not self._epoch_is)
        readings = {flags[0]: tables, flags[1]: self._read(other, epoch_is)[0]}
        return replace(_warned(tables, f"{why} Add {' or '.join(flags)}."), other_readings=readings)

    def _read(self, roles: dict[str, str], epoch_is: str | None) -> tuple[Tables, Records]:
        warnings = list(self._sheet.notes)
        sheet, found = layout.arrange(self._sheet, self._stated | roles, warnings)
        settings.fill_down(found, warnings)
        records = read_records(sheet, found, warnings)
        if sheet.prose:
            warnings.append(Note(f"Read as lines of text, taking '{records.measure}' from each."))
            if records.counts == "epoch" and not epoch_is:
                warnings.append(
                    "Took an epoch as a pass over the data. If it has a fixed number of steps, add --epoch-is steps."
                )
                epoch_is = "dataset"
        apart = settings.read_settings(sheet, found, records.table, warnings)
        records = doubts.without_warm_up(records, apart, warnings)
        apart, rows = settings.share_baselines(apart.loc[records.table.index], records.table, warnings)
        readings = {
            flag: replace(tables, name=self._name, warnings=tuple(dict.fromkeys((*warnings, *tables.warnings))))
            for flag, tables in meaning.readings(replace(records, table=rows), apart, self._batch_is, epoch_is).items()
        }
        if "" in readings:
            return readings[""], records
        doubt = (
            "covers a full pass over the data or a fixed number of steps"
            if "--epoch-is steps" in readings
            else "was measured at one batch for each worker or at one global batch"
        )
        message = f"the speed-ups depend on whether '{records.measure}' {doubt}. Add {' or '.join(readings)}."
        raise Ambiguous(f"{sheet.name}: {message}", readings)


def _warned(tables: Tables, warning: str) -> Tables:
    return replace(tables, warnings=(warning, *tables.warnings))
