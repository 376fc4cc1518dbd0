"""Where each point's step goes, and why it falls short of perfect scaling."""

from dataclasses import replace
from statistics import fmean

import numpy as np

from orchestrator.analysis import windows
from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.curves import CurveRows, numbers, succeeded, texts
from orchestrator.analysis.evidence import Evidence
from orchestrator.analysis.findings import findings
from orchestrator.analysis.losses import FLOOR, Losses, losses, parts
from orchestrator.analysis.windows import Ladder
from orchestrator.results.tables import Tables


def explain(tables: Tables, rows: list[CurveRows], curves: list[Curve]) -> list[Curve]:
    """The curves, with their breakdowns, causes, evidence and findings."""
    explainer = _Explainer(tables)
    return [explainer.explain(own, curve) for own, curve in zip(rows, curves, strict=True)]


class _Explainer:
    def __init__(self, tables: Tables) -> None:
        trials = tables.trials
        self._noun, self._evidence = tables.worker_noun, Evidence(tables)
        self._windows, self._trial_id = windows.read(tables.diagnostics), texts(trials, "trial_id")
        self._step_s, self._wait_s = numbers(trials, "step_time_s"), numbers(trials, "data_wait_s")
        self._rounds, self._same_samples = numbers(trials, "repeat"), numbers(trials, "same_samples") == 1
        self._timed = succeeded(trials) & (self._step_s > 0)
        self._samples_per_step = numbers(trials, "samples_per_s") * self._step_s

    def explain(self, own: CurveRows, curve: Curve) -> Curve:
        if not (baseline := curve.baseline):
            return curve
        if not self._timed[own.rows].any():
            return replace(curve, findings=findings(curve, {}, None, self._noun))
        rows = {place: found[self._timed[found]] for place, found in zip(own.points, own.rows_by_point(), strict=True)}
        ladders = {place: self._ladder(found) for place, found in rows.items() if len(found) and self._windows}
        base = (baseline.workers, baseline.nodes)
        diagnosed = any(ladder.diagnosed for ladder in ladders.values())
        points = []
        for place, point in zip(own.points, curve.points, strict=True):
            if len(rows[place]) and point.step_time_s:
                ladder, lost = ladders.get(place), None
                shrink = self._shrink(rows[place], rows[base]) * baseline.workers / point.workers
                if ladder and ladder.diagnosed and place != base and base in ladders:
                    strong = curve.scaling == "strong" or shrink < 0.8
                    lost = losses(ladder, ladders[base], point.step_time_s, shrink, strong, baseline.workers == 1)
                point = _with_breakdown(point, baseline, ladder, lost, shrink)
                if lost:
                    point = _with_losses(point, lost)
                elif place == base and diagnosed:
                    point = replace(point, cause="none")
                if evidence := self._evidence.about(curve, point, rows[place], ladder, lost):
                    point = replace(point, evidence=evidence)
            points.append(point)
        curve = replace(curve, points=tuple(points))
        repeating = next((place for place, found in rows.items() if self._same_samples[found].any()), None)
        return replace(curve, findings=findings(curve, ladders, repeating, self._noun))

    def _ladder(self, rows: np.ndarray) -> Ladder:
        found = [self._windows.get(trial_id, {}) for trial_id in self._trial_id[rows]]
        return windows.ladder(found, self._rounds[rows], self._step_s[rows], self._wait_s[rows])

    def _shrink(self, rows: np.ndarray, base_rows: np.ndarray) -> float:
        """From the samples really trained on, since a script may not do as the batch keys say."""
        if not len(base_rows):
            return float("nan")
        own, base = (self._samples_per_step[found].tolist() for found in (rows, base_rows))
        return fmean(own) / fmean(base)


def _with_breakdown(
    point: CurvePoint, baseline: CurvePoint, ladder: Ladder | None, lost: Losses | None, shrink: float
) -> CurvePoint:
    step_s, alone = point.step_time_s or 0, baseline.workers == 1
    if ladder and ladder.diagnosed:
        found = dict(lost.breakdown) if lost else parts(ladder, step_s)
    elif point.data_wait_s is not None:
        found = {"compute": step_s - min(point.data_wait_s, step_s), "input": min(point.data_wait_s, step_s)}
        if alone and point.workers > 1 and baseline.step_time_s and baseline.data_wait_s is not None:
            compute_s = min(found["compute"], shrink * (baseline.step_time_s - baseline.data_wait_s))
            found |= {"compute": compute_s, "unexplained": found["compute"] - compute_s}
    else:
        return point
    if point.workers > 1 and found.keys().isdisjoint({"communication", "unexplained"}):
        found["compute_and_communication"] = found.pop("compute")
    # Noise can put a rung below the one beneath it.
    found = {name: max(seconds, 0.0) for name, seconds in found.items()}
    found = {name: seconds * step_s / sum(found.values()) for name, seconds in found.items()}
    return replace(point, step_breakdown_s=found, bottleneck=max(found, key=found.__getitem__))


def _with_losses(point: CurvePoint, lost: Losses) -> CurvePoint:
    step_s = point.step_time_s or 0
    lows = {name: loss.low for name, loss in lost.by_cause.items() if loss.low is not None}
    highs = {name: loss.high for name, loss in lost.by_cause.items() if loss.high is not None}
    cannot_tell = lost.total.low is None and lost.total.value > FLOOR * step_s
    return replace(
        point,
        cause=lost.named[0] if lost.named else None if cannot_tell else "none",
        causes=lost.named,
        ideal_step_time_s=step_s - lost.total.value,
        lost_s={name: loss.value for name, loss in lost.by_cause.items()},
        lost_low_s=lows or None,
        lost_high_s=highs or None,
    )
