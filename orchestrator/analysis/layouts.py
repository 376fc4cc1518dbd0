"""For each job and worker count, the fastest way to run it that fitted."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from orchestrator.analysis import labels, ratios
from orchestrator.analysis.answers import BestLayout, Curve, CurvePoint, LayoutPoint
from orchestrator.analysis.curves import CurveRows, numbers, succeeded
from orchestrator.analysis.traffic import traffic_by_kind
from orchestrator.spec.note import Note

# Settings that change how a job is run. Any other, known or not, may make it another job, or change a worker's price.
_WAYS_TO_RUN = {
    "backend",
    "framework",
    "strategy",
    "precision",
    "scaling",
    "batch_per_worker",
    "global_batch",
    "grad_accumulation",
    "auto_accumulation",
    "cpus_per_worker",
    "tensor_parallel",
    "pipeline_parallel",
    "replicas",
    "max_batch",
}


class Candidate(NamedTuple):
    """A measured point, with the curve that holds its settings."""

    curve: Curve
    point: CurvePoint

    @property
    def samples_per_s(self) -> float:
        return self.point.samples_per_s or 0


def job_of(key: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a curve that say which job it is, without those that say how it is run."""
    return {
        name: value
        for name, value in key.items()
        if name not in _WAYS_TO_RUN and not name.startswith(("options.", "env."))
    }


def candidates(curves: Iterable[Curve]) -> list[list[Candidate]]:
    """Group the measured points by job and worker count, and return the groups, each with its fastest point first."""
    jobs: dict[tuple[Any, ...], dict[int, list[Candidate]]] = defaultdict(lambda: defaultdict(list))
    for curve in curves:
        job = (curve.unit, *job_of(curve.key).items())
        for point in curve.measured:
            jobs[job][point.workers].append(Candidate(curve, point))
    groups = []
    for by_workers in jobs.values():
        for workers in sorted(by_workers):
            groups.append(sorted(by_workers[workers], key=lambda candidate: -candidate.samples_per_s))
    return groups


def best_layouts(trials: pd.DataFrame, rows: list[CurveRows], curves: list[Curve]) -> tuple[BestLayout, ...]:
    """Return the fastest point of each job and worker count. Its `ties` are those not significantly slower than it."""
    ok = succeeded(trials)
    rates = numbers(trials, "samples_per_s")
    trial_rates = {}
    for curve_rows, curve in zip(rows, curves, strict=True):
        for point, point_rows in zip(curve.points, curve_rows.rows_by_point(), strict=True):
            trial_rates[id(point)] = rates[point_rows[ok[point_rows]]]
    return tuple(_best_of(group, trial_rates) for group in candidates(curves))


def _best_of(group: list[Candidate], trial_rates: dict[int, np.ndarray]) -> BestLayout:
    best, *others = group
    ties = []
    why = None
    for other, ratio in zip(others, _ratios_to_first(group, trial_rates), strict=True):
        if ratio.verdict != "slower":
            ties.append(layout(*other))
        elif why is None:
            why = _why_slower(other, best)
    return BestLayout(**vars(layout(*best)), ties=tuple(ties), why=why)


def _ratios_to_first(group: list[Candidate], trial_rates: dict[int, np.ndarray]) -> list[ratios.Ratio]:
    """Return each later candidate's throughput over the first one's, with an interval from their trials' spread."""
    samples = []
    for candidate in group:
        # The trials give the spread. They are scaled to lie about the point's own figure, which may be the whole run's.
        rates = trial_rates[id(candidate.point)]
        samples.append(rates / np.exp(np.log(rates).mean()) * candidate.samples_per_s)
    candidate_of_trial = np.repeat(np.arange(len(samples)), [len(rates) for rates in samples])
    no_rounds = np.full(len(candidate_of_trial), np.nan)  # Trials of two curves were not run in pairs.
    return ratios.fit(np.concatenate(samples), candidate_of_trial, no_rounds).ratios[1:]


def layout(curve: Curve, point: CurvePoint) -> LayoutPoint:
    """Return a point as a `LayoutPoint`, whose key is the curve's settings with the point's batch per worker."""
    key = dict(curve.key)
    if point.batch_per_worker:
        key["batch_per_worker"] = point.batch_per_worker
    return LayoutPoint(
        workers=point.workers,
        key=key,
        samples_per_s=point.samples_per_s or 0,
        peak_memory_bytes=point.peak_memory_bytes,
        nodes=point.nodes,
        point_id=point.point_id,
        tokens_per_s=point.tokens_per_s,
        mfu=point.mfu,
    )


def _why_slower(slow: Candidate, fast: Candidate) -> Note | None:
    """Return a note that blames communication, or None if that explains under half of the gap in time a sample."""
    slow_share = _communication_share(slow.point)
    fast_share = _communication_share(fast.point)
    if slow_share is None or fast_share is None or not slow.point.traffic:
        return None
    # Both sides are in units of the slow layout's time for a sample, in which the fast one takes `speed`.
    speed = slow.samples_per_s / (fast.samples_per_s or 1)
    if slow_share - speed * fast_share < (1 - speed) / 2:
        return None
    slow_key = layout(*slow).key
    return Note(
        "layout.slower_by_communication",
        label=labels.label(slow_key, labels.varying([layout(*fast).key, slow_key])),
        speed=speed,
        share=slow_share,
        kinds=traffic_by_kind(slow.point),
        best_share=fast_share,
        best_kinds=traffic_by_kind(fast.point),
    )


def _communication_share(point: CurvePoint) -> float | None:
    if not (point.step_breakdown_s and point.step_time_s):
        return None
    return point.step_breakdown_s.get("communication", 0) / point.step_time_s
