"""The MLP's inputs and targets: synthetic, or from a user's table."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from orchestrator.errors import InputError
from orchestrator.job import Context
from orchestrator.workloads.batches import Pool, shard, synthetic_classes
from orchestrator.workloads.columns import Column, Columns, folded, place, read_columns
from orchestrator.workloads.params import Settings

_MAX_CATEGORIES = 100
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    inputs: np.ndarray
    targets: np.ndarray
    outputs: int
    """The classes, or 1 where a number is predicted."""


def load(settings: Settings, ctx: Context) -> tuple[Pool, int]:
    """This rank's batches, and the outputs of the last layer."""
    if settings.data is None:
        return synthetic_classes(ctx, (settings.features,), settings.classes), settings.classes
    table = read_table(Path(settings.data).expanduser(), settings.label)
    rows = shard(ctx, len(table.inputs), settings.data)
    return Pool(table.inputs[rows], table.targets[rows]), table.outputs


def read_table(path: Path, label: str | int | None) -> Table:
    """Numbers are standardised and text is one-hot. What is left out or filled in is logged."""
    found = read_columns(path)
    if not found.columns:
        raise InputError(f"{path}: the table has no rows. Check the path.")
    target = _label_column(path, found.columns, label)
    targets, outputs = _targets(path, found, target)
    inputs, notes = [], list(found.notes)
    for index, column in enumerate(found.columns):
        if column is target or (index == 0 and column.name in ("", "Unnamed: 0")):  # Row numbers, from pandas or R.
            continue
        missing = int(np.isnan(column.values).sum())
        if missing == len(targets) or (column.is_text and not _is_categorical(column.values)):
            notes.append(f"Left out the column {column.name!r}: it holds neither numbers nor a few categories.")
        elif column.is_text:
            inputs.append(column.values[:, None] == np.arange(np.nanmax(column.values) + 1))
        else:
            inputs.append(_standardised(column.values))
            if missing:
                notes.append(f"Filled the empty cells of {column.name!r} ({missing}) with the column's mean.")
    if not inputs:
        raise InputError(f"{path}: there is nothing to predict {target.name!r} from. Add columns of numbers.")
    for note in notes:
        _log.warning("%s: %s", path.name, note)
    return Table(np.hstack(inputs, dtype=np.float32), targets, outputs)


def _label_column(path: Path, columns: list[Column], label: str | int | None) -> Column:
    if label is None:
        return columns[-1]
    named = [column for column in columns if column.name == str(label)]
    named = named or [column for column in columns if folded(column.name) == folded(str(label))]
    if len(named) > 1:
        raise InputError(f"{path}: {len(named)} columns are called {label!r}. Rename all but the label.")
    if named:
        return named[0]
    if isinstance(label, int) and 1 <= label <= len(columns):
        return columns[label - 1]
    names = ", ".join(repr(column.name) for column in columns[:20]) + (", ..." if len(columns) > 20 else "")
    raise InputError(f"params.label: {path} has no values in a column {label!r}. Use one of {names}.")


def _targets(path: Path, found: Columns, label: Column) -> tuple[np.ndarray, int]:
    if len(empty := np.flatnonzero(np.isnan(label.values))):
        where = place(path, found.rows[empty[0]], label.name)
        raise InputError(f"{where}: the label is missing. Fill it in, or remove the row.")
    kinds, codes = np.unique(label.values, return_inverse=True)
    if len(kinds) < 2:
        raise InputError(f"{path}: every row has the same {label.name!r}. Name the column to predict in params.label.")
    if label.is_text or (_is_categorical(label.values) and np.all(kinds == kinds.round())):
        return codes.astype(np.int64), len(kinds)
    return _standardised(label.values), 1


def _is_categorical(values: np.ndarray) -> bool:
    return len(np.unique(values)) <= min(_MAX_CATEGORIES, max(2, len(values) / 2))


def _standardised(values: np.ndarray) -> np.ndarray:
    scaled = (values - np.nanmean(values)) / (np.nanstd(values) or 1.0)
    return np.nan_to_num(scaled).astype(np.float32)[:, None]
