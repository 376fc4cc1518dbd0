"""Which trials make a point, and which points make a curve."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.analysis.labels import BATCHES, label, varying
from orchestrator.results import schema

_MEASUREMENTS = {column.name for column in schema.MEASUREMENTS} | {"fix", "fix_of"}
_WHOLE = {column.name for column in schema.TRIALS if column.type in ("int", "swept")}


@dataclass(frozen=True, eq=False)
class CurveRows:
    """One curve's place in a table of trials: `trials.iloc[rows]` are its trials."""

    key: dict[str, Any]
    label: str
    """The part of `key` that differs between the table's curves."""
    points: tuple[tuple[int, int | None], ...]
    """Workers and nodes, in that order."""
    rows: np.ndarray
    """Positions in the table, in the order of `points`."""
    point_of: np.ndarray
    """For each of `rows`, its index in `points`."""

    def rows_by_point(self) -> list[np.ndarray]:
        edges = self.point_of.searchsorted(np.arange(len(self.points) + 1)).tolist()
        return [self.rows[start:end] for start, end in pairwise(edges)]


def split(trials: pd.DataFrame) -> list[CurveRows]:
    """The curves of a table, in the order of their keys. Rows with no worker count belong to none."""
    workers, nodes = numbers(trials, "workers"), np.nan_to_num(numbers(trials, "nodes"))
    rows = np.flatnonzero(workers > 0)
    if not len(rows):
        return []
    settings = _settings(trials)
    curve = np.zeros(len(trials), dtype=np.int64)
    for codes, values in settings.values():
        curve = np.unique(curve * (len(values) + 1) + codes + 1, return_inverse=True)[1]
    rows = rows[np.lexsort((nodes[rows], workers[rows], curve[rows]))]
    new_curve = np.diff(curve[rows], prepend=-1) != 0
    new_point = new_curve | (np.diff(workers[rows], prepend=0) != 0) | (np.diff(nodes[rows], prepend=0) != 0)
    point = np.cumsum(new_point)
    starts = np.flatnonzero(new_curve).tolist()
    swept = {name for name, (_, values) in settings.items() if len(values) > 1}
    shown = swept | set(BATCHES) if "scaling" in swept else swept

    curves = []
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=True):
        own, first = rows[start:end], rows[start]
        key = {name: values[codes[first]] for name, (codes, values) in settings.items() if codes[first] >= 0}
        points = tuple((int(workers[row]), int(nodes[row]) or None) for row in own[new_point[start:end]])
        curves.append(CurveRows(key, "", points, own, point[start:end] - point[start]))
    # An option may be all that tells a curve from one that ran with the default.
    shown |= {name for name in varying(curve.key for curve in curves) if name.startswith("options.")}
    return [replace(curve, label=label(curve.key, shown)) for curve in curves]


def numbers(table: pd.DataFrame, column: str) -> np.ndarray:
    """A column as floats: NaN where it is null, infinite or absent."""
    if column not in table:
        return np.full(len(table), np.nan)
    values = pd.to_numeric(table[column], errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def texts(table: pd.DataFrame, column: str) -> np.ndarray:
    """A column as objects: None where it is null or absent."""
    if column not in table:
        return np.full(len(table), None)
    return np.where(table[column].isna().to_numpy(), np.array(None), table[column].to_numpy(dtype=object))


def succeeded(trials: pd.DataFrame) -> np.ndarray:
    """Which rows hold a throughput that can be used."""
    status = texts(trials, "status")
    return ((status == "ok") | pd.isna(status)) & (numbers(trials, "samples_per_s") > 0)


def start_numbers(trials: pd.DataFrame) -> np.ndarray:
    """The same number for rows that were timed in the same processes."""
    shared = pd.factorize(texts(trials, "start_id"))[0]
    return np.where(shared < 0, -1 - np.arange(len(trials)), shared)


def telling_failure(rows: np.ndarray, status: np.ndarray) -> int | None:
    """Of a point's trials, none of which succeeded, the row that says most about why."""
    return next(
        (row for wanted in ("oom", "failed", "timeout", "skipped") for row in rows if status[row] == wanted), None
    )


def _settings(trials: pd.DataFrame) -> dict[str, tuple[np.ndarray, list[Any]]]:
    """For each column that tells curves apart: its values in order, and each row's index in them, or -1."""
    follows = _follows_from_workers(trials)
    from_sweep = pd.notna(texts(trials, "point_id"))
    timed_here = from_sweep | (numbers(trials, "steps") > 0)  # Also where the ids were dropped.
    follows |= dict.fromkeys(schema.OBSERVED, timed_here) | {"hardware": from_sweep}
    follows["basis"] = texts(trials, "basis") == "measured"  # It goes without saying.
    if pd.notna(texts(trials, "mesh")).any():  # The sweep has set it.
        trials = trials.assign(tensor_parallel=np.nan_to_num(numbers(trials, "tensor_parallel"), nan=1))
        del follows["tensor_parallel"]
    settings = {}
    for name in trials.columns:
        if name in ("workers", "nodes") or name in _MEASUREMENTS - schema.OBSERVED:
            continue
        column = trials[name].astype(object).mask(follows[name]) if name in follows else trials[name]
        if column.notna().any():
            settings[str(name)] = _factorize(column, whole=name in _WHOLE or bool(column.isna().any()))
    if "precision" in settings and (unseen := (settings["precision"][0] < 0) & from_sweep).any():
        # A script's precision is observed. A trial that never got so far belongs with those that did.
        codes, values = settings["precision"]
        others = [other for name, (other, _) in settings.items() if name != "precision"]
        settings["precision"] = np.where(unseen, pd.Series(codes).groupby(others).transform("max"), codes), values
    return settings


def _follows_from_workers(trials: pd.DataFrame) -> dict[str, np.ndarray]:
    """For each batch column, the rows in which it varies along the curve."""
    scaling = texts(trials, "scaling")
    auto = numbers(trials, "auto_accumulation") == 1
    strong, unstated = scaling == "strong", pd.isna(scaling)
    if unstated.any():  # The batch that is held is the one with fewer values.
        per_worker, overall = numbers(trials, "batch_per_worker"), numbers(trials, "global_batch")
        fewer = len(np.unique(overall[unstated])) < len(np.unique(per_worker[unstated]))
        strong |= unstated & ~np.isnan(overall) & (np.isnan(per_worker) | fewer)
    largest = numbers(trials, "max_batch") == 1
    return {"batch_per_worker": strong & ~auto | largest, "global_batch": ~strong & ~auto, "grad_accumulation": auto}


def _factorize(column: pd.Series, whole: bool) -> tuple[np.ndarray, list[Any]]:
    try:
        codes, found = pd.factorize(column)
    except TypeError:  # lists, in a DataFrame made by hand
        codes, found = pd.factorize(column.map(str, na_action="ignore"))
    values = [_plain(value, whole) for value in found]
    order = sorted(range(len(values)), key=lambda index: (isinstance(values[index], str), values[index]))
    return np.where(codes < 0, -1, np.argsort(order)[codes]), [values[index] for index in order]


def _plain(value: Any, whole: bool) -> Any:
    """The value as JSON can hold it. pandas turns whole numbers into floats where a column has nulls."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and np.isfinite(value):
        return int(value) if whole and value.is_integer() else value
    return value if isinstance(value, int | str) else str(value)
