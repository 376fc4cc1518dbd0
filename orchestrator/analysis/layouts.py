"""For each job and worker count, the fastest way to run it that fitted."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.analysis import labels, ratios
from orchestrator.analysis.answers import BestLayout, Curve, CurvePoint, LayoutPoint
from orchestrator.analysis.curves import CurveRows, numbers, succeeded
from orchestrator.diagnosis import traffic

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

Candidate = tuple[Curve, CurvePoint]


def job_of(key: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in key.items()
        if name not in _WAYS_TO_RUN and not name.startswith(("options.", "env."))
    }


def candidates(curves: Iterable[Curve]) -> list[list[Candidate]]:
    """For each job and worker count, its measured points, the fastest first."""
    jobs: dict[tuple[Any, ...], dict[int, list[Candidate]]] = defaultdict(lambda: defaultdict(list))
    for curve in curves:
        job = (curve.unit, *job_of(curve.key).items())
        for point in curve.measured:
            jobs[job][point.workers].append((curve, point))
    return [
        sorted(job[workers], key=lambda pair: -(pair[1].overall.samples_per_s or 0))
        for job in jobs.values()
        for workers in sorted(job)
    ]


def best_layouts(trials: pd.DataFrame, rows: list[CurveRows], curves: list[Curve]) -> tuple[BestLayout, ...]:
    ok, rate = succeeded(trials), numbers(trials, "samples_per_s")
    rates = {
        id(point): rate[its[ok[its]]]
        for own, curve in zip(rows, curves, strict=True)
        for point, its in zip(curve.points, own.rows_by_point(), strict=True)
    }
    found = []
    for best, *others in candidates(curves):
        # Each point's trials, about its own figure. Those of two curves were not run in pairs.
        points = [point for _, point in (best, *others)]
        spread = [rates[id(p)] / np.exp(np.log(rates[id(p)]).mean()) * p.overall.samples_per_s for p in points]
        index = np.repeat(np.arange(len(spread)), [len(each) for each in spread])
        fit = ratios.fit(np.concatenate(spread), index, np.full(len(index), np.nan))
        slower = [ratio.verdict == "slower" for ratio in fit.ratios[1:]]
        ties = tuple(layout(*other) for other, lost in zip(others, slower, strict=True) if not lost)
        beaten = (other for other, lost in zip(others, slower, strict=True) if lost)
        why = next(filter(None, (_why(best, other) for other in beaten)), None)
        found.append(BestLayout(**vars(layout(*best)), ties=ties, why=why))
    return tuple(found)


def layout(curve: Curve, point: CurvePoint) -> LayoutPoint:
    point = point.overall
    key = curve.key | ({"batch_per_worker": point.batch_per_worker} if point.batch_per_worker else {})
    figures = (point.samples_per_s or 0, point.peak_memory_bytes, point.nodes, point.point_id, point.tokens_per_s)
    return LayoutPoint(point.workers, key, *figures, point.mfu)


def _why(best: Candidate, other: Candidate) -> str | None:
    """Only where communication accounts for at least half of the gap."""
    (_, fast), (_, slow) = best, other
    if not (fast.step_breakdown_s and slow.traffic and slow.step_breakdown_s and fast.step_time_s and slow.step_time_s):
        return None
    share = (slow.overall.samples_per_s or 0) / (fast.overall.samples_per_s or 1)
    fast_s, slow_s = (each.get("communication", 0) for each in (fast.step_breakdown_s, slow.step_breakdown_s))
    if slow_s / slow.step_time_s - share * fast_s / fast.step_time_s < (1 - share) / 2:
        return None
    keys = [layout(*each).key for each in (best, other)]
    name = labels.label(keys[1], labels.varying(keys)) or "another placement"
    own = f": {', '.join(traffic.kinds(fast))}" if fast.traffic else ""
    return (
        f"With {name} it is {labels.times(share)} as fast, since {slow_s / slow.step_time_s:.0%} of its step is "
        f"communication: {', '.join(traffic.kinds(slow))}. Of the best it is {fast_s / fast.step_time_s:.0%}{own}."
    )
