"""Speed-up, efficiency and the verdict of every point, and how many workers to use."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.analysis import ratios
from orchestrator.analysis.answers import MIN_EFFICIENCY, Curve, CurvePoint, is_efficient
from orchestrator.analysis.curves import CurveRows, numbers, split, succeeded, telling_failure, texts
from orchestrator.analysis.words import placed
from orchestrator.errors import InputError

SINGLE_TIMINGS = "Single timings: the verdicts have no interval, and noise could change a close one."
_MEANS = ("step_time_s", "data_wait_s", "setup_s", "warmup_s")
_HIGHEST = ("batch_per_worker", "global_batch", "grad_accumulation", "peak_memory_bytes", "servers")


def scaling(trials: pd.DataFrame, min_efficiency: float = MIN_EFFICIENCY) -> list[Curve]:
    """The curves of a table of trials, without causes: `summary.summarize` adds those."""
    return judge(trials, split(trials), min_efficiency)


def judge(trials: pd.DataFrame, curves: list[CurveRows], min_efficiency: float, noun: str = "worker") -> list[Curve]:
    if not 0 <= min_efficiency <= 1:
        raise InputError(f"The minimum efficiency is {min_efficiency}. Give a share of perfect scaling, such as 0.7.")
    if not curves:
        return []
    ok, unit = succeeded(trials), texts(trials, "unit")
    rate, rounds = numbers(trials, "samples_per_s"), numbers(trials, "repeat")
    looks, parameters, gradient_bytes = (numbers(trials, name) for name in ("looks", "parameters", "gradient_bytes"))
    facts = _facts(trials, curves, ok)
    judged = []
    for curve in curves:
        points: list[dict[str, Any]] = [
            fact | {"workers": workers, "nodes": nodes}
            for (workers, nodes), fact in zip(curve.points, islice(facts, len(curve.points)), strict=True)
        ]
        fields: dict[str, Any] = {}
        usable = ok[curve.rows]
        if measured := [point for point in points if point["repeats"]]:
            rows = curve.rows[usable]
            index = (np.cumsum([point["repeats"] > 0 for point in points]) - 1)[curve.point_of[usable]]
            fit = ratios.fit(rate[rows], index, rounds[rows], float(np.fmax.reduce(looks[rows], initial=1)))
            _add_speedups(measured, fit)
            fields = _choices(measured, min_efficiency) | {
                "unit": unit[rows[0]] or "samples",
                "parameters": _number(np.fmax.reduce(parameters[rows])),
                "gradient_bytes": _number(np.fmax.reduce(gradient_bytes[rows])),
                "notes": tuple(_notes(points[0], measured, noun)),
            }
        made = tuple(CurvePoint(**point) for point in points)
        judged.append(Curve(curve.key, curve.label, curve.key.get("scaling"), made, **fields))
    return judged


def _facts(trials: pd.DataFrame, curves: list[CurveRows], ok: np.ndarray) -> Iterator[dict[str, Any]]:
    """The fields of each point that need no baseline, for the whole table at once."""
    rows = np.concatenate([curve.rows for curve in curves])
    offsets = np.cumsum([0, *(len(curve.points) for curve in curves)])
    point = np.concatenate([curve.point_of + offset for curve, offset in zip(curves, offsets, strict=False)])
    starts = np.flatnonzero(np.diff(point, prepend=-1))
    repeats = np.bincount(point, ok[rows]).astype(int)
    columns = {"repeats": repeats.tolist(), "point_id": texts(trials, "point_id")[rows[starts]].tolist()}
    for name in _MEANS:
        means = pd.Series(np.where(ok, numbers(trials, name), np.nan)[rows]).groupby(point).mean()
        columns[name] = [None if value != value else value for value in means.tolist()]
    for name in _HIGHEST:
        columns[name] = [_number(value) for value in np.fmax.reduceat(numbers(trials, name)[rows], starts).tolist()]
    status, error = texts(trials, "status"), texts(trials, "error")
    ends = np.append(starts[1:], len(rows))
    for start, end, values in zip(starts, ends, zip(*columns.values(), strict=True), strict=True):
        fact = dict(zip(columns, values, strict=True))
        if not fact["repeats"]:
            row = telling_failure(rows[start:end], status)
            fact["status"] = "failed" if row is None else status[row]
            fact["error"] = "No throughput was recorded." if row is None else error[row]
        yield fact


def _add_speedups(measured: list[dict[str, Any]], fit: ratios.Fit) -> None:
    for point, throughput, ratio in zip(measured, fit.throughputs, fit.ratios, strict=True):
        point.update(
            samples_per_s=throughput,
            speedup=ratio.value,
            speedup_low=ratio.low,
            speedup_high=ratio.high,
            efficiency=ratio.value * measured[0]["workers"] / point["workers"],
            verdict="baseline" if point is measured[0] else ratio.verdict,
        )
    previous = None
    for _, group in groupby(measured, key=lambda point: point["workers"]):
        placements = list(group)
        for point in placements:
            point["marginal_speedup"] = previous and point["speedup"] / previous
        previous = max(point["speedup"] for point in placements)


def _choices(measured: list[dict[str, Any]], min_efficiency: float) -> dict[str, Any]:
    def fastest(points: list[dict[str, Any]]) -> dict[str, Any]:
        return max(points, key=lambda point: round(point["speedup"], 9))  # of equals, the first: the smallest

    worthwhile = [p for p in measured if p["verdict"] == "faster" and is_efficient(p["efficiency"], min_efficiency)]
    chosen = {"baseline": measured[0], "fastest": fastest(measured), "recommended": fastest([measured[0], *worthwhile])}
    return {f"{role}_{name}": point[name] for role, point in chosen.items() for name in ("workers", "nodes")}


def _notes(first: dict[str, Any], measured: list[dict[str, Any]], noun: str) -> Iterator[str]:
    baseline = measured[0]
    if first is not baseline:
        yield (
            f"The baseline of {placed(first['workers'], first['nodes'], noun)} has no timing ({first['status']}), "
            f"so speed-ups are against {placed(baseline['workers'], baseline['nodes'], noun)}."
        )
    if len(measured) > 1 and measured[1]["speedup_low"] is None:
        yield SINGLE_TIMINGS


def _number(value: float) -> float | None:
    return None if value != value else int(value) if value == int(value) else float(value)
