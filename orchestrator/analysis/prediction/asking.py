"""From what the user asks to points on the table's curves."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.analysis.answers import Prediction
from orchestrator.analysis.curves import CurveRows, numbers, split, succeeded
from orchestrator.analysis.labels import BATCHES
from orchestrator.analysis.prediction.family import Family
from orchestrator.analysis.prediction.link import between_nodes
from orchestrator.analysis.prediction.timings import TimedPoint, timed_points
from orchestrator.analysis.scaling import judge
from orchestrator.errors import InputError
from orchestrator.results.tables import Tables
from orchestrator.spec.link import Link
from orchestrator.spec.note import Note
from orchestrator.sweep.links import read_link

Counts = int | Iterable[int] | None
Key = dict[str, Any]

MOST_PREDICTIONS = 100_000
_LARGEST_COUNT = 10**9
_COUNTS = ("workers", "nodes", *BATCHES, "grad_accumulation")
_HOW_BATCHED = (*BATCHES, "grad_accumulation", "auto_accumulation", "scaling")


def predict(
    tables: Tables,
    *,
    workers: Counts = None,
    nodes: Counts = None,
    batch_per_worker: Counts = None,
    at: pd.DataFrame | None = None,
    link: str | None = None,
) -> list[Prediction]:
    """Predict the counts given on every curve, or each row of `at` on the curves that its other columns select.

    `at` has the column names of `trials.parquet`. Only `workers` is needed.
    """
    if at is not None and not (workers is None and nodes is None and batch_per_worker is None):
        raise InputError("--at lists the points itself: leave out --workers, --nodes and --batch-per-worker.")
    if at is None and workers is None:
        raise InputError("Say where to predict: --workers 8,16, or --at POINTS.csv.")
    predictor = _Predictor(tables, None if link is None else read_link(link))
    if at is None:
        return _on_every_curve(predictor, workers, nodes, batch_per_worker)
    return _at_points(predictor, at)


class _Predictor:
    """Holds the keys of a table's curves, and a family for each job among them."""

    def __init__(self, tables: Tables, stated_link: Link | None) -> None:
        rows = split(tables.trials)
        if not rows:
            raise InputError(f"{tables.name}: there is no trial to predict from.")
        self.keys = [curve_rows.key for curve_rows in rows]
        devices = {key.get("device") for key in self.keys}
        measured_links = {device: between_nodes(tables.links, device) for device in devices}
        self._families = {}
        for job, points in _points_by_job(tables.trials, rows).items():
            self._families[job] = Family(points, stated_link, measured_links[dict(job).get("device")])

    def predict(self, key: Key, workers: int, nodes: int | None) -> Prediction:
        return self._families[_job(key)].with_speedup(key, workers, nodes)


def _points_by_job(trials: pd.DataFrame, rows: list[CurveRows]) -> dict[tuple[Any, ...], list[TimedPoint]]:
    rates = np.where(succeeded(trials), numbers(trials, "samples_per_s"), np.nan)
    points: dict[tuple[Any, ...], list[TimedPoint]] = defaultdict(list)
    for curve_rows, curve in zip(rows, judge(trials, rows, 0), strict=True):
        points[_job(curve.key)] += timed_points(curve, curve_rows, np.log(rates[curve_rows.rows]))
    return points


def _on_every_curve(predictor: _Predictor, workers: Counts, nodes: Counts, batches: Counts) -> list[Prediction]:
    worker_counts = _counts(workers, "workers")
    node_counts: list[int | None] = [*_counts(nodes, "nodes")] or [None]
    if not worker_counts:
        raise InputError("The list of workers is empty. Give counts, as in --workers 8,16.")
    keys = predictor.keys
    batch_sizes = _counts(batches, "batch_per_worker")
    if batch_sizes:
        pairs = itertools.product(keys, batch_sizes)
        keys = _distinct(_rebatched(key, {"batch_per_worker": batch}) for key, batch in pairs)
    _check_size(len(keys) * len(worker_counts) * len(node_counts))
    return [predictor.predict(*point) for point in itertools.product(keys, worker_counts, node_counts)]


def _at_points(predictor: _Predictor, at: pd.DataFrame) -> list[Prediction]:
    if "workers" not in at:
        raise InputError("The points to predict need a column of workers.")
    _check_size(len(at))
    known = set(_COUNTS).union(*predictor.keys)
    unused = [name for name in at.columns if name not in known]
    notes = tuple(Note("prediction.column_unused", column=name) for name in unused)
    predictions = []
    for number, row in enumerate(at.drop(columns=unused).to_dict("records"), 1):
        for prediction in _at_point(predictor, row, number):
            predictions.append(replace(prediction, notes=prediction.notes + notes))
        _check_size(len(predictions))
    return predictions


def _at_point(predictor: _Predictor, row: dict[str, Any], number: int) -> list[Prediction]:
    """Predict one row's counts on each curve that has the row's other settings. An empty cell selects any curve."""
    settings = {name: value for name, value in row.items() if name == "workers" or not pd.isna(value)}
    counts = {}
    for name in _COUNTS:
        if name in settings:
            counts[name] = _count(settings.pop(name), f"Point {number}: {name}")
    workers = counts.pop("workers")
    nodes = counts.pop("nodes", None)
    keys = _distinct(_rebatched(key, counts) for key in predictor.keys if _has_settings(key, settings))
    if not keys:
        reason = Note("prediction.no_such_curve", settings=tuple(settings.items()))
        return [Prediction(settings, workers, nodes, counts.get("batch_per_worker"), reason=reason)]
    return [predictor.predict(key, workers, nodes) for key in keys]


def _job(key: Key) -> tuple[Any, ...]:
    """Return a curve's settings, less those of its batch."""
    return tuple((name, value) for name, value in key.items() if name not in _HOW_BATCHED)


def _rebatched(key: Key, sizes: dict[str, int]) -> Key:
    """Return a copy of a curve's key with the batch settings in `sizes`, and with its scaling changed to match."""
    held = [name for name in BATCHES if name in sizes]
    if not held:
        return key | sizes
    accumulation_follows = len(held) == 2  # With both batches held, accumulation makes up the difference.
    changed = {name: value for name, value in key.items() if name not in BATCHES} | sizes
    if "scaling" in key:
        changed["scaling"] = "strong" if "global_batch" in held else "weak"
    if "auto_accumulation" in key:
        changed["auto_accumulation"] = accumulation_follows
    if accumulation_follows:
        changed.pop("grad_accumulation", None)
    return changed


def _distinct(keys: Iterable[Key]) -> list[Key]:
    """Drop repeated keys. One that spells a default out is the same as one that leaves it out."""
    defaults = {("auto_accumulation", False), ("grad_accumulation", 1)}
    distinct: dict[frozenset[tuple[str, Any]], Key] = {}
    for key in keys:
        distinct.setdefault(frozenset(key.items() - defaults), key)
    return list(distinct.values())


def _has_settings(key: Key, settings: Key) -> bool:
    return all(_alike(key.get(name), typed) for name, typed in settings.items())


def _alike(setting: Any, typed: Any) -> bool:
    """Return whether the user typed this setting: as an equal number, or as the same text in any case."""
    try:
        return float(setting) == float(typed) or str(setting) == str(typed)
    except (TypeError, ValueError):
        return setting is not None and str(setting).casefold() == str(typed).casefold()


def _counts(values: Counts, name: str) -> list[int]:
    if values is None:
        return []
    if isinstance(values, Iterable) and not isinstance(values, str):
        return [_count(value, name) for value in values]
    return [_count(values, name)]


def _count(value: Any, name: str) -> int:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not 1 <= float(value) <= _LARGEST_COUNT or value % 1:
        raise InputError(f"{name} is {value!r}. Give a whole number from 1 to {_LARGEST_COUNT:,}.")
    return int(float(value))


def _check_size(predictions: int) -> None:
    if predictions > MOST_PREDICTIONS:
        raise InputError(f"That asks for over {MOST_PREDICTIONS:,} predictions. Choose fewer points, or fewer curves.")
