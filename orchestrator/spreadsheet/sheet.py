"""Holds a table as text cells, with what is needed to read its numbers and to name its places in messages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from orchestrator.spreadsheet import numbers

# In a column that lists devices, `0,1` shows no decimal comma. Its title or a longer list gives such a column away.
_TITLE_OF_LISTS = re.compile(r"(?i)(?<![a-z])(?:ids?|devices|ranks)(?![a-z])")
_LIST = re.compile(r"^\d{1,2}(?:,\d{1,2}){2,}$", re.MULTILINE)


class TextRow(NamedTuple):
    """One row of a file, before it is known whether it is a title, the header or data."""

    line: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    """A sheet is a header and rows of the same length. Cells are stripped, and empty rows and columns are gone."""

    name: str
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    """Each row's line in the file."""
    usual_decimal: str | None = "."
    """The decimal mark where no number in the file shows it. None where either is likely."""
    title: str = ""
    """The text above the header."""
    repeated_headers: tuple[int, ...] = ()
    """The lines on which the header stands again, as where tables were joined."""
    worksheet: str = ""
    """The worksheet that was chosen, if the file is a workbook that has several."""
    other_worksheets: tuple[str, ...] = ()
    """The worksheets that hold something too, and were not read."""
    line_noun: str = "line"
    """What messages call one of `lines`: a line, a row or a column."""
    places: Sequence[str] = ()
    """For a table that was joined from files, the file and line that each of `lines` stands for."""
    prose: bool = False
    """Whether the figures were picked from running text."""

    @cached_property
    def columns(self) -> list[list[str]]:
        return [list(column) for column in zip(*self.rows, strict=True)]

    @cached_property
    def decimal(self) -> str | None:
        """Return the decimal mark that the cells show, or the usual one. It is None if they show both."""
        evidence = []
        for title, column in zip(self.header, self.columns, strict=False):
            cells = "\n".join(column)
            if not _TITLE_OF_LISTS.search(title) and not _LIST.search(cells):
                evidence.append(cells)
        marks = numbers.proven_marks("\n".join(evidence))
        if not marks:
            return self.usual_decimal
        if len(marks) == 1:
            return marks.pop()
        return None

    def place(self, row: int) -> str:
        """Say where `rows[row]` is in the user's file, to start a message with."""
        line = self.lines[row]
        if self.places:
            return self.places[line - 1]
        return f"{self.name}, {self.line_noun} {line}"

    def number(self, text: str) -> float:
        """Read a cell as a finite number, or raise ValueError: `UnclearNumber` for 1,480 with no known decimal mark."""
        return numbers.parse_number(text, self.decimal)
