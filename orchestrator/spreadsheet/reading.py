"""Reads a file into a `Sheet`: splits it into rows, finds the header and squares off the rows under it."""

import os
from dataclasses import replace
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.spreadsheet import excel
from orchestrator.spreadsheet.header import TOP_ROWS, HeaderScore, count_numbers, header_index, is_units_row
from orchestrator.spreadsheet.sheet import Sheet, TextRow
from orchestrator.spreadsheet.text import split, table_text


def read_sheet(
    source: str | os.PathLike[str] | bytes, name: str | None = None, header_score: HeaderScore | None = None
) -> Sheet:
    """Read CSV, TSV, Markdown or Excel, told apart by content.

    `header_score` counts the column names in a row that the caller knows. It helps to find the header under title
    rows, and the right worksheet.
    """
    if isinstance(source, bytes):
        name = name or "the table"
        data = source
    else:
        name = name or os.fspath(source)
        data = _read_bytes(Path(source), name)
    if excel.is_workbook(data):
        return _sheet_from_workbook(data, name, header_score)
    return sheet_from_text(table_text(data, name), name, header_score)


def sheet_from_text(text: str, name: str, header_score: HeaderScore | None = None) -> Sheet:
    """Read a table from text that `table_text` returned."""
    rows, separator = split(text, name)
    sheet = _sheet_from_rows(rows, name, header_score)
    if separator == ";":
        # Spreadsheets write semicolons where the comma is the decimal mark, but so do programs that write points.
        return replace(sheet, usual_decimal=None)
    return sheet


def _read_bytes(path: Path, name: str) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}. Check the path.") from None


def _sheet_from_workbook(data: bytes, name: str, header_score: HeaderScore | None) -> Sheet:
    """Read the worksheet whose header scores best or, with no `header_score`, the longest."""
    filled = {title: rows for title, rows in excel.worksheets(data, name).items() if rows}
    if len(filled) < 2:
        only_rows = next(iter(filled.values()), [])
        return _sheet_from_rows(only_rows, name, header_score)

    def merit(title: str) -> int:
        if header_score is None:
            return len(filled[title])
        return max(header_score(row.cells) for row in filled[title][:TOP_ROWS])

    chosen = max(filled, key=merit)
    others = tuple(title for title in filled if title != chosen)
    sheet = _sheet_from_rows(filled[chosen], name, header_score)
    return replace(sheet, worksheet=chosen, other_worksheets=others)


def _sheet_from_rows(rows: list[TextRow], name: str, header_score: HeaderScore | None) -> Sheet:
    """Part a file's rows into title, header and data. Comments and repeats of the header are dropped."""
    rows = [row for row in rows if not row.cells[0].startswith("```")]
    if not rows:
        raise InputError(f"{name}: the file is empty. It needs a header, and rows under it.")
    index = header_index(rows, header_score or _knows_no_names)
    header = rows[index]
    titles, body = _merge_units_row(header.cells, rows[index + 1 :])

    repeated_headers = tuple(row.line for row in body if row.cells == header.cells)
    body = [row for row in body if row.cells != header.cells and not _is_comment(row.cells)]
    if not body:
        raise InputError(f"{name}: there is a header, on line {header.line}, but no rows under it.")

    cells = [_as_wide_as(header, row, name) for row in body]
    titles, cells = _without_empty_columns(titles, cells)
    return Sheet(
        name,
        header=[" ".join(title.split()) for title in titles],
        rows=cells,
        lines=[row.line for row in body],
        title=_as_one_line(rows[:index]),
        repeated_headers=repeated_headers,
    )


def _knows_no_names(cells: list[str]) -> int:
    return 0


def _merge_units_row(titles: list[str], body: list[TextRow]) -> tuple[list[str], list[TextRow]]:
    """If a row of units stands under the header, move it into the titles: `time` over `ms` becomes `time (ms)`."""
    if len(body) < 2 or not is_units_row(body[0].cells) or is_units_row(body[1].cells):
        return titles, body
    merged = list(titles)
    for column, cell in enumerate(body[0].cells[: len(titles)]):
        unit = cell.strip("()[]-")
        if unit:
            merged[column] += f" ({unit})"
    return merged, body[1:]


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") and not count_numbers(cells[1:])


def _as_wide_as(header: TextRow, row: TextRow, name: str) -> list[str]:
    """Return the row's cells, with empty ones added or cut at the end to match the header."""
    width = len(header.cells)
    if len(row.cells) == width:
        return row.cells
    if any(row.cells[width:]):
        raise InputError(
            f"{name}, line {row.line}: {len(row.cells)} cells under a header of {width} (line {header.line}). "
            "Name every column, and put quotes around a value that holds the separator."
        )
    padded = row.cells + [""] * width
    return padded[:width]


def _without_empty_columns(titles: list[str], rows: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    def is_filled(column: int) -> bool:
        return any(cells[column] for cells in rows)

    def kept_of(cells: list[str]) -> list[str]:
        return [cells[column] for column in kept]

    kept = [column for column in range(len(titles)) if is_filled(column)]
    if len(kept) == len(titles):
        return titles, rows
    return kept_of(titles), [kept_of(cells) for cells in rows]


def _as_one_line(rows: list[TextRow]) -> str:
    cells: list[str] = []
    for row in rows:
        cells += filter(None, row.cells)
    return " ".join(cells)
