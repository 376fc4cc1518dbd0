"""Parses a table's cells into one record a row: its workers, batch, status and rate."""

import re
from dataclasses import dataclass
from itertools import compress

import numpy as np
import pandas as pd

from orchestrator.errors import InputError
from orchestrator.importing import cells, rates
from orchestrator.importing.cells import CellFigure, WorkerCount
from orchestrator.importing.roles import IN_TURN, TimingsColumn, with_role
from orchestrator.importing.units import Counts, Per, Unit, has, words_of
from orchestrator.spec.note import Note
from orchestrator.spreadsheet import Sheet

BATCHES = ["batch", "batch-per-worker", "global-batch"]
"""The columns of `Records.table` that hold a batch. A plain `batch` may be either of the others."""

_COUNTS = ("nodes", "workers-per-node", *BATCHES, "grad-accumulation", "steps", "epochs", "samples")
_SUCCESS = r"ok|okay|done|success\w*|succeeded|completed?|finished|pass(?:ed)?|true|yes|good"

_ColumnsByRole = dict[str, TimingsColumn]


@dataclass(frozen=True)
class Records:
    """A table's parsed rows, one timing each, and what the timings count."""

    table: pd.DataFrame
    """Has `workers`, `status`, `error`, `rate`, `scaling`, `label`, `repeat` and a column for each count's role.

    `rate` is what the figure counts, per second, over all workers. What is unknown is NaN. The index is the row's
    place in the sheet.
    """
    counts: Counts | None
    """The work that `rate` counts. None for a time of unstated work."""
    noun: str
    """What the items are, such as `images`."""
    measure: str
    """The name of the column that the rates come from."""
    worker_noun: str
    """`worker`, or `node` where the table gives only nodes."""
    per: Per
    """`worker` or `node` if the table gave its figures per worker or per node. None if it gave totals."""
    in_turn: bool
    """Whether rows with equal settings are successive steps or epochs of one run, and not separate repeats."""


def read_records(sheet: Sheet, columns: list[TimingsColumn], notes: list[Note]) -> Records:
    """Parse a table that has one timing a row. Rows with no count of workers are left out."""
    by_role = {column.role: column for column in columns}
    measure = by_role["measure"]
    table = pd.DataFrame({role: _parse_counts(by_role.get(role), sheet) for role in _COUNTS})
    worker_noun = _add_workers(table, by_role, sheet, notes)
    unit = _add_timings(table, by_role, sheet, notes)

    in_turn = [column for column in with_role(columns, "repeat") if has(IN_TURN, words_of(column.name))]
    if unit.counts in (None, "epoch") and "steps" not in by_role:
        table["steps"] = _steps_between_rows(in_turn)
    table["repeat"] = by_role["repeat"].cells if "repeat" in by_role and not sheet.prose else ""
    scalings = by_role.get("scaling")  # Each cell begins with `weak` or `strong`.
    table["scaling"] = [words_of(cell).split(" ")[0] or None for cell in scalings.cells] if scalings else None
    nouns = set(by_role["unit"].cells) if "unit" in by_role else set()
    blanks = measure.cells.count("")
    if blanks:
        line = sheet.lines[measure.cells.index("")]
        if sheet.prose:  # Such a line is no failed run.
            notes.append(Note("timings.other_timing", place=sheet.place(measure.cells.index("")), column=measure.name))
            table = table[table["status"] == "ok"]
        else:
            notes.append(Note("timings.no_timing", line_noun=sheet.line_noun, line=line, rows=blanks))
    return Records(
        table[table["workers"].notna()],
        counts=unit.counts,
        noun=unit.noun or (nouns.pop() if len(nouns) == 1 else "") or "samples",
        measure=measure.name,
        worker_noun=worker_noun,
        per=unit.per,
        in_turn=bool(in_turn),
    )


def _parse_counts(column: TimingsColumn | None, sheet: Sheet) -> np.ndarray:
    """Parse a column of counts into floats. A blank, a cell such as `OOM` or a missing column gives NaN."""
    if column is None:
        return np.full(len(sheet.lines), np.nan)

    def parse(cell: str) -> float:
        if cells.outcome(cell):
            return np.nan
        if column.role == "epochs":  # A run may be half an epoch long.
            return sheet.number(cell)
        return cells.parse_count(cell, sheet.number)

    return np.array(cells.parse_column(column, sheet, parse), dtype=float)


def _add_workers(table: pd.DataFrame, by_role: _ColumnsByRole, sheet: Sheet, notes: list[Note]) -> str:
    """Fill in `workers`, `nodes` and `label`. Return what `workers` counts: `worker` or `node`."""
    noun = "worker"
    table["label"] = ""
    if "workers" in by_role:
        _add_counted_workers(table, by_role["workers"], sheet)
    elif "workers-per-node" in by_role:
        table["workers"] = table["nodes"] * table["workers-per-node"]
    else:
        noun = "node"
        table["workers"] = table["nodes"]
        notes.append(Note("timings.by_nodes"))

    uncounted = np.flatnonzero(table["workers"].isna())
    if len(uncounted):
        line = sheet.lines[uncounted[0]]
        notes.append(Note("timings.no_count", line_noun=sheet.line_noun, line=line, rows=len(uncounted), noun=noun))
    return noun


def _add_counted_workers(table: pd.DataFrame, column: TimingsColumn, sheet: Sheet) -> None:
    """Fill in `workers`, `nodes` and `label` from a column of workers."""
    counts = _parse_workers(column, sheet)
    table["workers"] = [float(count.count) if count else np.nan for count in counts]
    table["label"] = [count.label if count else "" for count in counts]
    nodes_in_cells = pd.Series([count.nodes if count else None for count in counts], dtype=float)
    nodes_needed = np.ceil(table["workers"] / table["workers-per-node"])
    table["nodes"] = table["nodes"].fillna(nodes_in_cells).fillna(nodes_needed)

    too_many_nodes = table["nodes"] > table["workers"]
    if too_many_nodes.any():
        raise InputError(
            f"{sheet.place(int(too_many_nodes.idxmax()))}: more nodes than workers. If '{column.name}' counts those "
            f"of one node, add --column '{column.name}=workers-per-node'."
        )


def _parse_workers(column: TimingsColumn, sheet: Sheet) -> list[WorkerCount | None]:
    """Parse a column of workers. A blank, a run on the CPU and a count of 0 give None."""
    if "0" in column.cells and has("workers?", words_of(column.name)) and not column.stated:
        raise InputError(
            f"{sheet.place(column.cells.index('0'))}: '{column.name}' is 0, so it seems to count a data loader's "
            f"workers. Add a column of GPUs, or insist with --column '{column.name}=workers'."
        )

    def parse(cell: str) -> WorkerCount | None:
        if cells.outcome(cell) or re.match(r"(?i)cpu\b|0(\.0)?( |$)", cell):
            return None
        return cells.parse_workers(cell, sheet.number)

    return cells.parse_column(column, sheet, parse)


def _add_timings(table: pd.DataFrame, by_role: _ColumnsByRole, sheet: Sheet, notes: list[Note]) -> Unit:
    """Fill in `status`, `error` and `rate`. Return the unit of the first timing."""
    measure = by_role["measure"]
    results = rates.parse_measure(measure, by_role.get("unit"), sheet)
    table["status"] = ["ok" if isinstance(result, CellFigure) else result for result in results]
    errors = [f"The table says '{cell[:200]}'." if cell else "The table has no timing." for cell in measure.cells]
    table["error"] = pd.Series(errors, dtype=object).where(table["status"] != "ok", None)
    if "status" in by_role:
        _apply_status_column(table, by_role["status"], notes)

    is_timed = (table["status"] == "ok") & table["workers"].notna()
    timed = compress(enumerate(results), is_timed)
    figures = {row: result for row, result in timed if isinstance(result, CellFigure)}
    if not figures:
        raise InputError(f"{sheet.name}: no row has both a count of workers and a figure in '{measure.name}'.")
    return rates.add_rates(table, figures, measure, sheet, notes)


def _apply_status_column(table: pd.DataFrame, column: TimingsColumn, notes: list[Note]) -> None:
    """Mark the rows that a column of statuses calls failed, whatever their figure. Unknown words count as success."""
    statuses = {cell: _status(cell) for cell in set(column.cells) if cell}
    unknown = [cell for cell, status in statuses.items() if status is None]
    if unknown:
        notes.append(Note("timings.unknown_status", column=column.name, cell=min(unknown)))

    failures = {cell: status for cell, status in statuses.items() if status not in ("ok", None)}
    typed = pd.Series(column.cells, dtype=object)
    failure = typed.map(failures)
    table["error"] = table["error"].astype(object).mask(failure.notna(), "The table says '" + typed + "'.")
    table["status"] = table["status"].astype(object).mask(failure.notna(), failure)


def _status(cell: str) -> str | None:
    """Return the trial status that a cell of a status column stands for, or None if its words are unknown.

    `not completed` and `finished with errors` are failures, while `finished, no errors` is `ok`.
    """
    words = re.sub(r"\b(?:no|0|without) (?:errors?|failures?)\b", "ok", words_of(cell))
    if not has(_SUCCESS, words):
        return cells.outcome(cell)
    if has(r"not|never", words):
        return "failed"
    return cells.outcome(words) or "ok"


def _steps_between_rows(in_turn: list[TimingsColumn]) -> float:
    """Return the steps that a row covers, if a column `step` goes up evenly by more than one. Otherwise, NaN."""
    for column in in_turn:
        if words_of(column.name) != "step":
            continue
        steps = {float(cell) for cell in column.cells if cell.removesuffix(".0").isdecimal()}
        gaps = np.diff(sorted(steps))
        if len(gaps) > 1 and len(set(gaps)) == 1 and gaps[0] > 1:
            return float(gaps[0])
    return np.nan
