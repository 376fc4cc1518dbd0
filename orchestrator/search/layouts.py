"""Finds the fastest layout of each worker count from a third of them.

A Gaussian process over the settings that differ starts from the usual rule (least splitting, largest batch), and the
layout that could yet be the fastest runs next. Every choice follows from the trials so far, so it resumes from any.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.analysis.layouts import job_of
from orchestrator.search.rounds import FINALISTS, LAYOUT_SHARE, LOOKS, History, MemoryLimits, Request
from orchestrator.spec.point import Point

OPTIMISM = 1.0  # standard deviations
RULE = {"tensor_parallel": -0.15, "batch_per_worker": 0.1, "options.activation_checkpointing": -0.25}
"""The change of log throughput that is expected when a setting is doubled, or switched on."""
SLOPE, BEND, REACH, NOISE = 0.1, 0.15, 1.5, 0.02
"""How far the rule's slopes may be off, how far and over how many doublings the truth may bend, and a trial's noise."""


def best_layout(points: Sequence[Point], history: History, *, repeats: int | None, seed: int) -> Iterator[Request]:
    """Every worker count has an answer before the closest are repeated."""
    groups = defaultdict(list)
    for point in points:
        groups[str(job_of(_settings(point)))].append(point)
    for group in groups.values():
        yield from _scout(group, history)
    for repeat in range(1, repeats or LOOKS[0]):
        for group in groups.values():
            first = {point.id: rate for point in group if (rate := _rate(history, point, 0))}
            for point in sorted((p for p in group if p.id in first), key=lambda p: -first[p.id])[:FINALISTS]:
                if _rate(history, point, repeat - 1) and not history.row(point, repeat):
                    yield Request(point, repeat)


def _scout(points: Sequence[Point], history: History) -> Iterator[Request]:
    features, expected = _features(points)
    distances = ((features[:, None] - features) ** 2).sum(axis=2)
    covariance = 1 + SLOPE**2 * features @ features.T + BEND**2 * np.exp(-distances / (2 * REACH**2))
    limits = MemoryLimits()
    while True:
        rows = [history.row(point, 0) for point in points]
        for point, row in zip(points, rows, strict=True):
            if row and row["status"] == "oom":
                limits.record(point)
        seen = [index for index, row in enumerate(rows) if row and row["status"] == "ok"]
        untried = [index for index, row in enumerate(rows) if not row and not limits.obstacle(points[index])]
        if not untried or len(seen) >= max(len(points) // LAYOUT_SHARE, FINALISTS):
            return
        promise = expected
        if seen:
            gaps = np.log([_rate(history, points[index], 0) for index in seen]) - expected[seen]
            weights = np.linalg.solve(covariance[np.ix_(seen, seen)] + NOISE**2 * np.eye(len(seen)), covariance[seen]).T
            doubt = np.sqrt(np.maximum(covariance.diagonal() - (weights * covariance[:, seen]).sum(axis=1), 0))
            promise = expected + weights @ (gaps - gaps.mean()) + OPTIMISM * doubt
        yield Request(points[max(untried, key=promise.__getitem__)], 0)


def _rate(history: History, point: Point, repeat: int) -> float:
    row = history.row(point, repeat)
    return row["samples_per_s"] if row and row["status"] == "ok" else 0


def _settings(point: Point) -> dict[str, object]:
    """Without what follows from the others."""
    follow = ("point_id", "nodes", "flops_per_step", "link_bits", "estimated_")
    return {name: value for name, value in point.columns().items() if not name.startswith(follow)}


def _features(points: Sequence[Point]) -> tuple[np.ndarray, np.ndarray]:
    """A row for each point, with numbers in doublings and other values as switches, and what the rule expects of it."""
    table = [_settings(point) | {"nodes": point.nodes} for point in points]
    columns, expected = [np.zeros(len(points))], np.zeros(len(points))
    for name in dict.fromkeys(
        name for row in table for name in row if name not in ("global_batch", "grad_accumulation")
    ):
        values = [str(row.get(name)) for row in table]
        if all(value.isdigit() and int(value) for value in values):
            own = [np.log2([int(value) for value in values])]
        else:
            own = [np.array(values) == value for value in sorted(set(values))[1:]]
        columns += [column - column.mean() for column in own]
        expected = expected + RULE.get(name, 0) * sum(own)
    return np.column_stack(columns), expected
