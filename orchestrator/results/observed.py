"""A script chooses its own backend and batch, so its curve's settings are corrected from what its trials counted."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.spec.point import UNDECLARED, Point

SAME_BATCH = 1.05
"""Global batches within this ratio count as one, since 64 divided among 3 workers makes 63."""

CurveRows = Sequence[tuple[Point, dict[str, Any]]]
"""The stored rows of one curve, each with the point that the sweep asked for."""


class _CountedBatch(NamedTuple):
    """What one optimizer step held. These sort by their global batch."""

    global_batch: int
    batch_per_worker: int
    accumulation: int


def relabel(rows: CurveRows) -> None:
    """Write the observed backend, batch and kind of scaling into a curve's rows, in place.

    Rows that counted nothing, such as failures, are relabelled too, so that all remain one curve.
    """
    backend = _observed_backend(rows)
    observed = _observed_points(rows)
    for point, row in rows:
        if point.workers in observed:
            point = observed[point.workers]
        elif observed:
            point = observed[min(observed)].changed(workers=point.workers)
        batch_is_known = point.batch_per_worker != UNDECLARED
        row.update(
            backend=backend,
            scaling=point.scaling,
            grad_accumulation=point.grad_accumulation,
            auto_accumulation=point.auto_accumulation,
            batch_per_worker=point.batch_per_worker if batch_is_known else None,
            global_batch=point.global_batch if batch_is_known else None,
        )


def _observed_backend(rows: CurveRows) -> str:
    """Return the first backend observed that differs from the requested one, or else the requested one."""
    for point, row in rows:
        if row["backend"] != point.backend:
            return str(row["backend"])
    first_point, _ = rows[0]
    return first_point.backend


def _observed_points(rows: CurveRows) -> dict[int, Point]:
    """Return, by worker count, the point with the batch that was counted.

    The result is empty if a batch was not counted, or the batches fit neither strong nor weak scaling.
    """
    asked, _ = rows[0]
    batches = _counted_batches(rows)
    scaling = _scaling_settings(asked, batches) if batches else None
    if scaling is None:
        return {}
    points = {}
    for workers, batch in batches.items():
        point = replace(
            asked,
            workers=workers,
            batch_per_worker=batch.batch_per_worker,
            grad_accumulation=batch.accumulation,
            global_batch=batch.global_batch,
        )
        points[workers] = replace(point, **scaling)
    return points


def _counted_batches(rows: CurveRows) -> dict[int, _CountedBatch]:
    """Return the largest batch counted at each worker count, or nothing if a successful trial counted none."""
    fullest: dict[int, _CountedBatch] = {}
    for point, row in rows:
        if row["status"] != "ok":
            continue
        if not row.get("counted_batch"):
            return {}
        per_worker = row["counted_batch"]
        accumulation = row["counted_accumulation"]
        batch = _CountedBatch(per_worker * accumulation * row["replicas"], per_worker, accumulation)
        fullest[point.workers] = max(batch, fullest.get(point.workers, batch))
    return fullest


def _scaling_settings(asked: Point, batches: dict[int, _CountedBatch]) -> dict[str, Any] | None:
    """Return the point's fields for strong or weak scaling, by which batch stays constant, or None if neither."""
    global_batches = [batch.global_batch for batch in batches.values()]
    holds_global_batch = max(global_batches) <= SAME_BATCH * min(global_batches)
    holds_worker_batch = len({batch.batch_per_worker for batch in batches.values()}) == 1
    holds_accumulation = len({batch.accumulation for batch in batches.values()}) == 1
    if len(batches) == 1:  # One worker count fits either kind, so the sweep decides.
        holds_global_batch = asked.scaling == "strong"

    if holds_global_batch and (holds_worker_batch or holds_accumulation):
        return {
            "scaling": "strong",
            "auto_accumulation": not holds_accumulation or (asked.auto_accumulation and holds_worker_batch),
            "global_batch": batches[min(batches)].global_batch,
        }
    if holds_worker_batch and holds_accumulation:
        return {"scaling": "weak", "auto_accumulation": False}
    return None
