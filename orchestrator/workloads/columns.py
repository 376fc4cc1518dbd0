"""Reads a CSV, Excel or Parquet file into a DataFrame whose columns are floats or categories."""

import logging
import math
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from orchestrator.errors import InputError
from orchestrator.spreadsheet import UnclearNumber, read_sheet

_MISSING = ("", "NA", "NaN", "nan", "NULL")  # As R, NumPy and databases write it.
_UNIT_SIGNS = "[%$\u20ac\u00a3\u00a5]"  # Columns are standardised, so their unit doesn't matter.
_ACCOUNTANTS_MINUS = r"^\( *(.+)\)$|^(.+)-$"
_log = logging.getLogger(__name__)


def place(path: Path, row: object, column: object) -> str:
    return f"{path}, row {row}, column {column!r}"


def folded(text: str) -> str:
    """Return the text without its differences of case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def read_columns(path: Path) -> pd.DataFrame:
    """Return the file's table, indexed by each row's number as the user sees it: its line, in a text file."""
    return _read_once(path.absolute(), path.stat().st_mtime_ns)


@lru_cache(maxsize=2)  # A sweep is checked value by value.
def _read_once(path: Path, changed_ns: int) -> pd.DataFrame:
    if path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
        columns = [_from_parquet(path, values) for _, values in _read_parquet(path).items()]
    else:
        # `pandas.read_csv` must be told the separator, the decimal mark and the header's line. `read_sheet` finds them.
        sheet = read_sheet(path)
        if sheet.other_worksheets:
            others = ", ".join(map(repr, sheet.other_worksheets))
            _log.warning("%s: Read the worksheet %r, and not %s.", path.name, sheet.worksheet, others)
        text = pd.DataFrame(sheet.rows, index=sheet.lines, columns=sheet.header)
        columns = [_from_text(path, cells, sheet.number) for _, cells in text.items()]
    return pd.concat(columns, axis="columns") if columns else pd.DataFrame()


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        frame = pd.read_parquet(path)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path}: cannot be read as Parquet ({error}). Give a Parquet or CSV file.") from None
    frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)  # A named index is data.
    frame.index += 1
    frame.columns = [str(name) for name in frame.columns]
    return frame.dropna(axis="columns", how="all")


def _from_parquet(path: Path, values: pd.Series) -> pd.Series:
    if not pd.api.types.is_any_real_numeric_dtype(values):
        cells = values.astype(object).map(str).str.strip()
        return _from_text(path, cells.mask(values.isna(), ""), float)
    numbers = values.astype(float)
    is_infinite = np.isinf(numbers)
    if is_infinite.any():
        raise InputError(f"{place(path, is_infinite.idxmax(), values.name)}: the number is infinite. Correct it.")
    return numbers


def _from_text(path: Path, cells: pd.Series, number: Callable[[str], float]) -> pd.Series:
    """Return a text column as floats if all its cells are numbers, or as categories if many are not.

    Raise InputError if only a few are not, since those are probably typos.
    """
    is_filled = ~cells.isin(_MISSING)
    numbers = _as_numbers(path, cells, number)
    words = cells[is_filled & numbers.isna()]
    if words.empty:
        return numbers

    # A few slips of the hand must not turn numbers into text. Many unlike words do: ticket numbers, postcodes.
    largest_share_of_slips = 0.5 if words.nunique() <= 3 else 0.1
    if len(words) / is_filled.sum() <= largest_share_of_slips:
        raise InputError(
            f"{place(path, words.index[0], cells.name)}: {words.iloc[0]!r} is not a number, as the others there are. "
            "Correct it, or leave the cell empty."
        )
    categories = {cell: folded(cell) for cell in cells.unique() if cell}
    return cells.map(categories).astype("category")


def _as_numbers(path: Path, cells: pd.Series, number: Callable[[str], float]) -> pd.Series:
    """Convert the cells to floats with `number`, ignoring currency and percent signs. Any other text gives NaN."""
    distinct = cells.drop_duplicates()
    bare = distinct.str.replace(_UNIT_SIGNS, "", regex=True).str.strip()
    bare = bare.str.replace(_ACCOUNTANTS_MINUS, r"-\1\2", regex=True)
    numbers = {}
    for row, cell, bare_cell in zip(distinct.index, distinct.tolist(), bare.tolist(), strict=True):
        try:
            value = number(bare_cell)
        except UnclearNumber as error:
            raise InputError(f"{place(path, row, cells.name)}: {error}") from None
        except ValueError:
            continue
        if math.isfinite(value):
            numbers[cell] = value
    values = [numbers.get(cell, math.nan) for cell in cells.tolist()]
    return pd.Series(values, cells.index, dtype=float, name=cells.name)
