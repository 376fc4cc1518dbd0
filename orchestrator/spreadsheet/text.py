"""From the bytes of a text file to rows of cells: the text, then its separator."""

import csv
import io
import re
from collections import Counter
from itertools import islice

from orchestrator.decoding import decode
from orchestrator.errors import InputError

Row = tuple[int, list[str]]
"""A row's line in the file, and its cells."""

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_INVISIBLE = re.compile("[\x00\x1a\ufeff\u200b\u200e\u200f]")
_RULE = re.compile(r"[\s|:+=\-\u2500-\u257f]*")
_PIPE = re.compile(r"(?<!\\)[|\u2502\u2503\u2551]")
_EMPHASIS = re.compile(r"(\*\*|__|\*|`)(.+)\1")
_SAMPLE_LINES = 200


def table_text(data: bytes, name: str) -> str:
    """The text, less colour codes and invisible characters."""
    text = decode(data)
    head = text[:4096]
    if len(re.findall("[\x00-\x08\x0e-\x19\ufffd]", head)) > max(2, len(head) // 50):
        raise InputError(f"{name}: this is not a text table. Save it as CSV or as an Excel workbook (.xlsx).")
    text = _INVISIBLE.sub("", _COLOUR.sub("", text))
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def split(text: str, name: str) -> tuple[list[Row], str]:
    """The rows that hold anything, and the separator: a space for columns aligned by eye."""
    if declared := re.match(r'"?sep=(.)"?[,;\t ]*\n', text, re.IGNORECASE):
        return _delimited(text[declared.end() - 1 :], declared[1], name), declared[1]
    sample = [line[:100_000] for line in islice(io.StringIO(text), _SAMPLE_LINES) if line.strip()]
    is_ruled = any(_PIPE.search(line) and "-" in line and _RULE.fullmatch(line) for line in sample)
    if is_ruled or sum("\u2502" in line for line in sample) > 1:
        return _piped(text), "|"
    # On a tie the rarer character wins: commas also stand in numbers and in prose.
    separator = max("\t;|,", key=lambda candidate: _regularity(sample, candidate))
    if _regularity(sample, separator) <= len(sample) / 2 and (aligned := _aligned(text)):
        return aligned, " "
    if separator == "|":
        return _piped(text), "|"
    if not _regularity(sample, separator):
        separator = ","
    return _delimited(text, separator, name), separator


def _regularity(sample: list[str], separator: str) -> int:
    """How many lines this separator cuts into one number of cells."""
    if separator == "," and not any(re.search(r"\D,|,\D", line.strip()) for line in sample):
        return 0  # Commas only ever between digits may be part of numbers: they are the last resort.
    try:
        rows = list(csv.reader(sample, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return 0
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(widths.values(), default=0)


def _delimited(text: str, separator: str, name: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != " ")
    rows, line = [], 1
    try:
        for raw in reader:
            cells = list(map(str.strip, raw))
            if reader.line_num > line and raw and raw[-1].endswith("\n") and not text.rstrip().endswith('"'):
                raise InputError(f"{name}, line {line}: a quotation mark is never closed. Close it or remove it.")
            if any(cells):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: cannot be split into cells ({error}). Check its quotes.") from None
    return rows


def _piped(text: str) -> list[Row]:
    """Markdown and box-drawn tables. Prose around them has no pipes, and is left out."""
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        if not _PIPE.search(line) or _RULE.fullmatch(line):
            continue
        cells = _PIPE.split(line.strip())
        cells = cells[0 if cells[0] else 1 : None if cells[-1] else -1]
        cells = [_unformatted(cell.strip()) for cell in cells]
        if any(cells):
            rows.append((number, cells))
    return rows


def _unformatted(cell: str) -> str:
    emphasised = _EMPHASIS.fullmatch(cell)
    return re.sub(r"<br ?/?>", " ", emphasised[2] if emphasised else cell).replace("\\|", "|").strip()


def _aligned(text: str) -> list[Row]:
    """Columns parted by runs of spaces, or by single ones where every line then has as many cells."""
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if not _RULE.fullmatch(line)]
    lines = [(n, line) for n, line in lines if not line.startswith("```")]
    for gap in (r"\s{2,}", r"\s+"):
        rows = [(n, re.split(gap, line)) for n, line in lines]
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        if widths and max(widths.values()) >= max(2, 0.6 * len(rows)):
            return rows
    return []
