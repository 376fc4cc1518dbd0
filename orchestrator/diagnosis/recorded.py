"""Finds the costs within a recorded point's steady step. A record has no experiments, so they come from its waits."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from orchestrator.analysis.answers import Cost, Curve, CurvePoint
from orchestrator.spec.note import Note
from orchestrator.spec.record import RecordedRun

LEAST_SHARE = 0.1
"""A cost is named only with this share of the step, since two runs differ by some percent anyway."""


class _Step(NamedTuple):
    """A point's steady step on its mean rank, in seconds."""

    loading: float
    computing: float
    exchanging: float
    """The backward pass and the collectives, less `straggling`."""
    straggling: float
    samples_per_worker: float


def with_recorded_costs(records: Sequence[RecordedRun], curves: list[Curve]) -> list[Curve]:
    return [_diagnosed(curve, records) for curve in curves] if records else curves


def _diagnosed(curve: Curve, records: Sequence[RecordedRun]) -> Curve:
    baseline = curve.baseline and _step(curve.baseline, records)
    if not baseline:
        return curve
    points = []
    for point in curve.points:
        step = None if point is curve.baseline else _step(point, records)
        points.append(_with_costs(point, step, baseline) if step else point)
    return replace(curve, points=tuple(points))


def _step(point: CurvePoint, records: Sequence[RecordedRun]) -> _Step | None:
    runs = [run for run in records if run.point_id == point.point_id and run.backward_and_sync_s is not None]
    if not (runs and point.step_time_s and point.samples_per_s):
        return None
    waiting_s = fmean(run.backward_and_sync_s or 0 for run in runs)
    straggling_s = fmean(run.straggler_s or 0 for run in runs)
    loading_s = point.data_wait_s or 0
    computing_s = max(point.step_time_s - waiting_s - loading_s, 1e-9)
    samples = point.samples_per_s * point.step_time_s / point.workers
    return _Step(loading_s, computing_s, waiting_s - straggling_s, straggling_s, samples)


def _with_costs(point: CurvePoint, step: _Step, baseline: _Step) -> CurvePoint:
    """Return the point with the costs that its waits show.

    Where the forward pass has slowed, as on crowded cores or with a small batch, the backward pass has too, and that
    is no communication.
    """
    shrink = step.samples_per_worker / baseline.samples_per_worker
    backward_s = baseline.exchanging * max(shrink, step.computing / baseline.computing)
    lost_s = {
        "communication": step.exchanging - backward_s,
        "straggler": step.straggling - shrink * baseline.straggling,
        "input": step.loading - shrink * baseline.loading,
    }
    evidence = {
        "communication": Note(
            "record.communication", lost_s=lost_s["communication"], time_s=step.exchanging + step.straggling
        ),
        "straggler": Note("record.straggler", lost_s=lost_s["straggler"]),
        "input": Note("record.input", lost_s=lost_s["input"]),
    }
    least_s = LEAST_SHARE * (point.step_time_s or 0)
    causes = tuple(sorted((cause for cause in lost_s if lost_s[cause] > least_s), key=lambda cause: -lost_s[cause]))
    if not causes:
        return point
    costs = [Cost(point.point_id, cause, lost_s[cause], None, None, "samples", significant=True) for cause in causes]
    said = tuple(evidence[cause] for cause in causes)
    return replace(point, cause=causes[0], causes=causes, costs=tuple(costs), evidence=said)
