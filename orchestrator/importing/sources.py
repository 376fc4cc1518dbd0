"""From a file of any kind, standard input or a DataFrame to one table, within the size limit."""

import contextlib
import io
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing import logs
from orchestrator.importing.choices import COUNT_IN_TEXT
from orchestrator.importing.roles import header_score, recognise
from orchestrator.spreadsheet import Sheet, cell_text, is_workbook, read_sheet, table_text

MAX_BYTES = 100_000_000
MAX_ROWS = 250_000
MAX_COLUMNS = 500
_TELLING = ("measure", "workers", "nodes")
_TOP_CHARACTERS = 100_000

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame


def name_of(source: Source) -> str:
    if isinstance(source, pd.DataFrame):
        return "the DataFrame"
    return "standard input" if source == "-" else os.fspath(source)


def open_table(source: Source, one_run: bool = False) -> Sheet | pd.DataFrame:
    """A DataFrame where the format has types, and otherwise text. The file of `one_run` need not count its workers."""
    name = name_of(source)
    table = source if isinstance(source, pd.DataFrame) else _parse(_read(source, name), name, one_run)
    rows, columns = table.shape if isinstance(table, pd.DataFrame) else (len(table.rows), len(table.header))
    _check_size(name, rows, columns)
    if not rows or not columns:
        raise InputError(f"{name}: the table has no rows. It needs one for each timing.")
    return table


def as_sheet(table: Sheet | pd.DataFrame, name: str) -> Sheet:
    if isinstance(table, Sheet):
        return table
    frame = table.reset_index(allow_duplicates=True) if any(table.index.names) else table
    header = [" ".join(map(str, title)) if isinstance(title, tuple) else str(title) for title in frame.columns]
    rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
    cells = [[cell_text(value) for value in row] for row in rows]
    return Sheet(name, header, cells, list(range(1, len(cells) + 1)), line_noun="row")


def _check_size(name: str, rows: int = 0, columns: int = 0, size_bytes: int = 0) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS or size_bytes > MAX_BYTES:
        raise InputError(
            f"{name}: too large. A table of timings may have {MAX_ROWS:,} rows, {MAX_COLUMNS} columns and "
            f"{MAX_BYTES // 10**6} MB. Keep one row for each run, or split it by model."
        )


def _read(source: str | os.PathLike[str], name: str) -> bytes:
    if source == "-":
        if sys.stdin.isatty():
            print("Paste the table, then press Ctrl-D.", file=sys.stderr)
        data = sys.stdin.buffer.read(MAX_BYTES + 1)
    else:
        try:
            with Path(source).expanduser().open("rb") as file:
                _check_size(name, size_bytes=os.fstat(file.fileno()).st_size)
                data = file.read(MAX_BYTES + 1)  # A pipe has no size to ask for.
        except OSError as error:
            raise InputError(f"{name}: cannot be read: {error.strerror}. Check the path.") from None
    _check_size(name, size_bytes=len(data))
    return data


def _parse(data: bytes, name: str, one_run: bool) -> Sheet | pd.DataFrame:
    if data.startswith(b"PAR1"):
        return _parquet(data, name)
    if not is_workbook(data):
        text = table_text(data, name)
        text = re.sub(r"(?m)^```.*", "", text)  # A code fence, copied along from a chat or a README.
        if re.match(r'\s*(\{\s*["}]|\[\s*[\[{\]])', text) or (
            text.strip() and name.lower().endswith((".json", ".jsonl"))
        ):
            return _json(text, name)
        _check_size(name, rows=text.count("\n") // 2)  # Empty lines are no rows: the exact count comes later.
        if log := _as_log(data, text, name, one_run):
            return log
    return read_sheet(data, name, header_score)


def _as_log(data: bytes, text: str, name: str, one_run: bool) -> Sheet | None:
    """None for a table, whose header names its columns and holds no timing."""
    top = text[:_TOP_CHARACTERS].rpartition("\n")[0] if len(text) > _TOP_CHARACTERS else text
    with contextlib.suppress(InputError):
        sheet = read_sheet(top.encode(), name, header_score)
        counts = sum(bool(COUNT_IN_TEXT.search(title) or title.isdigit()) for title in sheet.header)
        named = len(sheet.header) > 1 and (counts > 1 or any(recognise(title)[0] in _TELLING for title in sheet.header))
        if (
            named
            and not logs.timings(" ".join(sheet.header))
            and sum(any(row[1:]) for row in sheet.rows) * 2 > len(sheet.rows)
        ):
            return None
    rows = logs.timings(text)
    if not rows or not (one_run or all("gpus" in row for row in rows.values())):
        return None
    header = list(dict.fromkeys(title for row in rows.values() for title in row))
    return Sheet(
        name, header, [[row.get(title, "") for title in header] for row in rows.values()], list(rows), prose=True
    )


def _parquet(data: bytes, name: str) -> pd.DataFrame:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(io.BytesIO(data))
        _check_size(name, file.metadata.num_rows, file.metadata.num_columns)
        return file.read().to_pandas()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{name}: cannot be read as Parquet ({error}). Write or copy it again.") from None


def _json(text: str, name: str) -> pd.DataFrame:
    document = _json_value(text, name)
    if isinstance(document, dict) and {"format_version", "curves"} <= set(document):
        raise InputError(f"{name}: this is a summary, not timings. Give the results folder or the table behind it.")
    try:
        return _json_table(document)
    except (ValueError, TypeError, RecursionError):
        raise InputError(
            f'{name}: this JSON is not a table. Write a list of rows, like [{{"gpus": 1, "img/s": 210}}, ...].'
        ) from None


def _json_value(text: str, name: str, first_line: int = 1) -> Any:
    """One document, or the list of those that JSON Lines holds."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or "\n" not in text:
            line = first_line + error.lineno - 1
            raise InputError(f"{name}, line {line}: not valid JSON: {error.msg}. Mend it there.") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{name}: not a JSON table: {error}") from None
    _check_size(name, rows=text.count("\n") - 1)
    return [_json_value(row, name, line) for line, row in enumerate(text.split("\n"), 1) if row.strip()]


def _json_table(document: Any) -> pd.DataFrame:
    """Records, rows under a header, columns, or the layouts that pandas writes."""
    if isinstance(document, list):
        if all(isinstance(row, dict) for row in document):
            return pd.json_normalize(document, max_level=3).rename(columns=_leaf)
        if all(isinstance(row, list) for row in document):
            return pd.DataFrame(document[1:], columns=document[0])
    if not isinstance(document, dict):
        raise TypeError
    if {"columns", "data"} <= set(document):
        return pd.DataFrame(document["data"], columns=document["columns"])
    flat = pd.json_normalize(
        {name: value for name, value in document.items() if not isinstance(value, list)}, max_level=1
    )
    own = [_leaf(path) for path in flat if "." not in _leaf(path)]
    if any(recognise(name)[0] == "measure" for name in own):  # one run's record
        return _json_table([{name: value for name, value in document.items() if not isinstance(value, list)}])
    nested = [rows for rows in document.values() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    if len(nested) == 1:
        return _json_table(nested[0])
    if nested:
        return _json_table([{"name": key, **row} for key, rows in document.items() for row in rows])
    frame = pd.DataFrame(document)
    by_row = header_score([str(label) for label in frame.index[:MAX_COLUMNS]]) > header_score(list(document))
    return frame.T if by_row else frame


def _leaf(path: str) -> str:
    """`config.gpus` is `gpus`, while `params.depth` stays as the product's own tables name it."""
    return re.sub(r"^(config|args|settings|metrics|results?|summary)\.", "", path)
