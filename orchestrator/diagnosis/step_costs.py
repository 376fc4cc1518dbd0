"""Finds the costs within each point's steady step, from its diagnostic windows."""

from dataclasses import replace
from statistics import fmean

import numpy as np

from orchestrator.analysis.answers import Cost, Curve, CurvePoint, Scale
from orchestrator.analysis.curves import CurveRows, numbers, succeeded, texts
from orchestrator.diagnosis import repeated_data, windows
from orchestrator.diagnosis.evidence import EvidenceTables
from orchestrator.diagnosis.findings import findings
from orchestrator.diagnosis.losses import FLOOR, Losses, Reference, breakdown, losses
from orchestrator.diagnosis.traffic import with_traffic
from orchestrator.diagnosis.windows import Ladder
from orchestrator.results.tables import Tables

_BUSIER = 1.2
_SHRINKING_BATCH = 0.8
"""Where a worker's batch is less than this share of the baseline's, scaling is strong whatever the keys say."""


def with_step_costs(tables: Tables, curve_rows: list[CurveRows], curves: list[Curve]) -> list[Curve]:
    """Add breakdowns, costs, evidence and findings to curves that are judged by their steady steps."""
    diagnoser = _StepDiagnoser(tables)
    return [diagnoser.diagnose(curve, rows) for rows, curve in zip(curve_rows, curves, strict=True)]


class _StepDiagnoser:
    """Holds the columns of the tables, which are read once for all curves."""

    def __init__(self, tables: Tables) -> None:
        trials = tables.trials
        self._noun = tables.worker_noun
        self._evidence = EvidenceTables(tables)
        self._windows = windows.read(tables.diagnostics)
        self._trial_id = texts(trials, "trial_id")
        self._traffic = texts(trials, "traffic")
        self._rounds = numbers(trials, "repeat")
        self._step_s = numbers(trials, "step_time_s")
        self._wait_s = numbers(trials, "data_wait_s")
        self._threads = numbers(trials, "threads_per_worker")
        self._cores_used = numbers(trials, "cpu_cores_used")
        self._timed = succeeded(trials) & (self._step_s > 0)
        self._same_samples = numbers(trials, "same_samples") == 1
        # The samples really trained on, since a script may not do as the batch keys say.
        self._samples_per_step = numbers(trials, "samples_per_s") * self._step_s

    def diagnose(self, curve: Curve, curve_rows: CurveRows) -> Curve:
        """Return the curve with its findings, and with a breakdown, costs and evidence on each timed point."""
        if not curve.baseline:
            return curve
        timed_rows = {}
        for scale, rows in zip(curve_rows.points, curve_rows.rows_by_point(), strict=True):
            if self._timed[rows].any():
                timed_rows[scale] = rows[self._timed[rows]]
        ladders = {scale: self._ladder(rows) for scale, rows in timed_rows.items() if self._windows}

        points = tuple(self._diagnose_point(curve, point, timed_rows, ladders) for point in curve.points)
        curve = replace(curve, points=points)
        repeating = [scale for scale, rows in timed_rows.items() if self._same_samples[rows].any()]
        repeats_data = repeated_data.in_a_step(repeating[0]) if repeating else None
        return replace(curve, findings=findings(curve, ladders, repeats_data, self._noun))

    def _diagnose_point(
        self, curve: Curve, point: CurvePoint, timed_rows: dict[Scale, np.ndarray], ladders: dict[Scale, Ladder]
    ) -> CurvePoint:
        baseline = curve.baseline
        if not (baseline and point.scale in timed_rows and point.step_time_s):
            return point
        rows = timed_rows[point.scale]
        ladder = ladders.get(point.scale)
        shrink = self._batch_of(point, timed_rows) / self._batch_of(baseline, timed_rows)
        more_threads = curve.key.get("device") == "cpu" and self._more_threads(timed_rows.get(baseline.scale), rows)
        lost = _losses(curve, point, ladders, shrink, more_threads)

        point = _with_breakdown(point, baseline, ladder, lost, shrink)
        point = with_traffic(point, self._traffic[rows[0]], ladder)
        if lost:
            point = _with_losses(point, lost)
        elif point.scale == baseline.scale and any(other.diagnosed for other in ladders.values()):
            point = replace(point, cause="none")
        return replace(point, evidence=self._evidence.about(curve, point, rows, ladder, lost))

    def _more_threads(self, baseline_rows: np.ndarray | None, rows: np.ndarray) -> bool:
        """Return whether a baseline's worker had more threads than the point's, and kept more cores busy with them."""
        if baseline_rows is None:
            return False
        threads = self._threads[rows].max()
        busier = self._cores_used[baseline_rows].mean() > _BUSIER * threads
        return bool(busier and self._threads[baseline_rows].min() > threads)

    def _batch_of(self, point: CurvePoint, timed_rows: dict[Scale, np.ndarray]) -> float:
        """Return the samples that one worker trains on in a step, or NaN if no step was timed."""
        if point.scale not in timed_rows:
            return np.nan
        return fmean(self._samples_per_step[timed_rows[point.scale]]) / point.workers

    def _ladder(self, rows: np.ndarray) -> Ladder:
        trials = [self._windows.get(trial_id, {}) for trial_id in self._trial_id[rows]]
        return windows.ladder(trials, self._rounds[rows], self._step_s[rows], self._wait_s[rows])


def _losses(
    curve: Curve, point: CurvePoint, ladders: dict[Scale, Ladder], shrink: float, more_threads: bool
) -> Losses | None:
    """Return the time that a point's step loses against perfect scaling, by cause.

    Return None for the baseline, or without diagnostic windows. `shrink` is a worker's batch over the baseline's.
    """
    baseline = curve.baseline
    ladder = ladders.get(point.scale)
    if not (baseline and baseline.scale in ladders and ladder and ladder.diagnosed) or point is baseline:
        return None
    strong = curve.scaling == "strong" or shrink < _SHRINKING_BATCH
    reference = Reference(ladders[baseline.scale], shrink, strong, baseline.workers == 1, more_threads)
    return losses(ladder, reference, point.step_time_s or 0)


def _with_breakdown(
    point: CurvePoint, baseline: CurvePoint, ladder: Ladder | None, lost: Losses | None, shrink: float
) -> CurvePoint:
    """Return the point with `step_breakdown_s` and `bottleneck`, from the diagnostic windows or else its data waits."""
    step_s = point.step_time_s or 0
    if lost:
        parts = dict(lost.breakdown)
    elif ladder and ladder.diagnosed:
        parts = breakdown(ladder, step_s)
    elif point.data_wait_s is not None:
        parts = _parts_from_waits(point, baseline, shrink)
    else:
        return point
    if point.workers > 1 and parts.keys().isdisjoint({"communication", "unexplained"}):
        parts["compute_and_communication"] = parts.pop("compute")

    # Noise can put a rung below the one beneath it.
    parts = {name: max(seconds, 0.0) for name, seconds in parts.items()}
    total_s = sum(parts.values())
    parts = {name: seconds * step_s / total_s for name, seconds in parts.items()}
    return replace(point, step_breakdown_s=parts, bottleneck=max(parts, key=parts.__getitem__))


def _parts_from_waits(point: CurvePoint, baseline: CurvePoint, shrink: float) -> dict[str, float]:
    """Split a step's seconds into `input` and `compute` by its measured wait for data, without diagnostic windows.

    With a one-worker baseline, compute is at most the baseline's times `shrink`, and the rest is `unexplained`.
    """
    step_s = point.step_time_s or 0
    input_s = min(point.data_wait_s or 0.0, step_s)
    busy_s = step_s - input_s
    if baseline.workers == 1 < point.workers and baseline.step_time_s and baseline.data_wait_s is not None:
        compute_s = min(busy_s, shrink * (baseline.step_time_s - baseline.data_wait_s))
        return {"compute": compute_s, "input": input_s, "unexplained": busy_s - compute_s}
    return {"compute": busy_s, "input": input_s}


def _with_losses(point: CurvePoint, lost: Losses) -> CurvePoint:
    """Return the point with its costs, causes and ideal step time set from `lost`."""
    step_s = point.step_time_s or 0
    costs = []
    for name, loss in lost.by_cause.items():
        significant = name in lost.significant
        costs.append(Cost(point.point_id, name, loss.value, loss.low, loss.high, "experiment", significant=significant))

    cause: str | None = "none"
    if lost.significant:
        cause = lost.significant[0]
    elif lost.total.low is None and lost.total.value > FLOOR * step_s:  # Time is lost, but one repeat cannot say where.
        cause = None
    ideal_s = step_s - lost.total.value
    return replace(point, cause=cause, causes=lost.significant, costs=tuple(costs), ideal_step_time_s=ideal_s)
