"""Corrects the roles that the columns' names suggested, by looking at their cells and at each other."""

import re
from collections.abc import Callable
from dataclasses import replace

from orchestrator.importing import cells
from orchestrator.importing.naming import LABEL
from orchestrator.importing.roles import REPEAT_NAME, SINGLE_ROLES, TimingsColumn, names_of, with_role
from orchestrator.importing.units import COUNT_IN_TEXT, has, unit_of, words_of
from orchestrator.spec.note import Note
from orchestrator.spreadsheet import Sheet

_SAMPLE_ROWS = 500
_TIMES_A_CARD = re.compile(r"\d+ ?[x\u00d7] ?[a-z]|single", re.IGNORECASE)  # `4x V100`, `single GPU`
_MAYBE_WORKERS = "workers?"
"""The temporary role of a column whose cells count workers, though its name does not say so."""


class _CellSample:
    """Holds the distinct cells at the top of a column, without those such as `OOM`, and tests what they look like."""

    def __init__(self, column: TimingsColumn, sheet: Sheet) -> None:
        distinct = dict.fromkeys(column.cells[:_SAMPLE_ROWS])
        self.cells = [cell for cell in distinct if cells.outcome(cell) is None]
        self._number = sheet.number

    def mostly(self, test: Callable[[str], object]) -> bool:
        passing = [cell for cell in self.cells if test(cell)]
        return len(passing) > len(self.cells) / 2

    def is_numeric(self) -> bool:
        return self.mostly(lambda cell: cell[0].isdigit())

    def counts_workers(self, cell: str) -> bool:
        try:
            cells.parse_workers(cell, self._number)
        except ValueError:
            return False
        return True

    def has_unit(self, cell: str) -> bool:
        if re.fullmatch(r"[\d.]+[Mmd]", cell):  # `350M` is more likely a model's size than minutes.
            return False
        try:
            return cells.parse_figure(cell, self._number).unit is not None
        except ValueError:
            return False


def settle(columns: list[TimingsColumn], sheet: Sheet, notes: list[Note]) -> None:
    """Correct, in place, the roles and units that were guessed from the columns' names, by their cells and the title.

    A role that the user stated is not checked against the cells.
    """
    for column in columns:
        sample = _CellSample(column, sheet)
        if sample.cells and not column.stated and not (column.name == LABEL and (sheet.prose or sheet.places)):
            column.role = _role_borne_out(column.role, sample)
            _find_role_in_cells(column, sample, sheet.title)

    has_count = bool(with_role(columns, "workers", "nodes"))
    for column in with_role(columns, _MAYBE_WORKERS):
        column.role = "setting" if has_count else "workers"
    for role in (*SINGLE_ROLES, "unit", "scaling"):
        _keep_one_claimant(with_role(columns, role), role, notes)
    _take_bare_count_as_workers(columns, notes)
    _complete_units_from_title(columns, sheet.title)


def _role_borne_out(role: str, sample: _CellSample) -> str:
    """Return `role` if the cells fit it, and otherwise `setting`, `unknown` or `ignore`.

    A column headed `GPU` counts workers if it holds `4`, but is a setting if it holds `V100`.
    """
    if role in ("workers", "nodes"):
        holds_counts = sample.is_numeric() or any(map(sample.counts_workers, sample.cells))
        return role if holds_counts else "setting"
    if role == "repeat" and not sample.mostly(_numbers_a_repeat):
        return "unknown"
    if role == "scaling" and not all(has("^weak|^strong", words_of(cell)) for cell in sample.cells):
        return "ignore" if sample.is_numeric() else "setting"
    if role == "setting" and sample.mostly(lambda cell: re.fullmatch(r"\d+[.,]\d+", cell)):
        return "unknown"  # Fractions are as likely to have been measured.
    if role == "status" and sample.is_numeric():
        return "unknown"
    if role in ("steps", "epochs") and sample.mostly(sample.has_unit):
        return "unknown"
    return role


def _numbers_a_repeat(cell: str) -> bool:
    return bool(re.fullmatch(r"\D{0,8}\d+(\.0)?", cell)) and not COUNT_IN_TEXT.search(cell)


def _find_role_in_cells(column: TimingsColumn, sample: _CellSample, title: str) -> None:
    """Set the role of a vaguely named column from its cells: workers for `4 GPUs`, a measure for `1.25 it/s`."""
    if column.role not in ("unknown", "setting") or COUNT_IN_TEXT.search(column.name):
        return
    names_counts = sample.mostly(lambda cell: COUNT_IN_TEXT.search(cell) or _TIMES_A_CARD.match(cell))
    if names_counts and sample.mostly(sample.counts_workers):
        column.role = _MAYBE_WORKERS
    if column.role != "unknown":
        return

    if sample.mostly(sample.has_unit):
        column.role = "measure"
        unit = unit_of(f"time {column.name}")  # `epoch` over `25 min` is the time of one.
        column.unit = unit if unit and unit.counts else None
    elif REPEAT_NAME.fullmatch(words_of(column.name)) and sample.is_numeric():
        column.role = "measure"
        column.unit = unit_of(title)


def _keep_one_claimant(claimants: list[TimingsColumn], role: str, notes: list[Note]) -> None:
    """Of several columns that have this role, leave it only to the likeliest, such as `gpus` over `num_workers`.

    The others become `unknown`, or `ignore` if their cells equal the chosen column's.
    """
    if len(claimants) < 2:
        return
    best = max(claimants, key=_strength_of_claim)
    differing = [column for column in claimants if column.cells != best.cells]
    if differing:
        notes.append(Note("timings.role_contested", column=best.name, role=role, others=names_of(differing)))
    for column in claimants:
        if column is not best:
            column.role = "unknown" if column in differing else "ignore"


def _strength_of_claim(column: TimingsColumn) -> tuple[bool, bool, bool]:
    """Return a sort key that prefers a role stated by the user, then numeric cells, then a name that mentions GPUs."""
    is_numeric = all(cell[:1].isdigit() for cell in column.cells)
    names_gpus = bool(has(r"\w*gpus?|world\w*", words_of(column.name)))
    return column.stated, is_numeric, names_gpus


def _take_bare_count_as_workers(columns: list[TimingsColumn], notes: list[Note]) -> None:
    """Give the role `workers` to a lone column named `count` or `n`, if no other counts workers or nodes."""
    if with_role(columns, "workers", "nodes"):
        return
    bare = [column for column in with_role(columns, "unknown") if words_of(column.name) in ("count", "n")]
    if len(bare) == 1:
        notes.append(Note("timings.count_as_workers", column=bare[0].name))
        bare[0].role = "workers"


def _complete_units_from_title(columns: list[TimingsColumn], title: str) -> None:
    """Fill in, from the table's title, what work a column's unit counts where its heading does not say.

    Under the title `Minutes per epoch`, a column `time` is in minutes per epoch.
    """
    title_unit = unit_of(title[:200])
    if title_unit is None or title_unit.counts is None:
        return
    for column in columns:
        unit = column.unit
        if unit is None or column.stated:
            continue
        if unit.counts is None and unit.is_rate == title_unit.is_rate:
            seconds = unit.seconds or title_unit.seconds
            column.unit = replace(title_unit, seconds=seconds, per=unit.per or title_unit.per)
