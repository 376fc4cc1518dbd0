"""Groups a table's trials into points, and its points into curves."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from orchestrator.analysis.answers import Scale
from orchestrator.analysis.labels import BATCHES, label, varying
from orchestrator.results import schema

_MEASUREMENTS = {column.name for column in schema.MEASUREMENTS} | {"fix", "fix_of"}
_NOT_SETTINGS = {"workers", "nodes"} | (_MEASUREMENTS - schema.OBSERVED)
_WHOLE_NUMBERS = {column.name for column in schema.TRIALS if column.type in ("int", "swept")}
_MOST_TELLING_FIRST = ("oom", "failed", "timeout", "skipped")


@dataclass(frozen=True, eq=False)
class CurveRows:
    """One curve's place in a table of trials: `trials.iloc[rows]` are its trials."""

    key: dict[str, Any]
    label: str
    """The part of `key` that differs between the table's curves."""
    points: tuple[Scale, ...]
    rows: np.ndarray
    """Positions in the table, in the order of `points`."""
    point_of: np.ndarray
    """For each of `rows`, its index in `points`."""

    def rows_by_point(self) -> list[np.ndarray]:
        edges = self.point_of.searchsorted(np.arange(len(self.points) + 1)).tolist()
        return [self.rows[start:end] for start, end in pairwise(edges)]


class _Setting(NamedTuple):
    """A column that tells curves apart."""

    codes: np.ndarray
    """Each row's index in `values`, or -1 where it has none."""
    values: list[Any]
    """The distinct values, in order."""


def split(trials: pd.DataFrame) -> list[CurveRows]:
    """Return the curves of a table, in the order of their keys. Rows with no worker count belong to none."""
    workers = numbers(trials, "workers")
    nodes = np.nan_to_num(numbers(trials, "nodes"))
    rows = np.flatnonzero(workers > 0)
    if not len(rows):
        return []
    settings = _settings(trials)
    curve_number = _curve_numbers(settings, len(trials))

    # Once the rows are sorted, a curve or a point begins wherever a row differs from the one before.
    rows = rows[np.lexsort((nodes[rows], workers[rows], curve_number[rows]))]
    begins_curve = _changes(curve_number[rows])
    begins_point = begins_curve | _changes(workers[rows]) | _changes(nodes[rows])

    curves = []
    for start, end in pairwise([*np.flatnonzero(begins_curve).tolist(), len(rows)]):
        curve_rows = rows[start:end]
        begins = begins_point[start:end]
        key = _key_of(settings, curve_rows[0])
        points = tuple(Scale(int(workers[row]), int(nodes[row]) or None) for row in curve_rows[begins])
        curves.append(CurveRows(key, "", points, curve_rows, np.cumsum(begins) - 1))
    return _labelled(curves, settings)


def numbers(table: pd.DataFrame, column: str) -> np.ndarray:
    """Return a column as floats: NaN where it is null, infinite or absent."""
    if column not in table:
        return np.full(len(table), np.nan)
    values = pd.to_numeric(table[column], errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def texts(table: pd.DataFrame, column: str) -> np.ndarray:
    """Return a column as objects: None where it is null or absent."""
    if column not in table:
        return np.full(len(table), None)
    return np.where(table[column].isna().to_numpy(), np.array(None), table[column].to_numpy(dtype=object))


def succeeded(trials: pd.DataFrame) -> np.ndarray:
    """Return a mask of the rows that hold a throughput that can be used."""
    status = texts(trials, "status")
    return ((status == "ok") | pd.isna(status)) & (numbers(trials, "samples_per_s") > 0)


def start_numbers(trials: pd.DataFrame) -> np.ndarray:
    """Return a number for each row, which is the same for rows that were timed in the same processes."""
    shared = pd.factorize(texts(trials, "start_id"))[0]
    return np.where(shared < 0, -1 - np.arange(len(trials)), shared)


def most_looks(looks: np.ndarray) -> float:
    """Return the largest of these `looks` values, or 1: how often a search may have tested the trials for a verdict."""
    return float(np.fmax.reduce(looks, initial=1))


def telling_failure(rows: np.ndarray, status: np.ndarray) -> int | None:
    """Return the row that best explains a point's failure: the first `oom`, else `failed`, `timeout` or `skipped`.

    Return None if none of `rows` has such a status.
    """
    for wanted in _MOST_TELLING_FIRST:
        for row in rows:
            if status[row] == wanted:
                return int(row)
    return None


def _changes(values: np.ndarray) -> np.ndarray:
    """Return a mask of the entries that differ from the one before. The first always does."""
    return np.asarray(np.diff(values, prepend=-1) != 0)


def _curve_numbers(settings: dict[str, _Setting], row_count: int) -> np.ndarray:
    """Number the combinations of settings in order. Renumbering after each setting keeps them from overflowing."""
    combination = np.zeros(row_count, dtype=np.int64)
    for codes, values in settings.values():
        extended = combination * (len(values) + 1) + codes + 1
        combination = np.unique(extended, return_inverse=True)[1]
    return combination


def _key_of(settings: dict[str, _Setting], row: int) -> dict[str, Any]:
    return {name: values[codes[row]] for name, (codes, values) in settings.items() if codes[row] >= 0}


def _labelled(curves: list[CurveRows], settings: dict[str, _Setting]) -> list[CurveRows]:
    """Label each curve by the settings that tell it from the others."""
    shown = {name for name, setting in settings.items() if len(setting.values) > 1}
    if "scaling" in shown:  # A label says weak or strong by the batch that it names.
        shown |= set(BATCHES)
    # An option may be all that tells a curve from one that ran with the default.
    shown |= {name for name in varying(curve.key for curve in curves) if name.startswith("options.")}
    return [replace(curve, label=label(curve.key, shown)) for curve in curves]


def _settings(trials: pd.DataFrame) -> dict[str, _Setting]:
    """Return the columns that tell curves apart, without the cells that were observed or follow from others."""
    from_sweep = pd.notna(texts(trials, "point_id"))
    ignored = _ignored_cells(trials, from_sweep)
    if pd.notna(texts(trials, "mesh")).any():  # The sweep has set it.
        trials = trials.assign(tensor_parallel=np.nan_to_num(numbers(trials, "tensor_parallel"), nan=1))
        del ignored["tensor_parallel"]

    settings = {}
    for name in trials.columns:
        if name in _NOT_SETTINGS:
            continue
        column = trials[name]
        if name in ignored:
            column = column.astype(object).mask(ignored[name])
        if column.notna().any():
            settings[str(name)] = _factorize(column, whole=name in _WHOLE_NUMBERS or bool(column.isna().any()))
    if "precision" in settings:
        settings["precision"] = _with_unseen_precision(settings, from_sweep)
    return settings


def _ignored_cells(trials: pd.DataFrame, from_sweep: np.ndarray) -> dict[str, np.ndarray]:
    """Return, for some columns, a mask of the rows in which the column is not a setting."""
    ignored = _follows_from_workers(trials)
    timed_here = from_sweep | (numbers(trials, "steps") > 0)  # Also where the ids were dropped.
    ignored |= dict.fromkeys(schema.OBSERVED, timed_here)
    ignored["hardware"] = from_sweep
    ignored["basis"] = texts(trials, "basis") == "measured"  # It goes without saying.
    return ignored


def _with_unseen_precision(settings: dict[str, _Setting], from_sweep: np.ndarray) -> _Setting:
    """Return the `precision` setting, with blanks filled in from trials that have the same other settings.

    A trial has a blank if it ended before its script's precision was observed.
    """
    precision = settings["precision"]
    unseen = (precision.codes < 0) & from_sweep
    if not unseen.any():
        return precision
    others = [setting.codes for name, setting in settings.items() if name != "precision"]
    of_like_trials = pd.Series(precision.codes).groupby(others).transform("max")
    return _Setting(np.where(unseen, of_like_trials, precision.codes), precision.values)


def _follows_from_workers(trials: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return, for each batch column, a mask of the rows in which it varies along the curve."""
    scaling = texts(trials, "scaling")
    strong = scaling == "strong"
    unstated = pd.isna(scaling)
    if unstated.any():  # The batch that is held is the one with fewer values.
        per_worker = numbers(trials, "batch_per_worker")
        global_batch = numbers(trials, "global_batch")
        fewer = len(np.unique(global_batch[unstated])) < len(np.unique(per_worker[unstated]))
        strong |= unstated & ~np.isnan(global_batch) & (np.isnan(per_worker) | fewer)
    accumulates = numbers(trials, "auto_accumulation") == 1
    largest = numbers(trials, "max_batch") == 1
    return {
        "batch_per_worker": (strong & ~accumulates) | largest,
        "global_batch": ~strong & ~accumulates,
        "grad_accumulation": accumulates,
    }


def _factorize(column: pd.Series, whole: bool) -> _Setting:
    """Encode a column, with its values sorted: numbers first, then text."""
    try:
        codes, distinct = pd.factorize(column)
    except TypeError:  # lists, in a DataFrame made by hand
        codes, distinct = pd.factorize(column.map(str, na_action="ignore"))
    values = [_for_json(value, whole) for value in distinct]
    order = sorted(range(len(values)), key=lambda index: (isinstance(values[index], str), values[index]))
    sorted_codes = np.where(codes < 0, -1, np.argsort(order)[codes])
    return _Setting(sorted_codes, [values[index] for index in order])


def _for_json(value: Any, whole: bool) -> Any:
    """Return a value as JSON can hold it. pandas turns whole numbers into floats where a column has nulls."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and np.isfinite(value):
        return int(value) if whole and value.is_integer() else value
    return value if isinstance(value, int | str) else str(value)
