"""Turns a user's table into the MLP's inputs and targets."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from orchestrator.errors import InputError
from orchestrator.workloads.columns import folded, place, read_columns

_MAX_CATEGORIES = 100
_MOST_NAMES_SHOWN = 20
_ROW_NUMBERS = ("", "Unnamed: 0")  # What R and pandas call a first column of row numbers.
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingTable:
    inputs: np.ndarray
    targets: np.ndarray
    outputs: int
    """The number of classes, or 1 where a number is predicted."""


def read_table(path: Path, label: str | int | None) -> TrainingTable:
    """Read a table, with its numbers standardised and its text one-hot. What is left out or filled in is logged."""
    frame = read_columns(path)
    if frame.empty:
        raise InputError(f"{path}: the table has no rows. Check the path.")
    label_position = _label_position(path, list(frame.columns), label)
    labels = frame.iloc[:, label_position]
    targets, outputs = _targets(path, labels)

    inputs = []
    for position, (name, values) in enumerate(frame.items()):
        if position == label_position or (position == 0 and name in _ROW_NUMBERS):
            continue
        if values.isna().all() or (_is_text(values) and not _has_few_values(values)):
            _log.warning("%s: Left out the column %r: it holds neither numbers nor a few categories.", path.name, name)
        else:
            inputs.append(_encoded(path, values))
    if not inputs:
        raise InputError(f"{path}: there is nothing to predict {labels.name!r} from. Add columns of numbers.")
    matrix = np.hstack(inputs, dtype=np.float32)
    return TrainingTable(np.ascontiguousarray(matrix), targets, outputs)  # Batches are rows; pandas stores columns.


def _label_position(path: Path, names: list[str], label: str | int | None) -> int:
    """Return the index of the label column: by exact name, name in any case, or number from 1. By default, the last."""
    if label is None:
        return len(names) - 1
    positions = [position for position, name in enumerate(names) if name == str(label)]
    if not positions:
        positions = [position for position, name in enumerate(names) if folded(name) == folded(str(label))]
    if len(positions) > 1:
        raise InputError(f"{path}: {len(positions)} columns are called {label!r}. Rename all but the label.")
    if positions:
        return positions[0]
    if isinstance(label, int) and 1 <= label <= len(names):
        return label - 1

    shown = ", ".join(repr(name) for name in names[:_MOST_NAMES_SHOWN])
    if len(names) > _MOST_NAMES_SHOWN:
        shown += ", ..."
    raise InputError(f"params.label: {path} has no values in a column {label!r}. Use one of {shown}.")


def _targets(path: Path, labels: pd.Series) -> tuple[np.ndarray, int]:
    """Return the targets and the number of outputs: one a class for text or a few whole numbers, and otherwise 1."""
    if labels.hasnans:
        where = place(path, labels.isna().idxmax(), labels.name)
        raise InputError(f"{where}: the label is missing. Fill it in, or remove the row.")
    codes, classes = pd.factorize(labels, sort=True)
    if len(classes) < 2:
        raise InputError(f"{path}: every row has the same {labels.name!r}. Name the column to predict in params.label.")
    if _is_text(labels) or (_has_few_values(labels) and labels.equals(labels.round())):
        return codes.astype(np.int64), len(classes)
    return _standardised(labels), 1


def _encoded(path: Path, values: pd.Series) -> np.ndarray:
    """Return one input for each category of a text column, or the one input of a column of numbers."""
    if _is_text(values):
        return pd.get_dummies(values).to_numpy()
    if values.hasnans:
        empty = values.isna().sum()
        _log.warning("%s: Filled the empty cells of %r (%d) with the column's mean.", path.name, values.name, empty)
    return _standardised(values)


def _is_text(values: pd.Series) -> bool:
    return isinstance(values.dtype, pd.CategoricalDtype)


def _has_few_values(values: pd.Series) -> bool:
    one_for_two_rows = max(2, len(values) / 2)
    return values.nunique(dropna=False) <= min(_MAX_CATEGORIES, one_for_two_rows)


def _standardised(values: pd.Series) -> np.ndarray:
    """Return a one-column matrix with mean 0 and standard deviation 1. An empty cell gets the mean."""
    deviation = values.std(ddof=0) or 1.0
    scaled = (values - values.mean()) / deviation
    return scaled.fillna(0).to_frame().to_numpy(np.float32, copy=True)
