"""A table of the points that somebody wants predicted, under the column names of the timings."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing import cells, roles, sources
from orchestrator.importing.records import each_cell
from orchestrator.importing.units import words_of
from orchestrator.results.tables import Tables
from orchestrator.spreadsheet import Sheet

_COUNTS = ("workers", "nodes", "workers-per-node", "batch-per-worker", "global-batch", "grad-accumulation")
_PASSED_OVER = ("measure", "ignore", "speed-up", "unit", "status", "repeat")


def read_wanted(
    source: sources.Source, tables: Tables, batch_is: str | None = None, columns: Mapping[str, str] | None = None
) -> pd.DataFrame:
    """One row a point. `batch_is` and `columns` are those that the timings were read with."""
    sheet = sources.as_sheet(sources.open_table(source), sources.name_of(source))
    titles = {words_of(title) for title in sheet.header}
    stated = {name: role for name, role in (columns or {}).items() if words_of(name) in titles}
    settings = [name for name in tables.trials.columns if tables.trials[name].notna().any()]
    wanted: dict[str, list[Any]] = {}
    for column in roles.assign(sheet, stated):
        values: list[Any]
        role = column.role
        if role == "batch":
            role = "global-batch" if batch_is == "global" else "batch-per-worker"
        if role in _COUNTS:
            name, values = role.replace("-", "_"), _counts(sheet, column)
        elif role not in _PASSED_OVER or (role == "ignore" and "." in column.name and column.name in settings):
            name, values = _setting_name(column, settings), [_setting(sheet, cell) for cell in column.cells]
        else:
            continue
        if name in wanted:
            raise InputError(f"{sheet.name}: two columns give {name}, and '{column.name}' is the second. Keep one.")
        wanted[name] = values

    points = pd.DataFrame(wanted, dtype=object)
    per_node = points.pop("workers_per_node") if "workers_per_node" in points else None
    if "workers" not in points and "nodes" in points:
        if per_node is not None:
            points["workers"] = points["nodes"] * per_node
        elif tables.worker_noun == "node":
            points["workers"] = points.pop("nodes")
    if "workers" not in points:
        raise InputError(f"{sheet.name}: no column counts workers. Name one 'workers' or 'gpus'.")
    for row, missing in enumerate(points["workers"].isna()):
        if missing:
            raise InputError(f"{sheet.place(row)}: no count of workers. Fill it in.")
    return points


def _counts(sheet: Sheet, column: roles.Column) -> list[int | None]:
    return each_cell(column, sheet, lambda cell: cells.parse_count(cell, sheet.number) if cell else None)


def _setting_name(column: roles.Column, settings: Collection[str]) -> str:
    plain = column.setting_name
    spellings = (column.name, f"params.{plain}", plain, f"options.{plain}")
    return next((name for name in spellings if name in settings), column.name)


def _setting(sheet: Sheet, cell: str) -> str | float | None:
    if "," in cell:
        with suppress(ValueError):
            return sheet.number(cell)
    return cell or None
