"""Chooses the columns of times or rates that the speed-ups are worked out from."""

import re
from dataclasses import replace
from itertools import compress

from orchestrator.errors import InputError
from orchestrator.importing import cells
from orchestrator.importing.naming import LABEL
from orchestrator.importing.roles import MEASURES, TimingsColumn, is_side_figure, names_of, quoted, with_role
from orchestrator.importing.units import MEASURE_WORDS, Unit, unit_of, words_of
from orchestrator.spec.note import Note
from orchestrator.spreadsheet import Sheet

# What a measure may count, with the best first. A step's time gives the throughput only if its batch is known.
_BEST_WITH_BATCH = ("item", "step", "pass", "job", "epoch", None)
_BEST_WITHOUT_BATCH = ("item", "pass", "job", "step", "epoch", None)
_BEST_IN_A_LOG = ("item", "step", "pass", "epoch", "job", None)

SPEED_UP_NOUN = "baselines"
"""A speed-up that stands in for a rate is read as this many a second."""


def best_measures(columns: list[TimingsColumn], sheet: Sheet, notes: list[Note]) -> list[TimingsColumn]:
    """Choose the columns of times or rates to compute speed-ups from, and note the ones left unused.

    Several are returned if they rank equally and time different things, as `fp32 img/s` and `fp16 img/s` do.
    """
    measures = with_role(columns, "measure")
    if not measures:
        return _unnamed_measures(columns, sheet, notes)

    if sheet.prose:
        chosen = [_best_in_a_log(measures, with_role(columns, "workers", "nodes")[0].cells)]
        measures = [column for column in measures if _kind(column) != _kind(chosen[0])]
    else:
        has_batch = bool(with_role(columns, "batch-per-worker", "global-batch"))
        best_rank = min(_rank(column, has_batch) for column in measures)
        chosen = _one_for_each_topic([column for column in measures if _rank(column, has_batch) == best_rank])

    unused = [column for column in measures + with_role(columns, "speed-up") if column not in chosen]
    if unused:
        notes.append(Note("timings.measures_used", used=names_of(chosen), unused=names_of(unused)))
    return chosen


def _rank(column: TimingsColumn, has_batch: bool) -> tuple[bool, bool, int, bool]:
    """Return a sort key on which the best column of timings is lowest.

    It prefers, in turn: a column named with `--column`, one that is no minimum, maximum or validation figure, the kind
    of work that best gives throughput, and a total over a figure per worker or node.
    """
    unit = column.unit or Unit(is_rate=False)
    order = _BEST_WITH_BATCH if has_batch else _BEST_WITHOUT_BATCH
    is_aside = is_side_figure(column.name) and not column.stated
    return not column.stated, is_aside, order.index(unit.likely_counts), unit.per is not None


def _topic(column: TimingsColumn) -> tuple[str, ...]:
    return tuple(re.sub(rf"\b(?:{MEASURE_WORDS})\b", "", words_of(column.name)).split())


def _one_for_each_topic(measures: list[TimingsColumn]) -> list[TimingsColumn]:
    """Keep the first of columns that differ only in their unit, or as mean and median: they are one measurement."""
    first = {_topic(column): column for column in reversed(measures)}
    return [column for column in measures if column.stated or first[_topic(column)] is column]


def _kind(column: TimingsColumn) -> tuple[object, ...]:
    """Return what `it/s`, `s/it` and `ms/step` have in common, but `tokens/s` and `img/s` do not."""
    unit = column.unit or Unit(is_rate=False)
    return _topic(column), unit.likely_counts, unit.per, unit.noun not in (None, "samples", "images") and unit.noun


def _best_in_a_log(measures: list[TimingsColumn], counts: list[str]) -> TimingsColumn:
    """Join the columns of each kind, and return the kind that most runs have, and that best gives throughput."""
    joined = []
    for column in measures:
        alike = [column, *(other for other in measures if _kind(other) == _kind(column))]
        givers = [next((other for other in alike if other.cells[row]), column) for row in range(len(counts))]
        filled = [giver.cells[row] for row, giver in enumerate(givers)]
        joined.append(replace(column, cells=filled, units=tuple(giver.unit for giver in givers)))

    def rank(column: TimingsColumn) -> tuple[bool, int, int, bool]:
        runs = set(compress(counts, column.cells))
        work = column.unit.likely_counts if column.unit else None
        return not column.stated, -len(runs), _BEST_IN_A_LOG.index(work), "/" not in column.name

    return min(joined, key=rank)


def _unnamed_measures(columns: list[TimingsColumn], sheet: Sheet, notes: list[Note]) -> list[TimingsColumn]:
    """Return the columns to use as timings when no heading names a time or a rate, or raise InputError.

    These are the numeric columns, if the title or a `unit` column gives their unit. With no numeric column, speed-ups
    are read as rates.
    """
    unknown = [column for column in with_role(columns, "unknown") if column.name != LABEL]
    numeric = [column for column in unknown if all(cell[:1].isdigit() or cells.outcome(cell) for cell in column.cells)]
    title_unit = unit_of(sheet.title)
    if numeric and (title_unit or with_role(columns, "unit")):
        return [replace(column, role="measure", unit=title_unit) for column in numeric]

    speedups = with_role(columns, "speed-up")
    if speedups and not numeric:
        notes.append(Note("timings.speedup_as_rate", column=speedups[0].name))
        unit = Unit(is_rate=True, seconds=1.0, counts="item", noun=SPEED_UP_NOUN)
        return [replace(column, role="measure", unit=unit) for column in speedups]

    example = numeric[0].name if numeric else "NAME"
    raise InputError(
        f"{sheet.name}: no column is known to hold a time or a rate, among {quoted(sheet.header)}. "
        f"Say which with --column '{example}=ROLE', where ROLE is one of {', '.join(MEASURES)}."
    )
