"""Splits a text file into rows of cells, whether it is delimited, Markdown, box-drawn or aligned with spaces."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice

from orchestrator.decoding import decode
from orchestrator.errors import InputError
from orchestrator.spreadsheet.sheet import TextRow

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_INVISIBLE = re.compile("[\x00\x1a\ufeff\u200b\u200e\u200f]")
_LINE_END = re.compile(r"\r\r\n|\r\n?")
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)  # Excel's first line `sep=;`
_RULE = re.compile(r"[\s|:+=\-\u2500-\u257f]*")  # A line such as `|---|---|`
_PIPE = re.compile(r"(?<!\\)[|\u2502\u2503\u2551]")
_EMPHASIS = re.compile(r"(\*\*|__|\*|`)(.+)\1")
_SAMPLE_LINES = 200
_SAMPLE_LINE_LENGTH = 100_000


def table_text(data: bytes, name: str) -> str:
    """Return a file's text with plain line ends, and without colour codes or invisible characters."""
    text = decode(data)
    if text is None:
        raise InputError(f"{name}: this is not a text table. Save it as CSV or as an Excel workbook (.xlsx).")
    text = _COLOUR.sub("", text)
    text = _INVISIBLE.sub("", text)
    return _LINE_END.sub("\n", text)


def split(text: str, name: str) -> tuple[list[TextRow], str]:
    """Return the rows that hold anything, and their separator, which is a space for columns aligned by eye.

    Unless the file declares it, the separator is the character that cuts the most lines into one number of cells.
    If even that one fits only half of the lines, columns aligned with spaces are tried first.
    """
    declared = _DECLARED_SEPARATOR.match(text)
    if declared:
        rest = text[declared.end() - 1 :]  # The line's end stays, so that rows keep their numbers.
        return _delimited(rest, declared[1], name), declared[1]

    first_lines = islice(io.StringIO(text), _SAMPLE_LINES)
    sample = [line[:_SAMPLE_LINE_LENGTH] for line in first_lines if line.strip()]
    if _is_drawn(sample):
        return _piped(text), "|"

    # On a tie the rarer character wins: commas also stand in numbers and in prose.
    separator = max("\t;|,", key=lambda candidate: _regularity(sample, candidate))
    regularity = _regularity(sample, separator)
    if regularity <= len(sample) / 2:
        aligned = _aligned(text)
        if aligned:
            return aligned, " "
    if separator == "|":
        return _piped(text), "|"
    if regularity == 0:
        separator = ","
    return _delimited(text, separator, name), separator


def _is_drawn(sample: list[str]) -> bool:
    """Return whether these lines have Markdown's rule under the header, or the borders of a box."""
    if any(_PIPE.search(line) and "-" in line and _RULE.fullmatch(line) for line in sample):
        return True
    return sum("\u2502" in line for line in sample) > 1


def _regularity(sample: list[str], separator: str) -> int:
    """Count the lines that this separator cuts into the same number of cells."""
    if separator == "," and not any(re.search(r"\D,|,\D", line.strip()) for line in sample):
        return 0  # Commas only ever between digits may be part of numbers: they are the last resort.
    try:
        return _count_equally_wide(csv.reader(sample, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return 0


def _count_equally_wide(rows: Iterable[list[str]]) -> int:
    """Count the rows that have the commonest width, among those with more than one cell."""
    widths = Counter(len(cells) for cells in rows if len(cells) > 1)
    return max(widths.values(), default=0)


def _delimited(text: str, separator: str, name: str) -> list[TextRow]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != " ")
    rows = []
    line = 1
    try:
        for fields in reader:
            # After a quote that is never closed, the reader takes the rest of the file for the row's last field.
            ran_on = reader.line_num > line and fields and fields[-1].endswith("\n")
            if ran_on and not text.rstrip().endswith('"'):
                raise InputError(f"{name}, line {line}: a quotation mark is never closed. Close it or remove it.")
            cells = [field.strip() for field in fields]
            if any(cells):
                rows.append(TextRow(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: cannot be split into cells ({error}). Check its quotes.") from None
    return rows


def _piped(text: str) -> list[TextRow]:
    """Split a Markdown or box-drawn table. Prose around it has no pipes, and is left out."""
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        if not _PIPE.search(line) or _RULE.fullmatch(line):
            continue
        fields = _PIPE.split(line.strip())
        # A pipe at either end of the line is a border.
        start = 0 if fields[0] else 1
        end = None if fields[-1] else -1
        cells = [_without_markdown(field.strip()) for field in fields[start:end]]
        if any(cells):
            rows.append(TextRow(number, cells))
    return rows


def _without_markdown(cell: str) -> str:
    emphasised = _EMPHASIS.fullmatch(cell)
    if emphasised:
        cell = emphasised[2]
    cell = re.sub(r"<br ?/?>", " ", cell)
    return cell.replace("\\|", "|").strip()


def _aligned(text: str) -> list[TextRow]:
    """Split at runs of spaces, or else at single ones. Return no rows unless most then have the same width."""
    lines = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not _RULE.fullmatch(line) and not line.strip().startswith("```"):
            lines[number] = line.strip()
    for gap in (r"\s{2,}", r"\s+"):
        rows = [TextRow(number, re.split(gap, line)) for number, line in lines.items()]
        if _count_equally_wide(row.cells for row in rows) >= max(2, 0.6 * len(rows)):
            return rows
    return []
