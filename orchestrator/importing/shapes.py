"""Brings a table of any shape to one timing a row.

A table may be transposed, parted by headings, or wide: with a column of timings for each count of workers, for each
series or for each repeat. The columns of a wide table are stacked into one.
"""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from orchestrator.errors import InputError
from orchestrator.importing import choices
from orchestrator.importing.measures import best_measures
from orchestrator.importing.roles import REPEAT_NAME, TimingsColumn, assign, names_of, quoted, recognise, with_role
from orchestrator.importing.units import COUNT_IN_TEXT, Unit, unit_of, words_of
from orchestrator.spec.note import Note
from orchestrator.spreadsheet import Sheet

_SUMMARY = re.compile(r"(grand |sub ?)?totals?|sum|average|avg|mean|median", re.IGNORECASE)
_TIMINGS = ("measure", "speed-up")
_Value = TypeVar("_Value")
LongTable = tuple[Sheet, list[TimingsColumn]]
"""A table with one timing a row, and one column with the role `measure`. The sheet names the cells' places."""


def arrange(sheet: Sheet, stated: Mapping[str, str], notes: list[Note]) -> LongTable:
    """Give the columns their roles, and bring the table to one timing a row."""
    if _is_transposed(sheet):
        sheet = _transpose(sheet)
    sheet = sheet if sheet.prose else _data_rows(sheet, notes)
    columns = assign(sheet, stated)
    choices.settle(columns, sheet, notes)

    if not with_role(columns, "workers"):
        counts = _counts_in_headings(columns)
        if len(set(counts.values())) > 1:
            return _stack_counts(sheet, columns, counts, notes)
    if not with_role(columns, "workers", "nodes"):
        raise InputError(
            f"{sheet.name}: no column says how many GPUs or workers each row used, among {quoted(sheet.header)}. "
            "Head one 'gpus', or name it with --column NAME=workers."
        )

    measures = best_measures(columns, sheet, notes)
    # A measure may be a copy of a column that has another role. The copy shares that column's list of cells.
    measured_cells = {id(measure.cells) for measure in measures}
    others = [column for column in columns if column.role not in _TIMINGS and id(column.cells) not in measured_cells]
    if len(measures) == 1:
        return sheet, others + measures
    return _stack_series(sheet, others, measures, notes)


def _is_transposed(sheet: Sheet) -> bool:
    """Return whether the header is like `GPUs, 1, 2, 4`, so that each row is a quantity."""
    corner, *counts = sheet.header
    if len(counts) < 2 or not all(count.isdecimal() for count in counts):
        return False
    return recognise(corner).role in ("workers", "nodes")


def _transpose(sheet: Sheet) -> Sheet:
    header, *rows = [list(cells) for cells in zip(sheet.header, *sheet.rows, strict=True)]
    column_numbers = list(range(2, len(rows) + 2))
    return replace(sheet, header=header, rows=rows, lines=column_numbers, line_noun="column")


def _data_rows(sheet: Sheet, notes: list[Note]) -> Sheet:
    """Drop totals and footnotes. If headings or repeated headers part the rows, add a column `section`."""
    rows = []
    lines = []
    sections: list[str] = []
    summary_lines = []
    section = sheet.title
    headers_ahead = deque(sheet.repeated_headers)
    for row, line in zip(sheet.rows, sheet.lines, strict=True):
        while headers_ahead and line > headers_ahead[0]:
            headers_ahead.popleft()
            # A repeated header starts a section, unless a heading has just done so.
            if not sections or section == sections[-1]:
                section = f"from {sheet.line_noun} {line}"
        if _SUMMARY.fullmatch(row[0].rstrip(":")):
            summary_lines.append(line)
        elif _is_heading(row):
            section = row[0]
        else:
            rows.append(row)
            lines.append(line)
            sections.append(section)

    if not rows:
        raise InputError(f"{sheet.name}: no row under the header {quoted(sheet.header)} holds a timing.")
    if summary_lines:
        notes.append(Note("timings.summary_rows", line_noun=sheet.line_noun, line=summary_lines[0]))
    return _with_sections(replace(sheet, rows=rows, lines=lines), sections, notes)


def _is_heading(row: list[str]) -> bool:
    """Return whether the row has words in its first cell and nothing else. `4 GPUs` alone is a run with no timing."""
    first, *rest = row
    if not rest or any(rest):
        return False
    return any(map(str.isalpha, first)) and not COUNT_IN_TEXT.match(first)


def _with_sections(sheet: Sheet, sections: list[str], notes: list[Note]) -> Sheet:
    if len(set(sections)) == 1:
        return sheet
    notes.append(Note("timings.sections"))
    untitled = f"from {sheet.line_noun} {sheet.lines[0]}"
    rows = [[*row, section or untitled] for row, section in zip(sheet.rows, sections, strict=True)]
    return replace(sheet, header=[*sheet.header, "section"], rows=rows)


def _counts_in_headings(columns: list[TimingsColumn]) -> dict[TimingsColumn, str]:
    """Return the columns that are headed by a count of workers, each with that count as a `gpus` cell would give it."""
    counts = {}
    for column in columns:
        if column.role in ("ignore", "speed-up"):
            continue
        if column.stated and column.role != "measure":
            continue
        count = COUNT_IN_TEXT.search(column.name)
        if count:
            counts[column] = count[0]
        elif re.fullmatch(r"\d{1,5}(?: ?[x\u00d7] ?[A-Za-z].*|x)?", column.name):  # `4`, `4x`, `4x V100`
            counts[column] = column.name
        elif re.match(r"(?i)single[ -](gpu|card|worker)", column.name):
            counts[column] = "1"
    return counts


def _stack_counts(
    sheet: Sheet, columns: list[TimingsColumn], counts: dict[TimingsColumn, str], notes: list[Note]
) -> LongTable:
    """Stack a table that has a column for each count of workers, such as `model, 1 GPU, 2 GPUs`."""
    others = [column for column in columns if column not in counts]
    shared_unit = _shared_unit(list(counts), others, sheet.title)
    measures = []
    series = []  # What each heading says besides its count.
    for column, count in counts.items():
        remainder = " ".join(column.name.replace(count, " ").split()).strip(" ,_-@")
        series.append(remainder)
        if column.stated:
            measures.append(column)
        else:
            measures.append(replace(column, unit=unit_of(remainder) or shared_unit))

    corner = columns[0]
    if corner in others and corner.role == "measure":  # It is headed by the table's unit, and holds the models' names.
        others[0] = replace(corner, name="model", role="setting")
    notes.append(Note("timings.column_for_each_count", columns=names_of(measures)))
    others = [column for column in others if column.role not in _TIMINGS]
    return _stack(sheet, others, measures, _count_labels(list(counts.values()), series))


def _shared_unit(counted: list[TimingsColumn], others: list[TimingsColumn], title: str) -> Unit | None:
    """Return the unit for columns such as `4 GPUs` whose headings name none, or None if nothing gives one.

    It is a unit that the user stated for one of `counted`, or else that in the first other heading or in the title.
    """
    units = [column.unit for column in counted if column.stated]
    if not units:
        units = [unit_of(text) for text in (*names_of(others[:1]), title)]
    return next(filter(None, units), None)


def _count_labels(counts: list[str], series: list[str]) -> list[TimingsColumn]:
    role = "nodes" if all("node" in count.lower() for count in counts) else "workers"
    labels = [TimingsColumn(role, counts, role)]
    if len(set(counts)) < len(counts):
        labels.append(TimingsColumn("series", series, "setting"))
    return labels


def _stack_series(
    sheet: Sheet, others: list[TimingsColumn], measures: list[TimingsColumn], notes: list[Note]
) -> LongTable:
    """Stack several measures, as repeats if they are named like `run 1`, and otherwise as separate curves."""
    names = names_of(measures)
    if all(REPEAT_NAME.search(words_of(name)) for name in names):
        notes.append(Note("timings.columns_as_repeats", columns=names))
        return _stack(sheet, others, measures, [])
    notes.append(Note("timings.columns_as_curves", columns=names))
    return _stack(sheet, others, measures, [TimingsColumn("series", list(names), "setting")])


def _stack(
    sheet: Sheet, others: list[TimingsColumn], measures: list[TimingsColumn], labels: list[TimingsColumn]
) -> LongTable:
    """Turn each row into one row for each measure, as `pandas.melt` would, but in the order of the file's lines."""
    row_count = len(sheet.rows)
    width = len(measures)
    columns = [replace(column, cells=_repeat_each(column.cells, width)) for column in others]
    # A label has a cell for each measure, and says which of them a row came from.
    columns += [replace(label, cells=label.cells * row_count, stated=True) for label in labels]

    timings_by_row = zip(*(measure.cells for measure in measures), strict=True)
    timings = list(chain.from_iterable(timings_by_row))
    units = tuple(measure.unit for measure in measures) * row_count
    columns.append(replace(measures[0], cells=timings, role="measure", units=units))

    sheet = replace(sheet, rows=_repeat_each(sheet.rows, width), lines=_repeat_each(sheet.lines, width))
    return sheet, columns


def _repeat_each(values: list[_Value], times: int) -> list[_Value]:
    return list(chain.from_iterable([value] * times for value in values))
