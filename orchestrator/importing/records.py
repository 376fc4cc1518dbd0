"""Parses the cells of the counts and the measure, row by row."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing import cells
from orchestrator.importing.roles import IN_TURN, MEASURES, Column
from orchestrator.importing.units import Counts, Unit, has, unit_of, words_of
from orchestrator.results.tables import Note
from orchestrator.spreadsheet import Sheet

_COUNTS = ("nodes", "workers-per-node", "batch", "batch-per-worker", "global-batch", "grad-accumulation")
_WORK = ("steps", "epochs", "samples")
_SUCCESS = r"ok|okay|done|success\w*|succeeded|completed?|finished|pass(?:ed)?|true|yes|good"


@dataclass(frozen=True)
class Records:
    table: pd.DataFrame
    """`workers`, `status`, `error`, `rate`, `scaling`, `label` and a column for each count's role; NaN if unknown.

    `rate` is what the figure counts, per second, over all workers. The index is the row's place in the sheet.
    """
    counts: Counts | None
    """None for a time of unstated work."""
    noun: str
    measure: str
    worker_noun: str
    per: str | None
    """What the table gave the rate for each of."""
    in_turn: bool
    """Rows that are alike are parts of one run, in order."""


def read_records(sheet: Sheet, columns: list[Column], warnings: list[str]) -> Records:
    by_role = {column.role: column for column in columns}
    table = pd.DataFrame({role: _counts(by_role.get(role), sheet) for role in _COUNTS + _WORK})
    noun = _add_workers(table, by_role, sheet, warnings)
    measure = by_role["measure"]
    figures = _figures(measure, by_role.get("unit"), sheet)
    table["status"] = [figure if isinstance(figure, str) else "ok" for figure in figures]
    table["error"] = [
        (f"The table says '{cell[:200]}'." if cell else "The table has no timing.") if isinstance(figure, str) else None
        for figure, cell in zip(figures, measure.cells, strict=True)
    ]
    if status := by_role.get("status"):
        _apply_status(table, status, warnings)
    timed = np.flatnonzero((table["status"] == "ok") & table["workers"].notna())
    if not len(timed):
        raise InputError(f"{sheet.name}: no row has both a count of workers and a figure in '{measure.name}'.")
    found = {int(row): figure for row in timed if isinstance(figure := figures[row], cells.Figure)}
    unit = _add_rates(table, found, measure, sheet, warnings)
    _doubt_the_mark(table["rate"], measure, warnings)
    if unit.noun is None and "unit" in by_role and len(set(by_role["unit"].cells)) == 1:
        unit = replace(unit, noun=by_role["unit"].cells[0])
    in_turn = [column for column in columns if column.role == "repeat" and has(IN_TURN, words_of(column.name))]
    table["repeat"] = by_role["repeat"].cells if "repeat" in by_role else ""
    if unit.counts in (None, "epoch") and "steps" not in by_role:
        table["steps"] = _steps_between(in_turn)
    stated = by_role.get("scaling")
    table["scaling"] = [words_of(cell).split(" ")[0] if cell else None for cell in stated.cells] if stated else None
    if blank := [row for row, cell in enumerate(measure.cells) if not cell]:
        warnings.append(f"{sheet.line_noun.title()} {sheet.lines[blank[0]]} has no timing{_more(blank)}.")
    return Records(
        table[table["workers"].notna()],
        unit.counts,
        unit.noun or "samples",
        measure.name,
        noun,
        unit.per,
        bool(in_turn),
    )


def _steps_between(in_turn: list[Column]) -> float:
    """Where a column counts steps, and goes up by the same number from each row to the next."""
    for column in (column for column in in_turn if words_of(column.name) == "step"):
        gaps = np.diff(sorted({float(cell) for cell in column.cells if cell.removesuffix(".0").isdecimal()}))
        if len(gaps) > 1 and len(set(gaps)) == 1 and gaps[0] > 1:
            return float(gaps[0])
    return np.nan


def _doubt_the_mark(rates: pd.Series, measure: Column, warnings: list[str]) -> None:
    """Among whole numbers like 950, `1.480` was probably meant as a thousand and more."""
    pointed = [cell for cell in measure.cells if "." in cell]
    if pointed and rates.max() > 100 * rates.min() and all(re.match(r"[1-9]\d{0,2}\.\d{3}\b", c) for c in pointed):
        warnings.append(f"Took the point in '{pointed[0]}' as a decimal point. If it parts thousands, remove it.")


def _more(rows: list[int]) -> str:
    return f", and {len(rows) - 1} more like it" if len(rows) > 1 else ""


def each_cell(column: Column, sheet: Sheet, parse: Callable[[str], Any]) -> list[Any]:
    """Parses each distinct cell once."""
    parsed = {}
    for cell in dict.fromkeys(column.cells):
        try:
            parsed[cell] = parse(cell)
        except ValueError as error:
            raise InputError(f"{sheet.place(column.cells.index(cell))}, column '{column.name}': {error}") from None
    return [parsed[cell] for cell in column.cells]


def _counts(column: Column | None, sheet: Sheet) -> np.ndarray:
    if column is None:
        return np.full(len(sheet.lines), np.nan)

    def parse(cell: str) -> float:
        if cells.outcome(cell):
            return np.nan
        return sheet.number(cell) if column.role == "epochs" else cells.parse_count(cell, sheet.number)

    return np.array(each_cell(column, sheet, parse), dtype=float)


def _add_workers(table: pd.DataFrame, by_role: dict[str, Column], sheet: Sheet, warnings: list[str]) -> str:
    """Fills in `workers`, `nodes` and `label`. Returns what a worker is."""
    noun, table["label"] = "worker", ""
    if column := by_role.get("workers"):

        def parse(cell: str) -> cells.Workers | None:
            absent = cells.outcome(cell) or re.match(r"(?i)cpu\b|0(\.0)?( |$)", cell)
            return None if absent else cells.parse_workers(cell, sheet.number)

        if "0" in column.cells and has("workers?", words_of(column.name)) and not column.stated:
            raise InputError(
                f"{sheet.place(column.cells.index('0'))}: '{column.name}' is 0, so it seems to count a data loader's "
                f"workers. Add a column of GPUs, or insist with --column '{column.name}=workers'."
            )
        found = each_cell(column, sheet, parse)
        table["workers"] = [float(entry.count) if entry else np.nan for entry in found]
        table["label"] = [entry.label if entry else "" for entry in found]
        nodes = pd.Series([entry.nodes if entry else None for entry in found], dtype=float)
        table["nodes"] = table["nodes"].fillna(nodes).fillna(np.ceil(table["workers"] / table["workers-per-node"]))
        if (table["nodes"] > table["workers"]).any():
            row = int((table["nodes"] > table["workers"]).idxmax())
            raise InputError(
                f"{sheet.place(row)}: more nodes than workers. If '{column.name}' counts those of one node, "
                f"add --column '{column.name}=workers-per-node'."
            )
    elif "workers-per-node" in by_role:
        table["workers"] = table["nodes"] * table["workers-per-node"]
    else:
        noun, table["workers"] = "node", table["nodes"]
        warnings.append(Note("The table gives nodes and no GPUs, so scaling is by nodes."))
    if missing := np.flatnonzero(table["workers"].isna()).tolist():
        warnings.append(f"Left out {sheet.line_noun} {sheet.lines[missing[0]]}{_more(missing)}: no count of {noun}s.")
    return noun


def _figures(measure: Column, units: Column | None, sheet: Sheet) -> list[cells.Figure | str]:
    """Each row's figure, or else its status."""
    if units:
        typed = [
            f"{cell} {unit}" if cell[-1:].isdigit() and unit_of(unit) else cell
            for cell, unit in zip(measure.cells, units.cells, strict=True)
        ]
        measure = replace(measure, cells=typed)

    def parse(cell: str) -> cells.Figure | str:
        if status := cells.outcome(cell):
            return status
        figure = cells.parse_figure(cell, sheet.number, measure.unit)
        if not 1e-15 < figure.value < 1e18:
            raise ValueError(f"'{cell}' cannot be a time or a rate. For a run that gave none, write OOM, failed or -.")
        return figure

    return each_cell(measure, sheet, parse)


def _status(cell: str) -> str | None:
    """`not completed` and `finished with errors` are no success; `finished, no errors` is."""
    words = re.sub(r"\b(?:no|0|without) (?:errors?|failures?)\b", "ok", words_of(cell))
    if not has(_SUCCESS, words):
        return cells.outcome(cell)
    return "failed" if has(r"not|never", words) else cells.outcome(words) or "ok"


def _apply_status(table: pd.DataFrame, column: Column, warnings: list[str]) -> None:
    statuses = {cell: status for cell in set(column.cells) if cell and (status := _status(cell)) != "ok"}
    if unknown := sorted(cell for cell, status in statuses.items() if status is None):
        warnings.append(f"Rows whose '{column.name}' is '{unknown[0]}' are counted as successful.")
    said = pd.Series(column.cells, dtype=object)
    status = said.map(statuses)
    table["error"] = table["error"].astype(object).mask(status.notna(), "The table says '" + said + "'.")
    table["status"] = table["status"].astype(object).mask(status.notna(), status)


def _add_rates(
    table: pd.DataFrame, figures: dict[int, cells.Figure], measure: Column, sheet: Sheet, warnings: list[str]
) -> Unit:
    """Fills in `rate`. Returns the unit of the first row, whose kind all others share."""
    in_cells = {figure.unit for figure in figures.values()} - {None}
    resolved: dict[tuple[Unit | None, Unit | None], Unit] = {}
    first: Unit | None = None
    rates, per = np.full(len(table), np.nan), np.full(len(table), None)
    for row, figure in figures.items():
        pair = (figure.unit, measure.units[row] if measure.units else measure.unit)
        if (unit := resolved.get(pair)) is None:
            place = f"{sheet.place(row)}, column '{measure.name}'"
            unit = resolved[pair] = _resolve(*pair, measure, bool(in_cells), place, warnings)
            first = first or unit
            if unit.counts != first.counts or len({unit.noun, first.noun} - {None, "samples"}) > 1:
                raise InputError(
                    f"{place}: '{measure.cells[row]}' counts something else than '{measure.cells[min(figures)]}' "
                    "above it. Give every row in one kind of unit."
                )
        seconds = unit.seconds or 1.0
        rates[row] = unit.many * (figure.value / seconds if unit.is_rate else 1 / (figure.value * seconds))
        per[row] = unit.per if unit.counts == "item" else None
    table["rate"] = rates * np.where(per == "worker", table["workers"], np.where(per == "node", table["nodes"], 1))
    if (table["nodes"].isna() & (per == "node")).any():
        raise InputError(f"{sheet.name}: '{measure.name}' is for each node, so every row needs its count of nodes.")
    if per.any():
        warnings.append(Note(f"'{measure.name}' is for each {next(filter(None, per))}, and was multiplied up."))
    assert first is not None
    return first


def _resolve(
    cell: Unit | None, heading: Unit | None, measure: Column, others_have_units: bool, place: str, warnings: list[str]
) -> Unit:
    """A cell's own unit, completed by its heading's."""
    heading_suffices = heading and (heading.seconds or (heading.is_rate and heading.counts))
    if cell is None and others_have_units and not heading_suffices:
        raise InputError(f"{place}: this figure has no unit, though others have. Add it, there or in the header.")
    unit = cell or heading
    if unit is None:
        raise InputError(
            f"{place}: nothing says whether this is a time or a rate. "
            f"Add --column '{measure.name}=ROLE', where ROLE is one of {', '.join(MEASURES)}."
        )
    if cell and heading:
        if cell.counts is None and not cell.is_rate and heading.is_rate and heading.counts == "item":
            raise InputError(f"{place}: the cell holds a time, but the header names a rate. Mend one of them.")
        if cell.counts is None:
            unit = replace(unit, counts=heading.counts, many=heading.many, noun=heading.noun)
        unit = replace(unit, per=unit.per or heading.per)
    if unit.is_rate and unit.counts is None:
        warnings.append(
            f"Took '{measure.name}' as samples a second, over all workers. If not, use --column '{measure.name}=ROLE' "
            "with throughput-per-worker, steps-per-s or step-time."
            if unit.per is None
            else f"Took '{measure.name}' as samples a second."
        )
        unit = replace(unit, counts="item")
    if not unit.is_rate and unit.seconds is None:
        warnings.append(Note(f"Took '{measure.name}' to be in seconds. Speed-ups don't depend on that."))
    return unit
