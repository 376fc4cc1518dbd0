"""Turns the figures of the measure, in whatever unit, into work per second over all workers."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing import cells
from orchestrator.importing.cells import CellFigure
from orchestrator.importing.roles import MEASURES, TimingsColumn
from orchestrator.importing.units import Unit, unit_of
from orchestrator.spec.note import Note
from orchestrator.spreadsheet import Sheet

_MAY_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}\b")


def parse_measure(measure: TimingsColumn, units: TimingsColumn | None, sheet: Sheet) -> list[CellFigure | str]:
    """Return each row's figure, or its status if it has none. `units` is a column that gives each row's unit."""
    if units:
        measure = replace(measure, cells=list(map(_with_unit, measure.cells, units.cells)))

    def parse(cell: str) -> CellFigure | str:
        status = cells.outcome(cell)
        if status:
            return status
        figure = cells.parse_figure(cell, sheet.number, measure.unit)
        if not 1e-15 < figure.value < 1e18:
            raise ValueError(f"'{cell}' cannot be a time or a rate. For a run that gave none, write OOM, failed or -.")
        return figure

    return cells.parse_column(measure, sheet, parse)


def _with_unit(cell: str, unit: str) -> str:
    if cell[-1:].isdigit() and unit_of(unit):
        return f"{cell} {unit}"
    return cell


def add_rates(
    table: pd.DataFrame, figures: dict[int, CellFigure], measure: TimingsColumn, sheet: Sheet, notes: list[Note]
) -> Unit:
    """Set `table["rate"]` to work per second over all workers, from `figures`, which are keyed by row.

    Return the first figure's unit. All the figures must count the same kind of work.
    """
    units = _units_by_row(figures, measure, sheet, notes)
    rates = np.full(len(table), np.nan)
    per = np.full(len(table), None)
    for row, unit in units.items():
        rates[row] = _per_second(figures[row].value, unit)
        if unit.counts == "item":  # All workers take each step together, so only items add up.
            per[row] = unit.per

    if (table["nodes"].isna() & (per == "node")).any():
        raise InputError(f"{sheet.name}: '{measure.name}' is for each node, so every row needs its count of nodes.")
    table["rate"] = rates * np.select([per == "worker", per == "node"], [table["workers"], table["nodes"]], default=1)
    if per.any():
        notes.append(Note("timings.multiplied_up", column=measure.name, per=next(filter(None, per))))
    _doubt_decimal_point(table["rate"], measure, notes)
    return next(iter(units.values()))


def _per_second(value: float, unit: Unit) -> float:
    seconds = unit.seconds or 1.0
    if unit.is_rate:
        return unit.many * (value / seconds)
    return unit.many * (1 / (value * seconds))


def _units_by_row(
    figures: dict[int, CellFigure], measure: TimingsColumn, sheet: Sheet, notes: list[Note]
) -> dict[int, Unit]:
    """Return each figure's complete unit, and check that all count the same kind of work."""
    some_have_units = any(figure.unit for figure in figures.values())
    first_row = min(figures)
    resolved: dict[tuple[Unit | None, Unit | None], Unit] = {}  # Few pairs of units are distinct.
    units = {}
    for row, figure in figures.items():
        heading = measure.units[row] if measure.units else measure.unit
        pair = (figure.unit, heading)
        if pair in resolved:
            units[row] = resolved[pair]
            continue
        place = f"{sheet.place(row)}, column '{measure.name}'"
        if some_have_units and figure.unit is None and not _is_complete(heading):
            raise InputError(f"{place}: this figure has no unit, though others have. Add it, there or in the header.")
        unit = _combined_unit(figure.unit, heading, measure.name, place)
        units[row] = resolved[pair] = _assume_the_rest(unit, measure.name, notes)
        if not _count_the_same(units[row], units[first_row]):
            raise InputError(
                f"{place}: '{measure.cells[row]}' counts something else than '{measure.cells[first_row]}' "
                "above it. Give every row in one kind of unit."
            )
    return units


def _is_complete(heading: Unit | None) -> bool:
    """Return whether a bare number can be read by this heading alone."""
    if heading is None:
        return False
    return bool(heading.seconds or (heading.is_rate and heading.counts))


def _count_the_same(one: Unit, other: Unit) -> bool:
    specific_nouns = {one.noun, other.noun} - {None, "samples"}
    return one.counts == other.counts and len(specific_nouns) < 2


def _combined_unit(cell: Unit | None, heading: Unit | None, column_name: str, place: str) -> Unit:
    """Return the cell's unit, with its gaps filled from the heading's: `254 ms` under `per step` is a step's time."""
    unit = cell or heading
    if unit is None:
        raise InputError(
            f"{place}: nothing says whether this is a time or a rate. "
            f"Add --column '{column_name}=ROLE', where ROLE is one of {', '.join(MEASURES)}."
        )
    if cell is None or heading is None:
        return unit
    if cell.counts is None:
        if not cell.is_rate and heading.is_rate and heading.counts == "item":
            raise InputError(f"{place}: the cell holds a time, but the header names a rate. Mend one of them.")
        unit = replace(unit, counts=heading.counts, many=heading.many, noun=heading.noun)
    return replace(unit, per=unit.per or heading.per)


def _assume_the_rest(unit: Unit, column_name: str, notes: list[Note]) -> Unit:
    """Return the unit with a bare rate taken to count samples. Note that, or that a bare time is read as seconds."""
    if unit.is_rate and unit.counts is None:
        if unit.per is None:
            notes.append(Note("timings.rate_as_total_samples", column=column_name))
        else:
            notes.append(Note("timings.rate_as_samples", column=column_name))
        return replace(unit, counts="item")
    if not unit.is_rate and unit.seconds is None:
        notes.append(Note("timings.time_in_seconds", column=column_name))
    return unit


def _doubt_decimal_point(rates: pd.Series, measure: TimingsColumn, notes: list[Note]) -> None:
    """Warn of a figure like `1.480` among whole numbers like 950: it was probably meant as a thousand and more."""
    with_point = [cell for cell in measure.cells if "." in cell]
    are_far_apart = rates.max() > 100 * rates.min()
    if with_point and are_far_apart and all(map(_MAY_BE_THOUSANDS.match, with_point)):
        notes.append(Note("timings.point_as_decimal", cell=with_point[0]))
