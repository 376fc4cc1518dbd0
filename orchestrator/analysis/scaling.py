"""Judges the steady steps: the speed-up, efficiency and verdict of every point, and how many workers to use."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.analysis import ratios, simulated
from orchestrator.analysis.answers import MIN_EFFICIENCY, Curve, CurvePoint, Scale, Steady, is_efficient
from orchestrator.analysis.curves import (
    CurveRows,
    most_looks,
    numbers,
    split,
    start_numbers,
    succeeded,
    telling_failure,
    texts,
)
from orchestrator.errors import InputError
from orchestrator.results.stored_notes import would_not_fit
from orchestrator.spec.note import Note

SINGLE_TIMINGS = Note("scaling.single_timings")
_MEANS = (
    *("tokens_per_s", "mfu", "link_error", "step_time_s", "data_wait_s", "setup_s", "warmup_s"),
    *("device_s", "host_s", "exposed_link_s", "device_error"),
)
"""The fields of a point that are the mean of its successful trials."""
_HIGHEST = (
    *("batch_per_worker", "global_batch", "grad_accumulation", "servers", "link_bits_per_s"),
    *("peak_memory_bytes", "reserved_memory_bytes"),
)
"""Those that are the highest of all its trials."""


class Timings:
    """The columns of a table of trials that speed-ups are fitted from."""

    def __init__(self, trials: pd.DataFrame) -> None:
        self.ok = succeeded(trials)
        self.rate = numbers(trials, "samples_per_s")
        self._rounds = numbers(trials, "repeat")
        self._looks = numbers(trials, "looks")
        self._starts = start_numbers(trials)

    def usable(self, rows: np.ndarray) -> np.ndarray:
        """Return those of the rows whose trial succeeded."""
        return np.asarray(rows[self.ok[rows]])

    def fit(self, rows_by_point: Sequence[np.ndarray], rates: np.ndarray | None = None) -> ratios.Fit:
        """Fit each point's throughput, and its ratio to the first point's, from the trials at these row numbers.

        `rates`, one for each row given, replace the stored throughputs.
        """
        rows = np.concatenate(rows_by_point)
        if rates is None:
            rates = self.rate[rows]
        point = ratios.point_numbers(rows_by_point)
        return ratios.fit(rates, point, self._rounds[rows], most_looks(self._looks[rows]), self._starts[rows])


def scaling(trials: pd.DataFrame, min_efficiency: float = MIN_EFFICIENCY) -> list[Curve]:
    """Return the curves of a table of trials, judged by their steady steps."""
    return judge(trials, split(trials), min_efficiency)


def judge(trials: pd.DataFrame, curves: list[CurveRows], min_efficiency: float, noun: str = "worker") -> list[Curve]:
    """Compute each curve's speed-ups, verdicts and recommended point from the trials, and return the `Curve`s.

    Only steady training steps count. `whole_run.py` adds the work that recurs between them, such as validation.
    """
    if not 0 <= min_efficiency <= 1:
        raise InputError(f"The minimum efficiency is {min_efficiency}. Give a share of perfect scaling, such as 0.7.")
    if not curves:
        return []
    timings = Timings(trials)
    units = texts(trials, "unit")
    parameters = numbers(trials, "parameters")
    gradient_bytes = numbers(trials, "gradient_bytes")
    every_point = _unjudged_points(trials, curves, timings.ok)

    judged = []
    for curve_rows in curves:
        points = tuple(islice(every_point, len(curve_rows.points)))
        curve = Curve(curve_rows.key, curve_rows.label, curve_rows.key.get("scaling"), points)
        rows = timings.usable(curve_rows.rows)
        if len(rows):
            points = _with_speedups(points, curve_rows, timings)
            curve = replace(
                curve,
                points=points,
                unit=units[rows[0]] or "samples",
                parameters=_number(np.fmax.reduce(parameters[rows])),
                gradient_bytes=_number(np.fmax.reduce(gradient_bytes[rows])),
                notes=tuple(_notes(points, noun)),
            )
            curve = with_choices(curve, min_efficiency)
        judged.append(curve)
    return judged


def with_choices(curve: Curve, min_efficiency: float) -> Curve:
    """Choose a measured curve's baseline, its fastest point, and the fastest that is also efficient enough."""
    measured = curve.measured
    baseline = measured[0]
    faster = [point for point in measured if point.verdict == "faster"]
    worthwhile = [point for point in faster if is_efficient(point.efficiency, min_efficiency)]
    fastest = _fastest(measured)
    recommended = _fastest([baseline, *worthwhile])
    return replace(
        curve,
        baseline_workers=baseline.workers,
        baseline_nodes=baseline.nodes,
        fastest_workers=fastest.workers,
        fastest_nodes=fastest.nodes,
        recommended_workers=recommended.workers,
        recommended_nodes=recommended.nodes,
    )


def _fastest(points: Sequence[CurvePoint]) -> CurvePoint:
    return max(points, key=lambda point: round(point.speedup or 0, 9))  # of equals, the first: the smallest


def _unjudged_points(trials: pd.DataFrame, curves: list[CurveRows], ok: np.ndarray) -> Iterator[CurvePoint]:
    """Yield the points of all curves in order, with the fields that need no baseline."""
    scales: list[Scale] = []
    rows_by_point = []
    for curve in curves:
        scales += curve.points
        rows_by_point += curve.rows_by_point()
    point_ids = texts(trials, "point_id")
    statuses = texts(trials, "status")
    errors = texts(trials, "error")
    bases = texts(trials, "basis")
    assumptions = texts(trials, "assumes")

    for scale, rows, fields in zip(scales, rows_by_point, _aggregates(trials, rows_by_point, ok), strict=True):
        if fields["repeats"]:
            fields["fits"] = True
        else:
            fields |= _failure(rows, statuses, errors)
        if bases[rows[0]] in ("rehearsed", "simulated", "recorded"):
            assumed = next(filter(None, assumptions[rows]), "")
            fields |= {"basis": bases[rows[0]], "assumes": tuple(assumed.splitlines())}
        yield simulated.with_interval(CurvePoint(scale.workers, scale.nodes, point_ids[rows[0]], **fields))


def _aggregates(trials: pd.DataFrame, rows_by_point: list[np.ndarray], ok: np.ndarray) -> Iterator[dict[str, Any]]:
    """Yield each point's `_MEANS`, `_HIGHEST` and `repeats`. Grouping the whole table at once keeps this fast."""
    rows = np.concatenate(rows_by_point)
    point = ratios.point_numbers(rows_by_point)
    timed = pd.DataFrame({name: np.where(ok, numbers(trials, name), np.nan)[rows] for name in _MEANS})
    sized = pd.DataFrame({name: numbers(trials, name)[rows] for name in _HIGHEST})
    all_means = timed.groupby(point).mean().to_numpy().tolist()
    all_highest = sized.groupby(point).max().to_numpy().tolist()
    all_repeats = np.bincount(point, ok[rows]).tolist()

    for means, highest, repeats in zip(all_means, all_highest, all_repeats, strict=True):
        fields: dict[str, Any] = {"repeats": int(repeats)}
        fields |= {name: mean for name, mean in zip(_MEANS, means, strict=True) if not math.isnan(mean)}
        fields |= {name: _number(value) for name, value in zip(_HIGHEST, highest, strict=True)}
        yield fields


def _failure(rows: np.ndarray, statuses: np.ndarray, errors: np.ndarray) -> dict[str, Any]:
    """Return the fields of a point that has no successful trial."""
    row = telling_failure(rows, statuses)
    if row is None:
        return {"status": "failed", "error": Note("scaling.no_throughput")}
    too_large = statuses[row] == "oom" or would_not_fit(errors[row])
    return {"status": statuses[row], "error": errors[row], "fits": False if too_large else None}


def _with_speedups(points: Sequence[CurvePoint], curve_rows: CurveRows, timings: Timings) -> tuple[CurvePoint, ...]:
    """Return the points with throughput, speed-up, efficiency and verdict set, against the first measured one."""
    measured = [point for point in points if point.repeats]
    usable = map(timings.usable, curve_rows.rows_by_point())
    fit = timings.fit([rows for rows in usable if len(rows)])
    baseline = measured[0]
    marginals = _marginal_speedups(measured, fit)

    judged = {}
    for point, throughput, ratio, marginal in zip(measured, fit.throughputs, fit.ratios, marginals, strict=True):
        if point.bound and baseline.bound and point is not baseline:
            ratio = simulated.speedup(ratio, point, baseline)
        else:
            ratio = ratio.widened(point.link_error or 0, baseline.link_error or 0)
        steady = Steady(
            samples_per_s=throughput,
            tokens_per_s=point.tokens_per_s,
            speedup=ratio.value,
            speedup_low=ratio.low,
            speedup_high=ratio.high,
            efficiency=ratio.value * baseline.workers / point.workers,
            verdict="baseline" if point is baseline else ratio.verdict,
        )
        judged[point.scale] = replace(point, **vars(steady), steady=steady, marginal_speedup=marginal)
    return tuple(judged.get(point.scale, point) for point in points)


def _marginal_speedups(measured: list[CurvePoint], fit: ratios.Fit) -> list[float | None]:
    """Return each point's speed-up over the fastest placement of the previous worker count."""
    marginals: list[float | None] = []
    previous = None
    for _, placements in groupby(zip(measured, fit.ratios, strict=True), key=lambda pair: pair[0].workers):
        speedups = [ratio.value for _, ratio in placements]
        marginals += [speedup / previous if previous else None for speedup in speedups]
        previous = max(speedups)
    return marginals


def _notes(points: Sequence[CurvePoint], noun: str) -> Iterator[Note]:
    """Yield a warning if the smallest point has no timing to be the baseline, and one if there are no intervals."""
    measured = [point for point in points if point.repeats]
    smallest = points[0]
    if smallest is not measured[0]:
        yield Note(
            "scaling.other_baseline", wanted=smallest.scale, status=smallest.status, used=measured[0].scale, noun=noun
        )
    if len(measured) > 1 and measured[1].speedup_low is None:
        yield SINGLE_TIMINGS


def _number(value: float) -> Any:
    """Return None for NaN, and an int for a whole number."""
    if math.isnan(value):
        return None
    return int(value) if value == int(value) else float(value)
