"""Brings a table of any shape to one timing a row."""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from orchestrator.errors import InputError
from orchestrator.importing import choices
from orchestrator.importing.roles import Column, assign, quoted, recognise, with_role
from orchestrator.importing.units import unit_of, words_of
from orchestrator.results.tables import Note
from orchestrator.spreadsheet import Sheet

_SUMMARY = re.compile(r"(grand |sub ?)?totals?|sum|average|avg|mean|median", re.IGNORECASE)


def arrange(sheet: Sheet, stated: Mapping[str, str], warnings: list[str]) -> tuple[Sheet, list[Column]]:
    """The columns, of which exactly one is the `measure`, and a sheet whose lines match their cells."""
    if _is_transposed(sheet):
        header, *rows = map(list, zip(sheet.header, *sheet.rows, strict=True))
        sheet = replace(sheet, header=header, rows=rows, lines=list(range(2, len(rows) + 2)), line_noun="column")
    sheet = _data_rows(sheet, warnings)
    columns = assign(sheet, stated)
    choices.settle(columns, sheet, warnings)
    if not with_role(columns, "workers") and (counts := _worker_headings(columns)):
        return _from_wide(sheet, columns, counts, warnings)
    if not with_role(columns, "workers", "nodes"):
        raise InputError(
            f"{sheet.name}: no column says how many GPUs or workers each row used, among {quoted(sheet.header)}. "
            "Head one 'gpus', or name it with --column NAME=workers."
        )
    measures = choices.best_measures(columns, sheet, warnings)
    rest = [column for column in columns if column.role not in ("measure", "speed-up")]
    rest = [column for column in rest if not any(column.cells is measure.cells for measure in measures)]
    if len(measures) == 1:
        return sheet, [*rest, *measures]
    are_repeats = all(choices.REPEAT_NAME.search(words_of(column.name)) for column in measures)
    as_what = "repeats" if are_repeats else "separate curves"
    warnings.append(Note(f"Read {quoted([column.name for column in measures])} as {as_what}."))
    labels = {} if are_repeats else {("series", "setting"): [column.name for column in measures]}
    return _melt(sheet, rest, measures, labels)


def _is_transposed(sheet: Sheet) -> bool:
    """The header is `GPUs, 1, 2, 4`, and each row is a quantity."""
    corner, *counts = sheet.header
    counted = len(counts) > 1 and all(count.isdecimal() for count in counts)
    return counted and recognise(corner)[0] in ("workers", "nodes")


def _data_rows(sheet: Sheet, warnings: list[str]) -> Sheet:
    """Drops totals and footnotes. Headings and repeated headers between rows become a column."""
    sections: list[str] = []
    rows, lines, dropped = [], [], []
    section, headers = sheet.title, deque(sheet.repeated_headers)
    for row, line in zip(sheet.rows, sheet.lines, strict=True):
        while headers and line > headers[0]:
            headers.popleft()
            if not sections or section == sections[-1]:
                section = f"from {sheet.line_noun} {line}"
        is_alone = len(row) > 1 and not any(row[1:])
        if _SUMMARY.fullmatch(row[0].rstrip(":")):
            dropped.append(line)
        elif is_alone and any(map(str.isalpha, row[0])) and not choices.COUNT_IN_TEXT.match(row[0]):
            section = row[0]
        else:
            rows.append(row)
            lines.append(line)
            sections.append(section)
    if not rows:
        raise InputError(f"{sheet.name}: no row under the header {quoted(sheet.header)} holds a timing.")
    if dropped:
        warnings.append(Note(f"Left out {sheet.line_noun} {dropped[0]} and any like it: it sums up other rows."))
    if len(set(sections)) == 1:
        return replace(sheet, rows=rows, lines=lines)
    warnings.append(
        "Headings part the table into sections, read as separate curves. --column section=ignore joins them."
    )
    untitled = f"from {sheet.line_noun} {lines[0]}"
    rows = [[*row, section or untitled] for row, section in zip(rows, sections, strict=True)]
    return replace(sheet, header=[*sheet.header, "section"], rows=rows, lines=lines)


def _worker_headings(columns: list[Column]) -> list[tuple[Column, str]]:
    """The columns of a wide table, each with its count as a cell of a `gpus` column would give it."""
    found = []
    for column in columns:
        if column.role in ("ignore", "speed-up") or (column.stated and column.role != "measure"):
            continue
        if heading := choices.COUNT_IN_TEXT.search(column.name):
            found.append((column, heading[0]))
        elif re.fullmatch(r"\d{1,5}(?: ?[x\u00d7] ?[A-Za-z].*|x)?", column.name):
            found.append((column, column.name))
        elif re.match(r"(?i)single[ -](gpu|card|worker)", column.name):
            found.append((column, "1"))
    return found if len({count for _, count in found}) > 1 else []


def _from_wide(
    sheet: Sheet, columns: list[Column], headings: list[tuple[Column, str]], warnings: list[str]
) -> tuple[Sheet, list[Column]]:
    rest = [column for column in columns if column not in dict(headings)]
    hints = [column.unit for column, _ in headings if column.stated] or [
        unit_of(text) for text in (*(column.name for column in rest[:1]), sheet.title)
    ]
    shared = next((unit for unit in hints if unit), None)
    remainders = [" ".join(column.name.replace(count, " ").split()).strip(" ,_-@") for column, count in headings]
    measures = [
        replace(column, unit=column.unit if column.stated else unit_of(remainder) or shared)
        for (column, _), remainder in zip(headings, remainders, strict=True)
    ]
    by_node = all("node" in count.lower() for _, count in headings)
    counts = [count for _, count in headings]
    labels = {("nodes", "nodes") if by_node else ("workers", "workers"): counts}
    if len(set(counts)) < len(counts):
        labels["series", "setting"] = remainders
    rest = [replace(c, name="model", role="setting") if c.role == "measure" and c is columns[0] else c for c in rest]
    warnings.append(Note(f"Read {quoted([column.name for column in measures])} as one column for each count."))
    return _melt(sheet, [column for column in rest if column.role not in ("measure", "speed-up")], measures, labels)


def _melt(
    sheet: Sheet, rest: list[Column], measures: list[Column], labels: dict[tuple[str, str], list[str]]
) -> tuple[Sheet, list[Column]]:
    """Stacks the measures. `labels` gives, by name and role, a new column's cell for each measure."""

    def repeated(values: list) -> list:
        return [value for value in values for _ in measures]

    stacked = [cell for row in zip(*(measure.cells for measure in measures), strict=True) for cell in row]
    units = tuple(measure.unit for measure in measures) * len(sheet.rows)
    columns = [
        *(replace(column, cells=repeated(column.cells)) for column in rest),
        *(Column(name, values * len(sheet.rows), role, stated=True) for (name, role), values in labels.items()),
        replace(measures[0], cells=stacked, role="measure", units=units),
    ]
    return replace(sheet, rows=repeated(sheet.rows), lines=repeated(sheet.lines)), columns
