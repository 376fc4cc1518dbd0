"""Where each point's step goes, and why it falls short of perfect scaling."""

from dataclasses import replace
from statistics import fmean

import numpy as np

from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.curves import CurveRows, numbers, succeeded, texts
from orchestrator.analysis.findings import findings
from orchestrator.diagnosis import windows
from orchestrator.diagnosis.evidence import Evidence
from orchestrator.diagnosis.losses import FLOOR, Losses, losses, parts
from orchestrator.diagnosis.traffic import with_traffic
from orchestrator.diagnosis.windows import Ladder
from orchestrator.results.tables import Tables


def explain(tables: Tables, curve_rows: list[CurveRows], curves: list[Curve]) -> list[Curve]:
    """The curves, with their breakdowns, causes, evidence and findings."""
    trials, noun, evidence = tables.trials, tables.worker_noun, Evidence(tables)
    by_trial, trial_id = windows.read(tables.diagnostics), texts(trials, "trial_id")
    step_s, wait_s, rounds = (numbers(trials, name) for name in ("step_time_s", "data_wait_s", "repeat"))
    timed, same_samples = succeeded(trials) & (step_s > 0), numbers(trials, "same_samples") == 1
    traffic = texts(trials, "traffic")
    # The samples really trained on, since a script may not do as the batch keys say.
    per_step = numbers(trials, "samples_per_s") * step_s

    def ladder_of(rows: np.ndarray) -> Ladder:
        return windows.ladder(
            [by_trial.get(one, {}) for one in trial_id[rows]], rounds[rows], step_s[rows], wait_s[rows]
        )

    def explained(own: CurveRows, curve: Curve) -> Curve:
        if not (baseline := curve.baseline):
            return curve
        if not timed[own.rows].any():
            return replace(curve, findings=findings(curve, {}, None, noun))
        rows = {place: found[timed[found]] for place, found in zip(own.points, own.rows_by_point(), strict=True)}
        ladders = {place: ladder_of(found) for place, found in rows.items() if len(found) and by_trial}
        base = (baseline.workers, baseline.nodes)
        diagnosed = any(ladder.diagnosed for ladder in ladders.values())
        base_per_step = fmean(per_step[rows[base]]) if len(rows[base]) else np.nan
        points = []
        for place, point in zip(own.points, curve.points, strict=True):
            if len(rows[place]) and point.step_time_s:
                ladder, lost = ladders.get(place), None
                shrink = fmean(per_step[rows[place]]) / base_per_step * baseline.workers / point.workers
                if ladder and ladder.diagnosed and place != base and base in ladders:
                    strong = curve.scaling == "strong" or shrink < 0.8
                    lost = losses(ladder, ladders[base], point.step_time_s, shrink, strong, baseline.workers == 1)
                point = _with_breakdown(point, baseline, ladder, lost, shrink)
                point = with_traffic(point, traffic[rows[place][0]], ladder)
                if lost:
                    point = _with_losses(point, lost)
                elif place == base and diagnosed:
                    point = replace(point, cause="none")
                point = replace(point, evidence=evidence.about(curve, point, rows[place], ladder, lost))
            points.append(point)
        curve = replace(curve, points=tuple(points))
        repeating = next((place for place, found in rows.items() if same_samples[found].any()), None)
        return replace(curve, findings=findings(curve, ladders, repeating, noun))

    return [explained(own, curve) for own, curve in zip(curve_rows, curves, strict=True)]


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
