"""From what the user asks to points on the table's curves."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.analysis.answers import Curve, Prediction
from orchestrator.analysis.curves import CurveRows, numbers, split, succeeded
from orchestrator.analysis.labels import BATCHES
from orchestrator.analysis.prediction.family import Family, Timing
from orchestrator.analysis.prediction.link import between_nodes
from orchestrator.analysis.prediction.model import COVERAGE
from orchestrator.analysis.ratios import t_quantile
from orchestrator.analysis.scaling import judge
from orchestrator.errors import InputError
from orchestrator.results.tables import Tables
from orchestrator.spec.link import Link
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
    """The counts given, on every curve in turn; or each row of `at`, on the curves that its other columns select.

    `at` has the column names of `trials.parquet`. Only `workers` is needed.
    """
    if at is not None and not (workers is None and nodes is None and batch_per_worker is None):
        raise InputError("--at lists the points itself: leave out --workers, --nodes and --batch-per-worker.")
    if at is None and workers is None:
        raise InputError("Say where to predict: --workers 8,16, or --at POINTS.csv.")
    families, keys = _families(tables, None if link is None else read_link(link))

    def answer(key: Key, count: int, spread: int | None) -> Prediction:
        return families[_job(key)].with_speedup(key, count, spread)

    if at is None:
        counts = _counts(workers, "workers")
        spreads: list[int | None] = [*_counts(nodes, "nodes")] or [None]
        if not counts:
            raise InputError("The list of workers is empty. Give counts, as in --workers 8,16.")
        batches = _counts(batch_per_worker, "batch_per_worker")
        keys = _distinct(_rebatched(key, {"batch_per_worker": b}) for key in keys for b in batches) or keys
        _check_size(len(keys) * len(counts) * len(spreads))
        return [answer(*point) for point in itertools.product(keys, counts, spreads)]

    if "workers" not in at:
        raise InputError("The points to predict need a column of workers.")
    _check_size(len(at))
    settings = {name for key in keys for name in key}
    unused = [name for name in at.columns if name not in settings and name not in _COUNTS]
    notes = tuple(f"The column '{name}' is no setting of these timings, and was passed over." for name in unused)
    found: list[Prediction] = []
    for number, row in enumerate(at.drop(columns=unused).to_dict("records"), 1):
        given = {name: value for name, value in row.items() if name == "workers" or not pd.isna(value)}
        sizes = {name: _count(given.pop(name), f"Point {number}: {name}") for name in _COUNTS if name in given}
        count, spread = sizes.pop("workers"), sizes.pop("nodes", None)
        selected = (key for key in keys if all(_alike(key.get(name), value) for name, value in given.items()))
        answers = [answer(key, count, spread) for key in _distinct(_rebatched(key, sizes) for key in selected)]
        if not answers:
            reason = f"No timing has {', '.join(f'{name} {value}' for name, value in given.items())}."
            answers = [Prediction(given, count, spread, sizes.get("batch_per_worker"), reason=reason)]
        found += [replace(one, notes=one.notes + notes) for one in answers]
        _check_size(len(found))
    return found


def _families(tables: Tables, stated_link: Link | None) -> tuple[dict[tuple[Any, ...], Family], list[Key]]:
    rows = split(tables.trials)
    if not rows:
        raise InputError(f"{tables.name}: there is no trial to predict from.")
    rate = np.where(succeeded(tables.trials), numbers(tables.trials, "samples_per_s"), np.nan)
    timings: dict[tuple[Any, ...], list[Timing]] = defaultdict(list)
    for own, curve in zip(rows, judge(tables.trials, rows, 0), strict=True):
        timings[_job(curve.key)] += _timings(curve, own, np.log(rate[own.rows]))
    devices = {own.key.get("device") for own in rows}
    links = {device: between_nodes(tables.links, device) for device in devices}
    families = {job: Family(own, stated_link, links[dict(job).get("device")]) for job, own in timings.items()}
    return families, [own.key for own in rows]


def _timings(curve: Curve, rows: CurveRows, logs: np.ndarray) -> Iterator[Timing]:
    """The spread between trials is pooled along the curve."""
    ok = ~np.isnan(logs)
    logs, point_of = logs[ok], rows.point_of[ok]
    means = np.bincount(point_of, logs) / np.maximum(np.bincount(point_of), 1)
    freedom = len(logs) - len(curve.measured)
    reach = freedom and t_quantile(freedom, 1 - COVERAGE) * np.linalg.norm(logs - means[point_of]) / math.sqrt(freedom)
    for point in curve.points:
        yield Timing(curve, point, math.exp(reach * math.sqrt(1 + 1 / max(point.repeats, 1))) if freedom else None)


def _job(key: Key) -> tuple[Any, ...]:
    return tuple(item for item in key.items() if item[0] not in _HOW_BATCHED)


def _rebatched(key: Key, sizes: dict[str, int]) -> Key:
    """The key of the same job's curve at other batch settings."""
    held = [name for name in BATCHES if name in sizes]
    if not held:
        return key | sizes
    changed = {name: value for name, value in key.items() if name not in BATCHES} | sizes
    if "scaling" in key:
        changed["scaling"] = "weak" if held == ["batch_per_worker"] else "strong"
    if "auto_accumulation" in key:
        changed["auto_accumulation"] = len(held) == 2
    if len(held) == 2:
        changed.pop("grad_accumulation", None)
    return changed


def _distinct(keys: Iterable[Key]) -> list[Key]:
    found: dict[frozenset[tuple[str, Any]], Key] = {}
    for key in keys:
        found.setdefault(frozenset(key.items() - {("auto_accumulation", False), ("grad_accumulation", 1)}), key)
    return list(found.values())


def _alike(setting: Any, typed: Any) -> bool:
    try:
        return float(setting) == float(typed) or str(setting) == str(typed)
    except (TypeError, ValueError):
        return setting is not None and str(setting).casefold() == str(typed).casefold()


def _counts(values: Counts, name: str) -> list[int]:
    if values is None:
        return []
    listed = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return [_count(value, name) for value in listed]


def _count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Real) or not 1 <= float(value) <= _LARGEST_COUNT or value % 1:
        raise InputError(f"{name} is {value!r}. Give a whole number from 1 to {_LARGEST_COUNT:,}.")
    return int(float(value))


def _check_size(predictions: int) -> None:
    if predictions > MOST_PREDICTIONS:
        raise InputError(f"That asks for over {MOST_PREDICTIONS:,} predictions. Choose fewer points, or fewer curves.")
