"""The other columns: which are settings that tell curves apart, and which are notes or further measurements."""

import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.importing.roles import Column, quoted, with_role
from orchestrator.importing.units import words_of
from orchestrator.results import schema
from orchestrator.results.tables import Note
from orchestrator.spreadsheet import Sheet

_FREE = {"workload", "backend", "device", "accelerator_type", "precision", "model_size", *schema.OBSERVED}
_TAKEN = {column.name for column in schema.TRIALS} - _FREE | {"fix", "fix_of"}
_ALIKE_WITHIN = 1.2
_FILLED_DOWN = ("setting", "unknown", "model-size", "batch", "batch-per-worker", "global-batch")
_NO_STRATEGY = re.compile(r"|none|n per a|na|baseline|plain|single( \w+)?|no (ddp|dp|parallel\w*|strategy|distrib\w*)")
_STRATEGY = re.compile(r"strategy|backend|method|mode|parallel|distrib|launcher|connect|link|label|setup|config")


def fill_down(columns: list[Column], warnings: list[str]) -> None:
    """Merged cells, and labels typed only on a group's first row, are saved as blanks under the label."""
    counts = (with_role(columns, "workers") or with_role(columns, "nodes"))[0].cells
    for column in columns:
        if column.role in _FILLED_DOWN and column.cells[0] and not all(column.cells):
            starts = [row for row, cell in enumerate(column.cells) if cell]
            lengths = np.diff([*starts, len(counts)])
            if lengths.min() > 1 and all(_leading(counts[row]) <= _leading(counts[row - 1]) for row in starts[1:]):
                warnings.append(Note(f"Blank cells of '{column.name}' take the value above them."))
                column.cells = pd.Series([cell or None for cell in column.cells]).ffill().tolist()


def _leading(cell: str) -> int:
    return int(found[0]) if (found := re.search(r"\d{1,9}", cell)) else 1


def read_settings(sheet: Sheet, columns: list[Column], table: pd.DataFrame, warnings: list[str]) -> pd.DataFrame:
    """The columns that tell curves apart, for the rows of `table`."""
    candidates = with_role(columns, "setting", "model-size", "unknown")
    kept = pd.DataFrame(index=table.index)
    left_out = [column.name for column in columns if column.role == "ignore" and not column.stated and column.name]
    for column in sorted(candidates, key=lambda column: column.role == "unknown"):
        values = pd.Series(_values(column, sheet, warnings), dtype=object).loc[table.index]
        if column.role == "unknown" and not _is_setting(values, kept, table):
            warnings.append(
                Note(
                    f"Left out '{column.name}', which changes from row to row like a note or a measurement. "
                    f"If it tells curves apart, add --column '{column.name}=setting'."
                )
            )
            continue
        if column.role == "unknown" and values.nunique(dropna=False) > 1:
            warnings.append(
                f"'{column.name}' tells curves apart. If it should not, add --column '{column.name}=ignore'."
            )
        kept[_name(column, kept)] = values
    if table["label"].any():  # What the workers' cells say besides a count, as in `4x V100`.
        labels = Column("label", table["label"].tolist(), "setting")
        values = pd.Series(_values(labels, sheet, warnings), table.index, dtype=object)
        if _is_setting(values, kept, table):
            kept[_name(labels, kept)] = values
        else:
            remarks = quoted(list(values.dropna().astype(str).unique()))
            warnings.append(f"Took {remarks} as remarks. If they are different jobs, put them in a 'model' column.")
    if left_out:
        warnings.append(Note(f"Left out {quoted(left_out)}. --column NAME=setting makes a column tell curves apart."))
    return kept


def _name(column: Column, kept: pd.DataFrame) -> str:
    name = column.name if column.name.startswith(schema.SWEPT_PREFIXES) else column.setting_name or "label"
    name = f"params.{name}" if name in _TAKEN else name
    while name in kept:
        name += "_"
    return name


def _values(column: Column, sheet: Sheet, warnings: list[str]) -> list[Any]:
    """Numbers if all are, else text with one spelling of each value. A blank is None."""
    seen = Counter(filter(None, column.cells))
    meant: dict[str, Any]
    try:
        meant = {cell: int(value) if (value := sheet.number(cell)).is_integer() else value for cell in seen}
        if "version" in column.name.lower():  # 1.10 is not 1.1
            raise ValueError
    except ValueError:
        spellings: dict[str, str] = {}
        meant = {}
        for cell, _ in seen.most_common():
            folded = " ".join(unicodedata.normalize("NFKC", cell).casefold().split()).rstrip(".")
            meant[cell] = spellings.setdefault(folded, unicodedata.normalize("NFC", cell))
        if odd := next((cell for cell in seen if meant[cell] != unicodedata.normalize("NFC", cell)), None):
            warnings.append(Note(f"In '{column.name}', took '{odd}' to be '{meant[odd]}'."))
    return [meant.get(cell) for cell in column.cells]


def groups(*parts: pd.DataFrame | pd.Series) -> pd.Series:
    """A number for each row, the same for rows that are equal in every part."""
    table = pd.concat(parts, axis=1)
    if table.columns.empty:
        return pd.Series(0, table.index)
    codes = pd.DataFrame({at: pd.factorize(table.iloc[:, at])[0] for at in range(table.shape[1])}, table.index)
    return codes.groupby(list(codes.columns), sort=False).ngroup()


def _is_setting(values: pd.Series, kept: pd.DataFrame, table: pd.DataFrame) -> bool:
    """A setting holds still along curves. A note or a measurement cuts them into single points."""
    if values.nunique(dropna=False) == 1:
        return True
    place = groups(table[["workers", "nodes"]])
    without, with_it = groups(kept), groups(kept, values)
    on_curves = [(place.groupby(curve).transform("nunique") > 1).sum() for curve in (without, with_it)]
    point = groups(without, place, table[["batch", "batch-per-worker", "global-batch", "repeat"]])
    parts_rows = bool((groups(values).groupby(point).nunique() > 1).any())
    is_text = any(isinstance(value, str) and not value[0].isdigit() for value in values.unique())
    if parts_rows:  # Without it rows are averaged, so a few curves will do as proof, or rows too unlike for repeats.
        rates = table["rate"].groupby(point)
        spread = (rates.max() / rates.min())[rates.count() > 1]
        return bool(on_curves[1] * 3 >= on_curves[0] or (is_text and spread.median() > _ALIKE_WITHIN))
    # Numbers that part no rows follow from the rest, like a scaled learning rate. Scattered words are remarks.
    if on_curves[1] == on_curves[0] and (is_text or with_it.nunique() == without.nunique()):
        return True
    return bool(is_text and values.notna().all() and on_curves[1] * 4 > on_curves[0] * 3)


def share_baselines(
    settings: pd.DataFrame, table: pd.DataFrame, warnings: list[str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One worker has no strategy, so its row is the baseline of every strategy that lacks one."""
    for name in [name for name in settings.columns if _STRATEGY.search(name)]:
        plain = [value for value in settings[name].unique() if _NO_STRATEGY.fullmatch(words_of(str(value or "")))]
        is_plain = settings[name].isin(plain)
        if not is_plain.any() or (table["workers"][is_plain] > 1).any():
            continue
        rows = pd.DataFrame({"rest": groups(settings.drop(columns=name)), "curve": groups(settings)})
        lacking = rows[table["workers"].groupby(rows["curve"]).transform("min") > 1].drop_duplicates()
        pairs = rows[is_plain].reset_index(names="base").merge(lacking.reset_index(names="of"), on="rest")
        if pairs.empty:
            continue
        warnings.append(Note(f"The one-worker row is the baseline for each value of '{name}'."))
        others = table.index.difference(pairs["base"])
        settings = settings.loc[[*pairs["of"], *others]].reset_index(drop=True)
        table = table.loc[[*pairs["base"], *others]].reset_index(drop=True)
    return settings, table
