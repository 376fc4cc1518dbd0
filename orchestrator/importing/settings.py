"""Sorts the remaining columns into settings, which tell curves apart, and remarks or further measurements."""

import contextlib
import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.importing.grouping import groups, placements, varies_within
from orchestrator.importing.naming import LABEL, without_shared_words
from orchestrator.importing.records import BATCHES
from orchestrator.importing.roles import TimingsColumn, with_role
from orchestrator.importing.units import words_of
from orchestrator.results import schema
from orchestrator.spec.note import Note
from orchestrator.spreadsheet import Sheet

# A setting may fill one of these columns of the trials. The names of all others are reserved.
_FILLABLE = {"workload", "backend", "device", "accelerator_type", "precision", "model_size", *schema.OBSERVED}
_RESERVED = ({column.name for column in schema.TRIALS} - _FILLABLE) | {"fix", "fix_of"}
_FILLED_DOWN = ("setting", "unknown", "model-size", *BATCHES)
_STRATEGY = re.compile(r"strategy|backend|method|mode|parallel|distrib|launcher|connect|link|label|setup|config")
_NO_STRATEGY = re.compile(
    r"|none|n per a|na|baseline|plain|vanilla|serial|single( \w+)?|no (ddp|dp|parallel\w*|strategy|distrib\w*)"
)


def fill_down(columns: list[TimingsColumn], notes: list[Note]) -> None:
    """Copy each label into the blank cells below it, in columns that label only the first row of each group.

    Merged cells in a spreadsheet leave such blanks.
    """
    counts = with_role(columns, "workers") or with_role(columns, "nodes")
    for column in with_role(columns, *_FILLED_DOWN):
        if _labels_groups(column.cells, counts[0].cells):
            notes.append(Note("timings.filled_down", column=column.name))
            column.cells = pd.Series([cell or None for cell in column.cells]).ffill().tolist()


def _labels_groups(cells: list[str], counts: list[str]) -> bool:
    """Return whether each filled cell heads a group: blanks follow it, and the count of workers starts anew there."""
    if not cells[0] or all(cells):
        return False
    starts = [row for row, cell in enumerate(cells) if cell]
    lengths = np.diff([*starts, len(counts)])
    if lengths.min() < 2:
        return False
    return all(_first_number(counts[row]) <= _first_number(counts[row - 1]) for row in starts[1:])


def _first_number(cell: str) -> int:
    digits = re.search(r"\d{1,9}", cell)
    return int(digits[0]) if digits else 1


def read_settings(sheet: Sheet, columns: list[TimingsColumn], table: pd.DataFrame, notes: list[Note]) -> pd.DataFrame:
    """Return the columns that tell curves apart, for the rows of `table`."""
    settings = pd.DataFrame(index=table.index)
    for column in with_role(columns, "setting", "model-size"):
        settings[_free_name(column, settings)] = _values(column, sheet, notes).loc[table.index]

    # Columns of unknown meaning come after those, because each is judged by what it does to the curves so far.
    in_counts = table["label"].reindex(range(len(sheet.lines)), fill_value="")  # as `V100` is in `4x V100`
    for column in [*with_role(columns, "unknown"), TimingsColumn(LABEL, in_counts.tolist(), "label")]:
        if column.name == LABEL and (sheet.prose or sheet.places) and column.role == "unknown":
            column.cells = without_shared_words(column.cells)
        values = _values(column, sheet, notes).loc[table.index]
        if column.name == LABEL and values.isna().all():
            continue
        if _is_setting(values, settings, table, column.name == LABEL):
            settings[_free_name(column, settings)] = values
            if values.nunique(dropna=False) > 1 and column.role == "unknown":
                notes.append(Note("timings.tells_curves_apart", column=column.name))
        elif column.name == LABEL:
            notes.append(Note("timings.labels_as_remarks", labels=tuple(values.dropna().astype(str).unique())))
        else:
            notes.append(Note("timings.not_a_setting", column=column.name))

    ignored = tuple(column.name for column in with_role(columns, "ignore") if column.name and not column.stated)
    if ignored:
        notes.append(Note("timings.columns_ignored", columns=ignored))
    return settings


def _free_name(column: TimingsColumn, settings: pd.DataFrame) -> str:
    """Return a name for the setting that neither the trials' own columns nor an earlier setting has."""
    name = column.setting_name or "label"
    if column.name.startswith(schema.SWEPT_PREFIXES):
        name = column.name
    if name in _RESERVED:
        name = f"params.{name}"
    while name in settings:
        name += "_"
    return name


def _values(column: TimingsColumn, sheet: Sheet, notes: list[Note]) -> pd.Series:
    """Return the cells as numbers if all are, and otherwise as text with one spelling of each. A blank is None."""
    frequency = Counter(cell for cell in column.cells if cell)
    meanings: dict[str, Any] | None = None
    if "version" not in column.name.lower():  # Version 1.10 is not 1.1.
        with contextlib.suppress(ValueError):
            numbers = {cell: sheet.number(cell) for cell in frequency}
            meanings = {cell: int(value) if value.is_integer() else value for cell, value in numbers.items()}
    if meanings is None:
        meanings = _commonest_spellings(frequency, column.name, notes)
    return pd.Series([meanings.get(cell) for cell in column.cells], dtype=object)


def _commonest_spellings(frequency: Counter[str], column_name: str, notes: list[Note]) -> dict[str, str]:
    """Map each cell to the commonest of those that differ from it only in case, spacing or a final full stop."""
    commonest: dict[str, str] = {}
    spellings = {}
    for cell, _ in frequency.most_common():
        words = unicodedata.normalize("NFKC", cell).casefold().split()
        folded = " ".join(words).rstrip(".")
        spellings[cell] = commonest.setdefault(folded, unicodedata.normalize("NFC", cell))
    for cell in frequency:
        if spellings[cell] != unicodedata.normalize("NFC", cell):
            notes.append(Note("timings.respelt", column=column_name, cell=cell, spelling=spellings[cell]))
            break
    return spellings


def _is_setting(values: pd.Series, settings: pd.DataFrame, table: pd.DataFrame, is_label: bool) -> bool:
    """Judge whether a column of unknown meaning is a setting, given the `settings` found so far.

    A setting holds still along curves, while a remark or a measurement cuts them into single points. So the test is
    how many rows still lie on a curve once the column tells curves apart.
    """
    if values.nunique(dropna=False) == 1:
        return True
    placement = placements(table)
    curves_without = groups(settings)
    curves_with = groups(settings, values)
    on_curves_without = varies_within(placement, curves_without).sum()
    on_curves_with = varies_within(placement, curves_with).sum()
    is_text = is_label or any(isinstance(value, str) and not value[0].isdigit() for value in values.unique())

    point = groups(curves_without, placement, table[[*BATCHES, "repeat"]])
    if varies_within(groups(values), point).any():
        # Without it rows would be averaged, and different jobs never must be. For numbers a few curves are proof.
        return is_text or on_curves_with * 3 >= on_curves_without

    if not is_text:
        # Numbers that part no rows, yet would make more curves, follow from the rest like a scaled learning rate.
        return bool(0 < on_curves_with == on_curves_without and curves_with.nunique() == curves_without.nunique())
    if on_curves_with == on_curves_without:
        return True
    # Scattered words are remarks.
    return bool(values.notna().all() and on_curves_with * 4 > on_curves_without * 3)


def share_baselines(
    settings: pd.DataFrame, table: pd.DataFrame, notes: list[Note]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Copy a one-worker row with no strategy to every strategy that lacks one, and return the new settings and rows.

    A strategy is a value such as DDP. One worker needs none, so people time it once, and write `none` or, in a column
    that is named like `strategy` or `backend`, leave the cell blank.
    """
    for name in settings.columns:
        pairs = _baseline_pairs(settings, name, table["workers"])
        if pairs.empty:
            continue
        notes.append(Note("timings.shared_baseline", setting=name))
        other_rows = table.index.difference(pairs["baseline"])
        # Each copy has the figures of the baseline, and the settings of the curve that it joins.
        settings = settings.loc[[*pairs["curve_row"], *other_rows]].reset_index(drop=True)
        table = table.loc[[*pairs["baseline"], *other_rows]].reset_index(drop=True)
    return settings, table


def _baseline_pairs(settings: pd.DataFrame, strategy: str, workers: pd.Series) -> pd.DataFrame:
    """Match the one-worker rows that have no `strategy` with the curves that need a copy of them as their baseline.

    Each row of the result has two row indices: `baseline`, and `curve_row`, a row of a curve that has no one-worker row
    and differs only in the column `strategy`.
    """
    blanks = [value for value in settings[strategy].unique() if _NO_STRATEGY.fullmatch(words_of(str(value or "")))]
    has_no_strategy = settings[strategy].isin([value for value in blanks if value or _STRATEGY.search(strategy)])
    if not has_no_strategy.any() or (workers[has_no_strategy] > 1).any():
        return pd.DataFrame()

    rows = pd.DataFrame({"other_settings": groups(settings.drop(columns=strategy)), "curve": groups(settings)})
    lacks_baseline = workers.groupby(rows["curve"]).transform("min") > 1
    baselines = rows[has_no_strategy].reset_index(names="baseline")
    curves = rows[lacks_baseline].drop_duplicates().reset_index(names="curve_row")
    return baselines.merge(curves, on="other_settings")
