"""Reads a table of the points that somebody wants predicted, under the column names of the timings."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing import cells, roles, sources
from orchestrator.importing.roles import TimingsColumn
from orchestrator.importing.units import words_of
from orchestrator.results.tables import Tables
from orchestrator.spreadsheet import Sheet

_COUNTS = ("workers", "nodes", "workers-per-node", "batch-per-worker", "global-batch", "grad-accumulation")
_PASSED_OVER = ("measure", "ignore", "speed-up", "unit", "status", "repeat")


def read_wanted(
    source: sources.TimingsSource,
    tables: Tables,
    batch_is: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Read a table of points to predict, and return a row for each, with columns named as in `tables.trials`.

    `tables` are the timings to predict from, and `batch_is` and `columns` the flags that they were read with.
    """
    opened = sources.open_table(source)
    sheet = sources.as_sheet(opened.table, opened.place)
    titles = {words_of(title) for title in sheet.header}
    stated = {name: role for name, role in (columns or {}).items() if words_of(name) in titles}
    settings = list(tables.trials.dropna(axis="columns", how="all").columns)

    values_by_name: dict[str, list[Any]] = {}
    for column in roles.assign(sheet, stated):
        named_values = _read_column(sheet, column, batch_is, settings)
        if named_values is None:
            continue
        name, values = named_values
        if name in values_by_name:
            raise InputError(f"{sheet.name}: two columns give {name}, and '{column.name}' is the second. Keep one.")
        values_by_name[name] = values

    points = pd.DataFrame(values_by_name, dtype=object)
    _fill_in_workers(points, tables.worker_noun)
    _check_workers(points, sheet)
    return points


def _read_column(
    sheet: Sheet, column: TimingsColumn, batch_is: str | None, settings: Collection[str]
) -> tuple[str, list[Any]] | None:
    """Return the column's name among the trials and its values, or None if it says nothing about a point."""

    def parse_count(cell: str) -> int | None:
        return cells.parse_count(cell, sheet.number) if cell else None

    role = column.role
    if role == "batch":
        role = "global-batch" if batch_is == "global" else "batch-per-worker"
    if role in _COUNTS:
        return role.replace("-", "_"), cells.parse_column(column, sheet, parse_count)

    # A swept setting, such as `params.loss`, can have the name of something to ignore.
    is_swept = role == "ignore" and "." in column.name and column.name in settings
    if role in _PASSED_OVER and not is_swept:
        return None
    return _setting_name(column, settings), [_setting_value(sheet, cell) for cell in column.cells]


def _fill_in_workers(points: pd.DataFrame, worker_noun: str) -> None:
    """Work out `workers` from the nodes where the table has no such column, and drop `workers_per_node`."""
    per_node = points.pop("workers_per_node") if "workers_per_node" in points else None
    if "workers" in points or "nodes" not in points:
        return
    if per_node is not None:
        points["workers"] = points["nodes"] * per_node
    elif worker_noun == "node":
        points["workers"] = points.pop("nodes")


def _check_workers(points: pd.DataFrame, sheet: Sheet) -> None:
    if "workers" not in points:
        raise InputError(f"{sheet.name}: no column counts workers. Name one 'workers' or 'gpus'.")
    for row, is_missing in enumerate(points["workers"].isna()):
        if is_missing:
            raise InputError(f"{sheet.place(row)}: no count of workers. Fill it in.")


def _setting_name(column: TimingsColumn, settings: Collection[str]) -> str:
    """Return the name that the timings have for this setting, or else the column's own."""
    plain = column.setting_name
    for name in (column.name, f"params.{plain}", plain, f"options.{plain}"):
        if name in settings:
            return name
    return column.name


def _setting_value(sheet: Sheet, cell: str) -> str | float | None:
    """Return the cell's text, or None if blank. A number with a comma is parsed, using the file's decimal mark."""
    if "," in cell:
        with suppress(ValueError):
            return sheet.number(cell)
    return cell or None
