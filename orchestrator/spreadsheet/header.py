"""Finds the header among the first rows of a file, under any titles and remarks."""

import re
from collections import Counter
from collections.abc import Callable

from orchestrator.spreadsheet.sheet import TextRow

HeaderScore = Callable[[list[str]], int]
"""Counts the cells of a row that the caller knows as names of columns."""

TOP_ROWS = 40
"""The header is looked for among this many rows."""

_LAST_ROWS = 200
_STARTS_AS_NUMBER = re.compile(r"[-+~\u2212]?\s?[.,]?\d")
_UNIT = re.compile(r"[(\[].*[)\]]|[\w.]+/\w+|[mun\u00b5]?s|sec(ond)?s?|min(ute)?s?|h|hours?|[%#-]|[kmg]i?b", re.I)


def header_index(rows: list[TextRow], score: HeaderScore) -> int:
    """Return the index of the header among `rows`.

    Only a row that fills over half of the table's width can be the header, which rules out titles. Of these, the one
    with the highest `score` wins, if that is at least 2. Otherwise it is the last full row of words above the data.
    """
    width = _table_width(rows)
    candidates = []
    for index, row in enumerate(rows[:TOP_ROWS]):
        filled = _count_filled(row.cells)
        if filled >= min(2, width) and filled > width / 2:
            candidates.append(index)
    if not candidates:
        return 0

    best = max(candidates, key=lambda index: score(rows[index].cells))
    if score(rows[best].cells) > 1:
        return best
    return _last_words_above_numbers(rows[:TOP_ROWS], candidates, width)


def _table_width(rows: list[TextRow]) -> int:
    """Return the commonest count of filled cells in the last rows. Lone cells, such as footnotes, count last."""
    frequency = Counter(_count_filled(row.cells) for row in rows[-_LAST_ROWS:])
    return max(frequency, key=lambda width: (width > 1, frequency[width], width))


def _last_words_above_numbers(rows: list[TextRow], candidates: list[int], width: int) -> int:
    """Return the index of the last full row of words that stands above the first row of data."""
    first_data = _first_data_row(rows, candidates)
    filled = [_count_filled(row.cells) for row in rows]
    above = [index for index in candidates if index < first_data and filled[index] >= width - 1]
    above = [index for index in above if not is_units_row(rows[index].cells)]
    if not above:
        return candidates[0]

    fullest = max(filled[index] for index in above)
    of_words = [index for index in above if filled[index] == fullest and not count_numbers(rows[index].cells)]
    # A row of data whose numbers are missing looks like a header too, so prefer one that opens a block of lines.
    opening = [index for index in of_words if _opens_block(rows, index)]
    return (opening or of_words or above)[-1]


def _first_data_row(rows: list[TextRow], candidates: list[int]) -> int:
    """Return the first candidate that has as many numbers as is usual in the lower half of the rows."""
    numbers = [count_numbers(row.cells) for row in rows]
    lower_half = numbers[len(numbers) // 2 :]
    usual, _ = Counter(lower_half).most_common(1)[0]
    for index in candidates:
        if numbers[index] >= max(1, usual):
            return index
    return candidates[0]


def _opens_block(rows: list[TextRow], index: int) -> bool:
    """Return whether the row is the first, or follows a gap in the file's lines, such as a blank line."""
    return index == 0 or rows[index].line > rows[index - 1].line + 1


def _count_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def count_numbers(cells: list[str]) -> int:
    return sum(1 for cell in cells if _STARTS_AS_NUMBER.match(cell))


def is_units_row(cells: list[str]) -> bool:
    """Return whether a row holds only units, such as `ms` or `img/s`. A row of lone dashes is no such row."""
    if not any(len(cell) > 1 or cell.isalpha() for cell in cells):
        return False
    return all(_UNIT.fullmatch(cell) for cell in cells if cell)
