"""Opens a file of any kind, standard input or a DataFrame as one table."""

import io
import os
import re
import sys
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TypeAlias

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing import json_tables, logs
from orchestrator.importing.limits import MAX_BYTES, check_size
from orchestrator.importing.roles import header_score, recognise
from orchestrator.importing.units import COUNT_IN_TEXT, WORKER
from orchestrator.results.tables import with_none
from orchestrator.spec.note import Note
from orchestrator.spreadsheet import Sheet, cell_text, is_workbook, read_sheet, sheet_from_text, table_text

_TOP_CHARACTERS = 100_000
"""This much of a text is enough to tell a table from a log."""

TimingsSource: TypeAlias = str | os.PathLike[str] | pd.DataFrame


class OpenedTable(NamedTuple):
    """A source's table as it was read, before its columns are given roles."""

    table: Sheet | pd.DataFrame
    """A DataFrame where the format has types, and otherwise text."""
    place: str
    """What messages call the source."""
    notes: tuple[Note, ...] = ()
    """Notes on what was not read, such as other worksheets."""


def open_table(source: TimingsSource, one_run: bool = False) -> OpenedTable:
    """Read a file, standard input (`-`) or a DataFrame as one table. Raise InputError if it is empty or too large.

    With `one_run`, the source is a single run, so a log is accepted even if it names no count of workers.
    """
    table: Sheet | pd.DataFrame
    if isinstance(source, pd.DataFrame):
        place = "the DataFrame"
        table = source
    elif source == "-":
        place = "standard input"
        if sys.stdin.isatty():
            print("Paste the table, then press Ctrl-D.", file=sys.stderr)
        table = _parse(sys.stdin.buffer.read(MAX_BYTES + 1), place, one_run)
    else:
        place = os.fspath(source)
        table = _parse(_read_file(Path(source), place), place, one_run)

    rows, columns = table.shape if isinstance(table, pd.DataFrame) else (len(table.rows), len(table.header))
    check_size(place, rows=rows, columns=columns)
    if not rows or not columns:
        raise InputError(f"{place}: the table has no rows. It needs one for each timing.")
    if isinstance(table, Sheet) and table.other_worksheets:
        note = Note("timings.worksheet", chosen=table.worksheet, others=table.other_worksheets)
        return OpenedTable(table, place, (note,))
    return OpenedTable(table, place)


def as_sheet(table: Sheet | pd.DataFrame, place: str) -> Sheet:
    """Return the table as a `Sheet` of text cells, named `place`. A DataFrame's named index becomes a column."""
    if isinstance(table, Sheet):
        return table
    frame = table.reset_index(allow_duplicates=True) if any(table.index.names) else table
    header = [" ".join(map(str, levels)) if isinstance(levels, tuple) else str(levels) for levels in frame.columns]
    rows = [list(map(cell_text, row)) for row in with_none(frame).to_numpy().tolist()]
    return Sheet(place, header, rows, list(range(1, len(rows) + 1)), line_noun="row")


def _read_file(path: Path, place: str) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            check_size(place, size_bytes=os.fstat(file.fileno()).st_size)
            return file.read(MAX_BYTES + 1)  # A pipe has no size to ask for.
    except OSError as error:
        raise InputError(f"{place}: cannot be read: {error.strerror}. Check the path.") from None


def _parse(data: bytes, place: str, one_run: bool) -> Sheet | pd.DataFrame:
    """Read Parquet, Excel, JSON, a log or a text table, told apart by content."""
    check_size(place, size_bytes=len(data))
    if data.startswith(b"PAR1"):
        return _read_parquet(data, place)
    if is_workbook(data):
        return read_sheet(data, place, header_score)

    text = table_text(data, place)
    unfenced = re.sub(r"(?m)^```.*", "", text) if "```" in text else text  # as copied from a chat or a README
    if json_tables.is_json(unfenced, place):
        return json_tables.read_json(unfenced, place)
    check_size(place, rows=unfenced.count("\n") // 2)  # Empty lines are no rows: the exact count comes later.
    top = _top_as_table(unfenced, place)
    log = None if top and _names_columns(top.header) else logs.read_log(unfenced, place)
    if log and (one_run or any(row[1] for row in log.rows)):
        return log
    if log and not top:
        raise InputError(
            f"{log.place(0)}: nothing says how many GPUs this timing is of. Put a line such as `2 GPUs` above each "
            "run, or give a file for each, named like 2gpu.log."
        )
    return sheet_from_text(text, place, header_score)


def _top_as_table(text: str, place: str) -> Sheet | None:
    """Return the start of a text if that is a table: its header holds no timing, and rows of cells follow."""
    if len(text) > _TOP_CHARACTERS:
        text, _, _ = text[:_TOP_CHARACTERS].rpartition("\n")
    try:
        sheet = sheet_from_text(text, place, header_score)
    except InputError:
        return None
    split_rows = [row for row in sheet.rows if any(row[1:])]
    return sheet if len(split_rows) > len(sheet.rows) / 2 and not logs.read_log(" ".join(sheet.header), place) else None


def _names_columns(header: list[str]) -> bool:
    """Return whether a row names a measure or a count, or is the header of a table with a column for each count."""
    if any(first.isdigit() and re.match(WORKER, second.lower()) for first, second in pairwise(header)):
        return False  # This is a log's line such as `2 GPUs`, split at its spaces.
    counts = [title for title in header if COUNT_IN_TEXT.search(title)]
    counts += [title for pair in pairwise(header) if "".join(pair).isdigit() for title in pair]
    return len(counts) > 1 or any(recognise(title).role in ("measure", "workers", "nodes") for title in header)


def _read_parquet(data: bytes, place: str) -> pd.DataFrame:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(io.BytesIO(data))
        check_size(place, rows=file.metadata.num_rows, columns=file.metadata.num_columns)
        return file.read().to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{place}: cannot be read as Parquet ({error}). Write or copy it again.") from None
