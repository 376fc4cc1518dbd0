"""The points of two runs, and which of them measure the same work."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from orchestrator.analysis.compare.differences import Difference
from orchestrator.analysis.curves import numbers, split, start_numbers, succeeded, telling_failure, texts

_IDENTITY = {"model", "model_size", "scaling"}
"""Points that differ in these are different work. Any other setting may be the very change under test."""
_REHEARSAL_SETTINGS = ("basis", "link", "node_link", "gpu_type")

Side = Literal["before", "after"]


@dataclass(frozen=True)
class Timed:
    """One point of one run."""

    key: dict[str, Any]
    workers: int
    nodes: int | None
    status: str
    samples_per_s: float | None = None
    """The geometric mean of its repeats."""
    logs: tuple[float, ...] = ()
    """The logarithm of each repeat's throughput."""
    unit: str | None = None
    failures: int = 0
    """Trials that gave no throughput, beside those that did."""
    point_id: str | None = None
    hardware: str | None = None

    @property
    def repeats(self) -> int:
        return len(self.logs)


def timed_points(trials: pd.DataFrame) -> list[Timed]:
    """Reduce a run's trials to one entry for each point."""
    ok = succeeded(trials)
    rates = numbers(trials, "samples_per_s")
    starts = start_numbers(trials)
    statuses = texts(trials, "status")
    units = texts(trials, "unit")
    point_ids = texts(trials, "point_id")
    hardware = texts(trials, "hardware")

    def timed(key: dict[str, Any], workers: int, nodes: int | None, rows: np.ndarray) -> Timed:
        ok_rows = rows[ok[rows]]
        if len(ok_rows) == 0:
            row = telling_failure(rows, statuses)
            return Timed(key, workers, nodes, "failed" if row is None else statuses[row], hardware=hardware[rows[0]])
        logs = _mean_log_of_each_start(rates[ok_rows], starts[ok_rows])
        return Timed(
            key,
            workers,
            nodes,
            status="ok",
            samples_per_s=float(f"{math.exp(logs.mean()):.12g}"),  # Rounding undoes the error of exp(log(x)).
            logs=tuple(logs.tolist()),
            unit=units[ok_rows[0]],
            failures=len(rows) - len(ok_rows),
            point_id=point_ids[ok_rows[0]],
            hardware=hardware[ok_rows[0]],
        )

    points = []
    for curve in split(trials):
        for (workers, nodes), rows in zip(curve.points, curve.rows_by_point(), strict=True):
            points.append(timed(curve.key, workers, nodes, rows))
    return points


def _mean_log_of_each_start(rates: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Average the repeats that ran in the same processes, since they are not independent of each other."""
    _, start_of_trial = np.unique(starts, return_inverse=True)
    return np.bincount(start_of_trial, np.log(rates)) / np.bincount(start_of_trial)


class Pairing:
    """Pairs the points of two runs that have the same workers, nodes and `shared` settings.

    A setting that has one value in each run is not shared: if the values differ, it is the change under test, and
    is listed in `differences`. Nodes are compared only if both runs give them.
    """

    def __init__(self, before: list[Timed], after: list[Timed]) -> None:
        self._before = before
        self._after = after
        self.shared, self.differences = _shared_and_differing_settings(before, after)
        self.rehearsal = _rehearsed_side(before, after)
        self._by_nodes = any(point.nodes for point in before) and any(point.nodes for point in after)
        if self.rehearsal:
            # Each of its links stands beside the one real run, on the same nodes if there is a point to be had.
            self.shared = [name for name in self.shared if name not in _REHEARSAL_SETTINGS]
            if not _placements(before) & _placements(after):
                self._by_nodes = False

    def pairs(self) -> list[tuple[Timed, Timed]]:
        """Return the pairs as (before, after). A real point is paired with each link that it was rehearsed over."""
        if self.rehearsal == "after":
            return [(before, after) for after, before in self._partners(self._after, self._before)]
        if self.rehearsal == "before":
            return self._partners(self._before, self._after)
        return self._partners(list(self._by_place(self._before).values()), self._after)

    def _partners(self, points: list[Timed], others: list[Timed]) -> list[tuple[Timed, Timed]]:
        by_place = self._by_place(others)
        if self.rehearsal:  # Of several simulated GPUs, the one that the real run had stands beside it.
            real_gpus = {other.hardware for other in others}
            points = [point for point in points if point.hardware in real_gpus] or points
        return [(point, by_place[self._place(point)]) for point in points if self._place(point) in by_place]

    def _by_place(self, points: list[Timed]) -> dict[tuple[Any, ...], Timed]:
        """Index points by shared settings, workers and nodes. If nodes are not compared, keep the one on the fewest."""
        by_place: dict[tuple[Any, ...], Timed] = {}
        for point in points:
            by_place.setdefault(self._place(point), point)
        return by_place

    def _place(self, point: Timed) -> tuple[Any, ...]:
        settings = [point.key.get(name) for name in self.shared]
        return *settings, point.workers, point.nodes if self._by_nodes else None


def describe(points: list[Timed], shared: Collection[str]) -> str:
    """Name a run's worker counts and the settings of its first point, for the error when nothing matches."""
    if not points:
        return "no trials"
    counts = sorted({point.workers for point in points})
    workers = f"{', '.join(map(str, counts[:8]))} workers"
    settings = ", ".join(f"{name} {value}" for name, value in points[0].key.items() if name in shared)
    return f"{workers} ({settings})" if settings else workers


def _shared_and_differing_settings(before: list[Timed], after: list[Timed]) -> tuple[list[str], list[Difference]]:
    """Return the names of the settings that paired points must agree in, and the settings that changed between runs."""
    names: dict[str, Any] = {}
    for point in before + after:
        names |= point.key
    shared = []
    differences = []
    for name in names:
        old_values = {point.key.get(name) for point in before}
        new_values = {point.key.get(name) for point in after}
        is_constant = len(old_values) == len(new_values) == 1
        is_known = {None} not in (old_values, new_values)
        if not is_constant or (name in _IDENTITY and is_known):
            shared.append(name)
        elif old_values != new_values:
            differences.append(Difference(name, old_values.pop(), new_values.pop()))
    return shared, differences


def _rehearsed_side(before: list[Timed], after: list[Timed]) -> Side | None:
    """Return which run was rehearsed, if only one was."""
    before_is_rehearsed = any(point.key.get("basis", "recorded") != "recorded" for point in before)
    after_is_rehearsed = any(point.key.get("basis", "recorded") != "recorded" for point in after)
    if before_is_rehearsed == after_is_rehearsed:
        return None
    return "before" if before_is_rehearsed else "after"


def _placements(points: list[Timed]) -> set[tuple[int, int | None]]:
    return {(point.workers, point.nodes) for point in points if point.workers > 1}
