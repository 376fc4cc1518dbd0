"""Speed-up, efficiency and the verdict of every point, and how many workers to use."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.analysis import ratios
from orchestrator.analysis.answers import MIN_EFFICIENCY, Curve, CurvePoint, is_efficient
from orchestrator.analysis.curves import CurveRows, numbers, split, start_numbers, succeeded, telling_failure, texts
from orchestrator.analysis.words import placed
from orchestrator.errors import InputError
from orchestrator.results.stored_notes import would_not_fit

SINGLE_TIMINGS = "Single timings: the verdicts have no interval, and noise could change a close one."
_MEANS = ("tokens_per_s", "mfu", "link_error", "step_time_s", "data_wait_s", "setup_s", "warmup_s")
_HIGHEST = ("batch_per_worker", "global_batch", "grad_accumulation", "peak_memory_bytes", "servers", "link_bits_per_s")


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
    starts = start_numbers(trials)
    judged = []
    for curve in curves:
        points = list(islice(facts, len(curve.points)))
        fields: dict[str, Any] = {}
        usable = ok[curve.rows]
        if measured := [point for point in points if point["repeats"]]:
            rows = curve.rows[usable]
            index = (np.cumsum([point["repeats"] > 0 for point in points]) - 1)[curve.point_of[usable]]
            fit = ratios.fit(
                rate[rows], index, rounds[rows], float(np.fmax.reduce(looks[rows], initial=1)), starts[rows]
            )
            _add_speedups(measured, fit)
            fields = choices(measured, min_efficiency) | {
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
    places = [place for curve in curves for place in curve.points]
    by_point = [own for curve in curves for own in curve.rows_by_point()]
    rows, point = np.concatenate(by_point), np.repeat(np.arange(len(places)), [len(own) for own in by_point])
    timed = np.column_stack([np.where(ok, numbers(trials, name), np.nan)[rows] for name in _MEANS])
    means = pd.DataFrame(timed).groupby(point).mean()
    highest = pd.DataFrame(np.column_stack([numbers(trials, name)[rows] for name in _HIGHEST])).groupby(point).max()
    known = np.column_stack([means, highest, np.bincount(point, ok[rows])]).tolist()
    names = ("point_id", "status", "error", "basis", "assumes")
    point_id, status, error, basis, assumes = (texts(trials, name) for name in names)
    for (workers, nodes), own, values in zip(places, by_point, known, strict=True):
        named = zip((*_MEANS, *_HIGHEST, "repeats"), values, strict=True)
        fact: dict[str, Any] = {name: x if name in _MEANS else _number(x) for name, x in named if x == x}
        if not fact["repeats"]:
            row = telling_failure(own, status)
            fact["status"] = "failed" if row is None else status[row]
            fact["error"] = "No throughput was recorded." if row is None else error[row]
        too_large = fact.get("status") == "oom" or would_not_fit(fact.get("error"))
        fact["fits"] = True if fact["repeats"] else False if too_large else None
        if basis[own[0]] == "rehearsed":
            fact |= {"basis": "rehearsed", "assumes": tuple(next(filter(None, assumes[own]), "").splitlines())}
        yield fact | {"workers": workers, "nodes": nodes, "point_id": point_id[own[0]]}


def _add_speedups(measured: list[dict[str, Any]], fit: ratios.Fit) -> None:
    for point, throughput, ratio in zip(measured, fit.throughputs, fit.ratios, strict=True):
        ratio = ratio.widened(point.get("link_error") or 0, measured[0].get("link_error") or 0)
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


def choices(measured: list[dict[str, Any]], min_efficiency: float) -> dict[str, Any]:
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
