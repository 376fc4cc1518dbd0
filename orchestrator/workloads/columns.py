"""The columns of a CSV, Excel or Parquet file, each as numbers or as text."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from orchestrator.errors import InputError
from orchestrator.spreadsheet import UnclearNumber, read_sheet

_MISSING = ("", "NA", "NaN", "nan", "NULL")  # As R, NumPy and databases write it.
_SIGNS = re.compile("[%$\u20ac\u00a3\u00a5]")
_ACCOUNTANTS_MINUS = re.compile(r"\((.+)\)|(.+)-")


@dataclass(frozen=True)
class Column:
    name: str
    values: np.ndarray
    """Floats, NaN where a cell is empty. Text is numbered from 0, in alphabetical order."""
    is_text: bool = False


@dataclass(frozen=True)
class Columns:
    columns: list[Column]
    rows: Sequence[int]
    """Each row's number as the user sees it: its line, in a text file."""
    notes: tuple[str, ...] = ()


def place(path: Path, row: int, column: str) -> str:
    return f"{path}, row {row}, column {column!r}"


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def read_columns(path: Path) -> Columns:
    return _read_once(path.absolute(), path.stat().st_mtime_ns)


@lru_cache(maxsize=2)  # A sweep is checked value by value.
def _read_once(path: Path, changed_ns: int) -> Columns:
    if path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(path)
    sheet = read_sheet(path)
    columns = [
        _from_cells(path, name, cells, sheet.lines, sheet.number)
        for name, cells in zip(sheet.header, zip(*sheet.rows, strict=True), strict=True)
    ]
    return Columns(columns, sheet.lines, sheet.notes)


def _read_parquet(path: Path) -> Columns:
    import pyarrow as pa
    from pyarrow import parquet, types

    try:
        table = parquet.read_table(path)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path}: cannot be read as Parquet ({error}). Give a Parquet or CSV file.") from None
    columns, rows = [], range(1, table.num_rows + 1)
    for name, data in zip(table.column_names, table.columns, strict=True):
        if name.startswith("__index_level_") or data.null_count == len(data):
            continue
        if types.is_integer(data.type) or types.is_floating(data.type):
            values = data.to_numpy().astype(np.float64)
            if len(infinite := np.flatnonzero(np.isinf(values))):
                raise InputError(f"{place(path, rows[infinite[0]], name)}: the number is infinite. Correct it.")
            columns.append(Column(name, values))
        else:
            cells = ["" if value is None else str(value).strip() for value in data.to_pylist()]
            columns.append(_from_cells(path, name, cells, rows, float))
    return Columns(columns, rows)


def _from_cells(
    path: Path, name: str, cells: Sequence[str], rows: Sequence[int], number: Callable[[str], float]
) -> Column:
    counts, numbers, unread = Counter(cells), dict.fromkeys(_MISSING, math.nan), {}
    for cell in [cell for cell in counts if cell not in numbers]:
        try:
            numbers[cell] = _finite(number, cell)
        except UnclearNumber as error:
            raise InputError(f"{place(path, rows[cells.index(cell)], name)}: {error}") from None
        except ValueError:
            unread[cell] = counts[cell]
    if not unread:
        return Column(name, np.array([numbers[cell] for cell in cells]))
    # A few slips of the hand must not turn numbers into text. Many unlike words do: ticket numbers, postcodes.
    share_unread = sum(unread.values()) / (len(cells) - sum(counts[cell] for cell in _MISSING))
    if share_unread <= (0.5 if len(unread) <= 3 else 0.1):
        cell = next(iter(unread))
        raise InputError(
            f"{place(path, rows[cells.index(cell)], name)}: {cell!r} is not a number, as the others there are. "
            "Correct it, or leave the cell empty."
        )
    words = {cell: folded(cell) for cell in counts if cell}
    codes = {word: code for code, word in enumerate(sorted(set(words.values())))}
    return Column(name, np.array([codes[words[cell]] if cell else math.nan for cell in cells], float), is_text=True)


def _finite(number: Callable[[str], float], cell: str) -> float:
    try:
        value = number(cell)
    except ValueError:
        bare = _SIGNS.sub("", cell).strip()  # Columns are standardised, so their unit doesn't matter.
        owed = _ACCOUNTANTS_MINUS.fullmatch(bare)
        value = -number((owed[1] or owed[2]).strip()) if owed else number(bare)
    if not math.isfinite(value):
        raise ValueError(cell)
    return value
