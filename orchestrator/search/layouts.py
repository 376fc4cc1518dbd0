"""Finds the fastest layout of each worker count, by timing only a third of the layouts.

A layout is one way to run a job: its tensor parallelism, sharding, checkpointing and batch. A Gaussian process over
those settings starts from the usual rule (least splitting, largest batch), and the layout with the highest upper bound
runs next. Every choice follows from the stored trials, so an interrupted search can resume.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.analysis.layouts import job_of
from orchestrator.search.rounds import FINALISTS, LAYOUT_SHARE, LOOKS, History, MemoryLimits, Request, judged
from orchestrator.spec.point import Point

OPTIMISM = 1.0
"""How many standard deviations are added to a layout's predicted log throughput when the next is chosen."""
RULE = {"tensor_parallel": -0.15, "batch_per_worker": 0.1, "options.activation_checkpointing": -0.25}
"""The change of log throughput that is expected when a setting is doubled, or switched on."""
SLOPE = 0.1
"""The standard deviation of the true slopes about the rule's."""
BEND = 0.15
"""The standard deviation of the truth about a straight line."""
LENGTH_SCALE = 1.5
"""The number of doublings over which it bends."""
NOISE = 0.02
"""The standard deviation of a trial's log throughput."""


def best_layout(points: Sequence[Point], history: History, *, repeats: int | None, seed: int) -> Iterator[Request]:
    """Yield the trials that find each job's fastest layout on each worker count.

    A third of the layouts run once, the most promising first. The `FINALISTS` fastest are then repeated.
    """
    groups = defaultdict(list)
    for point in points:
        groups[str(job_of(_settings(point)))].append(point)
    for group in groups.values():
        yield from _scout(group, history)
    finalists = []
    for group in groups.values():
        finalists += _finalists(group, history)
    for repeat in range(1, repeats or LOOKS[0]):
        for point in finalists:
            if _status(history, point, repeat - 1) == "ok" and not history.row(point, repeat):
                yield Request(point, repeat)


def _finalists(points: Sequence[Point], history: History) -> list[Point]:
    timed = [point for point in points if _status(history, point) == "ok"]
    return sorted(timed, key=lambda point: -_first_rate(history, point))[:FINALISTS]


def _scout(points: Sequence[Point], history: History) -> Iterator[Request]:
    """Yield a first trial of the most promising untried layout, until a third, and at least `FINALISTS`, are timed."""
    model = _GaussianProcess(points)
    enough = max(len(points) // LAYOUT_SHARE, FINALISTS)
    limits = MemoryLimits()
    rates: dict[int, float] = {}
    while True:
        statuses = [_status(history, point) for point in points]
        for index, status in enumerate(statuses):
            if status == "oom":
                limits.record(points[index])
            elif status == "ok" and index not in rates:
                rates[index] = _first_rate(history, points[index])
        untried = [index for index, status in enumerate(statuses) if not status and not limits.obstacle(points[index])]
        if not untried or len(rates) >= enough:
            return
        promise = model.upper_bounds(rates)
        yield Request(points[max(untried, key=promise.__getitem__)], 0)


class _GaussianProcess:
    """A model of the layouts' log throughput. Its mean is `RULE`, and its kernel is constant + linear + Gaussian."""

    def __init__(self, points: Sequence[Point]) -> None:
        columns = [np.zeros(len(points))]
        self._prior_mean = np.zeros(len(points))
        for name, encoded in _encoded_settings(points).items():
            columns += [column - column.mean() for column in encoded]
            self._prior_mean = self._prior_mean + RULE.get(name, 0) * sum(encoded)
        features = np.column_stack(columns)
        squared_distances = ((features[:, None] - features) ** 2).sum(axis=2)
        linear = SLOPE**2 * features @ features.T
        gaussian = BEND**2 * np.exp(-squared_distances / (2 * LENGTH_SCALE**2))
        self._kernel = 1 + linear + gaussian

    def upper_bounds(self, rates: dict[int, float]) -> np.ndarray:
        """Return each layout's posterior mean plus `OPTIMISM` standard deviations, given the rates of some by index."""
        if not rates:
            return self._prior_mean
        timed = sorted(rates)
        residuals = np.log([rates[index] for index in timed]) - self._prior_mean[timed]
        with_noise = self._kernel[np.ix_(timed, timed)] + NOISE**2 * np.eye(len(timed))
        weights = np.linalg.solve(with_noise, self._kernel[timed]).T
        mean = self._prior_mean + weights @ (residuals - residuals.mean())
        variance = self._kernel.diagonal() - (weights * self._kernel[:, timed]).sum(axis=1)
        return np.asarray(mean + OPTIMISM * np.sqrt(np.maximum(variance, 0)))


def _status(history: History, point: Point, repeat: int = 0) -> str | None:
    row = history.row(point, repeat)
    return row["status"] if row else None


def _first_rate(history: History, point: Point) -> float:
    """Return the throughput that the report would show for a point, from its first trial, which succeeded."""
    row = history.row(point, 0)
    assert row
    if history.profile(point):
        return judged([row], [point], history)[point.id].samples_per_s or 0
    return float(row["samples_per_s"])


def _settings(point: Point) -> dict[str, object]:
    """Return a point's columns, without those that follow from the others."""
    derived = ("point_id", "nodes", "flops_per_step", "link_bits", "estimated_")
    return {name: value for name, value in point.columns().items() if not name.startswith(derived)}


def _encoded_settings(points: Sequence[Point]) -> dict[str, list[np.ndarray]]:
    """Return each setting as columns with an entry for each point: counts in doublings, and other values one-hot."""
    table = [_settings(point) | {"nodes": point.nodes} for point in points]
    names: dict[str, None] = {}
    for row in table:
        names |= dict.fromkeys(row)
    encoded = {}
    for name in names:
        if name in ("global_batch", "grad_accumulation"):  # These follow from the batch per worker.
            continue
        values = [str(row.get(name)) for row in table]
        if all(value.isdigit() and int(value) for value in values):
            encoded[name] = [np.log2([int(value) for value in values])]
        else:
            encoded[name] = [np.array(values) == value for value in sorted(set(values))[1:]]
    return encoded
