"""Finds the table in a file: its header, its rows and its decimal mark."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.spreadsheet import excel, numbers, text
from orchestrator.spreadsheet.text import Row

_NUMERIC = re.compile(r"[-+~\u2212]?\s?[.,]?\d")
_UNIT = re.compile(r"[(\[].*[)\]]|[\w.]+/\w+|[mun\u00b5]?s|sec(ond)?s?|min(ute)?s?|h|hours?|[%#-]|[kmg]i?b", re.I)
# In a column of devices, `0,1` is no decimal comma.
_LISTS_IDS = re.compile(r"(?i)(?<![a-z])(?:ids?|devices|ranks)(?![a-z])")
_LIST = re.compile(r"^\d{1,2}(?:,\d{1,2}){2,}$", re.MULTILINE)
_TOP_ROWS = 40
"""The header is looked for among this many rows."""

HeaderScore = Callable[[list[str]], int]


@dataclass(frozen=True)
class Sheet:
    """Every row has as many cells as the header. Cells are stripped, and empty rows and columns are gone."""

    name: str
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    """Each row's line in the file."""
    usual_decimal: str | None = "."
    """The decimal mark where no number in the file shows it. None where either is likely."""
    notes: tuple[str, ...] = ()
    """What was left out."""
    title: str = ""
    """The text above the header."""
    repeated_headers: tuple[int, ...] = ()
    """The lines on which the header stands again, as where tables were joined."""
    line_noun: str = "line"
    places: Sequence[str] = ()
    """Of a table that was joined from files: the file and line that each of `lines` stands for."""
    prose: bool = False
    """Its figures were picked from running text."""

    @cached_property
    def columns(self) -> list[list[str]]:
        return [list(column) for column in zip(*self.rows, strict=True)]

    @cached_property
    def decimal(self) -> str | None:
        columns = zip(self.header, map("\n".join, self.columns), strict=False)
        telling = [cells for title, cells in columns if not (_LISTS_IDS.search(title) or _LIST.search(cells))]
        proven = numbers.proven_marks("\n".join(telling))
        if len(proven) == 1:
            return proven.pop()
        return None if proven else self.usual_decimal

    def place(self, row: int) -> str:
        """Where `rows[row]` is, to start a message with."""
        line = self.lines[row]
        return self.places[line - 1] if self.places else f"{self.name}, {self.line_noun} {line}"

    def number(self, text: str) -> float:
        """Raises ValueError if it is not a finite number: `UnclearNumber` if it could be either of two."""
        return numbers.parse_number(text, self.decimal)


def read_sheet(
    source: str | os.PathLike[str] | bytes, name: str | None = None, header_score: HeaderScore | None = None
) -> Sheet:
    """Reads CSV, TSV, Markdown or Excel, told apart by content.

    `header_score` counts the column names in a row that the caller knows: it helps to find the header under title
    rows, and the right worksheet.
    """
    name = name or ("the table" if isinstance(source, bytes) else os.fspath(source))
    data = source if isinstance(source, bytes) else _read(Path(source), name)
    score = header_score or (lambda cells: 0)
    if not excel.is_workbook(data):
        rows, separator = text.split(text.table_text(data, name), name)
        # Spreadsheets write semicolons where the comma is the decimal mark, but so do programs that write points.
        return _table(rows, name, score, None if separator == ";" else ".")
    filled = {title: rows for title, rows in excel.worksheets(data, name).items() if rows}
    if len(filled) < 2:
        return _table(next(iter(filled.values()), []), name, score, ".")

    def merit(title: str) -> tuple[int, int]:
        rows = filled[title]
        return max(score(cells) for _, cells in rows[:_TOP_ROWS]), 0 if header_score else len(rows)

    title = max(filled, key=merit)
    others = ", ".join(f"'{other}'" for other in filled if other != title)
    return _table(filled[title], name, score, ".", (f"Read the worksheet '{title}', and not {others}.",))


def _read(path: Path, name: str) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}. Check the path.") from None


def _table(rows: list[Row], name: str, score: HeaderScore, decimal: str | None, notes: tuple[str, ...] = ()) -> Sheet:
    rows = [row for row in rows if not row[1][0].startswith("```")]
    if not rows:
        raise InputError(f"{name}: the file is empty. It needs a header, and rows under it.")
    at = _header_index(rows, score)
    header, body = rows[at][1], rows[at + 1 :]
    if len(body) > 1 and _is_units(body[0][1]) and not _is_units(body[1][1]):
        units = [unit.strip("()[]-") for unit in body.pop(0)[1]] + [""] * len(header)
        header = [f"{title} ({unit})" if unit else title for title, unit in zip(header, units, strict=False)]
    again = tuple(line for line, cells in body if cells == rows[at][1])
    body = [row for row in body if row[1] != rows[at][1] and not _is_comment(row[1])]
    if not body:
        raise InputError(f"{name}: there is a header, on line {rows[at][0]}, but no rows under it.")

    width = len(header)
    for line, cells in body:
        if len(cells) != width:
            if any(cells[width:]):
                raise InputError(
                    f"{name}, line {line}: {len(cells)} cells under a header of {width} (line {rows[at][0]}). "
                    "Name every column, and put quotes around a value that holds the separator."
                )
            cells[:] = (cells + [""] * width)[:width]
    table = [cells for _, cells in body]
    kept = [column for column in range(width) if any(cells[column] for cells in table)]
    if len(kept) < width:
        table = [[cells[column] for column in kept] for cells in table]
    header = [" ".join(header[column].split()) for column in kept]
    above = " ".join(cell for _, cells in rows[:at] for cell in cells if cell)
    return Sheet(name, header, table, [line for line, _ in body], decimal, notes, above, again)


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") and not any(_NUMERIC.match(cell) for cell in cells[1:])


def _is_units(cells: list[str]) -> bool:
    return any(len(cell) > 1 or cell.isalpha() for cell in cells) and all(_UNIT.fullmatch(c) for c in cells if c)


def _header_index(rows: list[Row], score: HeaderScore) -> int:
    top = [cells for _, cells in rows[:_TOP_ROWS]]
    filled = [sum(map(bool, cells)) for cells in top]
    usual = Counter(sum(map(bool, cells)) for _, cells in rows[-200:]).most_common()
    width = max(usual, key=lambda item: (item[0] > 1, item[1], item[0]))[0]
    wide = [index for index, count in enumerate(filled) if count >= min(2, width) and count > width / 2] or [0]

    best = max(wide, key=lambda index: score(top[index]))
    if score(top[best]) > 1:
        return best
    # The header is the last row of words that stands right above the first numbers.
    numeric = [sum(bool(_NUMERIC.match(cell)) for cell in cells) for cells in top]
    usual_numbers = Counter(numeric[len(numeric) // 2 :]).most_common(1)[0][0]
    first_data = next((index for index in wide if numeric[index] and numeric[index] >= usual_numbers), wide[0])
    above = [i for i in wide if i < first_data and filled[i] >= width - 1 and not _is_units(top[i])]
    fullest = max((filled[index] for index in above), default=0)
    words = [index for index in above if filled[index] == fullest and not numeric[index]]
    # A row of data whose numbers are missing looks like a header too, so prefer one that opens a block of lines.
    opening = [index for index in words if index == 0 or rows[index][0] - rows[index - 1][0] > 1]
    return (opening or words or above or wide[:1])[-1]
