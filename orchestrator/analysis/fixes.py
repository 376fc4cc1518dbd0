"""Each point's remedies, with the gain of those that were measured: by `try_fixes`, or by the user's own lists."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.analysis import labels, ratios
from orchestrator.analysis.answers import MIN_EFFICIENCY, Curve, CurvePoint, Fix, is_efficient
from orchestrator.analysis.cautions import gist
from orchestrator.analysis.curves import numbers, split, succeeded, texts
from orchestrator.analysis.scaling import judge
from orchestrator.backends import BACKENDS
from orchestrator.diagnosis.causes import explain
from orchestrator.diagnosis.losses import FLOOR
from orchestrator.diagnosis.whole_run import with_whole_run
from orchestrator.remedies.case import Case
from orchestrator.remedies.remedy import Remedy
from orchestrator.remedies.table import REMEDIES, remedies_for
from orchestrator.results.schema import SWEPT_PREFIXES, UNCHANGED
from orchestrator.results.tables import Tables
from orchestrator.spec.point import GROUPS, Point

WASTE = 0.1  # of the run, for a cost that the baseline has too
_OWN_COLLECTIVES = {"no_sync": "no_sync", "sync": "fewer_collectives"}
_BY_FIX = {remedy.fix: remedy for remedy in REMEDIES.values()}

Outcome = tuple[Any, ratios.Ratio | str]
"""The value that was tried, and its gain or why it has none."""


def to_try(tables: Tables, min_efficiency: float = MIN_EFFICIENCY) -> list[tuple[CurvePoint, tuple[str, ...]]]:
    """Where to measure remedies, and for which causes: on each curve, at its first poor count and its largest."""
    rows = split(tables.trials)
    judged = explain(tables, rows, judge(tables.trials, rows, min_efficiency))
    chosen = []
    for curve in with_whole_run(tables, rows, judged, min_efficiency):
        short = [found for found in curve.measured if _suspects(found)]
        poor = [found for found in short if not is_efficient(found.overall.efficiency, min_efficiency)]
        chosen += [
            (found, _suspects(found)) for found in {each.point_id: each for each in poor[:1] + short[-1:]}.values()
        ]
    return chosen


def costs(point: CurvePoint) -> tuple[str, ...]:
    """Its causes, and what it wastes however well it scales."""
    waits = point.bottleneck == "input"
    restarts = bool(point.whole_run and point.whole_run.share["loader_start"] > WASTE)
    return tuple(dict.fromkeys([*point.causes, *["input"] * waits, *["loader_start"] * restarts]))


def _suspects(point: CurvePoint) -> tuple[str, ...]:
    """With one repeat no cause is named, but a remedy for the largest loss can still be measured."""
    lost = point.lost_s if point.cause is None and point.lost_s else {}
    largest = [
        cause
        for cause in sorted(lost, key=lambda name: -lost[name])[:1]
        if lost[cause] > FLOOR * (point.step_time_s or 0)
    ]
    waits = (point.data_wait_s or 0) > WASTE * (point.step_time_s or 1) and point.verdict == "baseline"
    return tuple(dict.fromkeys([*largest, *costs(point), *["input"] * waits]))


def with_fixes(curves: list[Curve], tables: Tables) -> list[Curve]:
    tried, swept = _tried(tables.fixes), _Swept(curves, tables.trials)

    def whole(curve: Curve) -> Curve:
        fixes = [list(_fixes(curve, point, tried.get(point.point_id or "", {}), swept)) for point in curve.points]
        measured = [fix for own in fixes for fix in own if fix.verdict]
        refuted = {fix.name for fix in measured} - {fix.name for fix in measured if fix.verdict == "faster"}
        kept = ([fix for fix in own if fix.verdict or fix.error or fix.name not in refuted] for own in fixes)
        ranked = (tuple(sorted(own, key=lambda fix: -(fix.gain or 0))) for own in kept)
        return replace(
            curve,
            points=tuple(replace(p, fixes=own) if own else p for p, own in zip(curve.points, ranked, strict=True)),
        )

    return [whole(curve) if curve.key.get("backend") in BACKENDS else curve for curve in curves]


def _fixes(curve: Curve, point: CurvePoint, tried: dict[str, Outcome], swept: "_Swept") -> Iterator[Fix]:
    causes = costs(point)
    if not causes and not tried:
        return
    case = Case(_settings(curve, point))
    offered = {remedy.fix: value for remedy, value in remedies_for(case, causes)}
    if "communication" in causes and point.sites and (mend := _OWN_COLLECTIVES.get(point.sites[0].kind)):
        # The advice for one all-reduce of the gradients would be beside the point.
        offered = {mend: True} | {name: v for name, v in offered.items() if "communication" not in _BY_FIX[name].causes}
    if labels.cause("communication", point) == labels.TRAFFIC["tensor_parallel"]:
        offered = {name: v for name, v in offered.items() if "communication" not in _BY_FIX[name].causes}
    lists = swept.best(curve, point)
    for name in dict.fromkeys([*offered, *tried]):
        remedy = _BY_FIX.get(name) or Remedy(name, (), "")
        value, outcome = tried.get(name, (None, None))
        value = next(iter(remedy.offers(case)), True) if value is None else value
        change = remedy.change(case, value)
        if own := next((key for key in (change.keys if change else ()) if key in lists), None):
            theirs = lists.pop(own)
            if outcome is None:
                yield _measured(_fix(remedy, case, theirs[0], {own: theirs[0]}), theirs[1])
                continue
        yield _measured(_fix(remedy, case, value, change.keys if change else {}), outcome)
    for key, (value, gain) in lists.items():
        if isinstance(gain, ratios.Ratio) and gain.verdict == "faster":
            yield _measured(_fix(Remedy(key, (), f"Set {key} to {{value}}."), case, value, {key: value}), gain)


def _fix(remedy: Remedy, case: Case, value: Any, keys: dict[str, Any]) -> Fix:
    lines = []
    for key, given in keys.items():
        group, dot, name = key.partition(".")
        text = json.dumps(given) if group == "env" else given
        lines.append(f"{group}: {{{name}: {text}}}" if dot else f"{key}: {text}")
    flags = " ".join(f"--set {shlex.quote(f'{key}={given}')}" for key, given in keys.items()) or None
    advice = remedy.advice.replace("{value}", str(value))
    if remedy.condition.only_if:
        advice += f" This is right only if {remedy.condition.only_if}."
    return Fix(
        remedy.fix, advice, remedy.changes not in (None, "hardware"), tuple(lines), flags, remedy.lines(case, value)
    )


def _measured(fix: Fix, outcome: ratios.Ratio | str | None) -> Fix:
    if isinstance(outcome, ratios.Ratio):
        return replace(fix, gain=outcome.value, gain_low=outcome.low, gain_high=outcome.high, verdict=outcome.verdict)
    return replace(fix, error=outcome)


class _Swept:
    """Points that differ in one value under `params`, `options` or `env`."""

    def __init__(self, curves: list[Curve], trials: pd.DataFrame) -> None:
        self._alike: dict[str, list[tuple[Curve, CurvePoint]]] = defaultdict(list)
        for curve in curves:
            for key in (key for key in curve.key if key.startswith(SWEPT_PREFIXES)):
                for point in curve.measured:
                    self._alike[self._rest(curve, point, key)].append((curve, point))
        self._rates: dict[str, list[float]] = defaultdict(list)
        for point_id, rate, ok in (
            zip(texts(trials, "point_id"), numbers(trials, "samples_per_s"), succeeded(trials), strict=True)
            if self._alike
            else ()
        ):
            self._rates[point_id] += [rate] * bool(ok)

    def best(self, curve: Curve, point: CurvePoint) -> dict[str, Outcome]:
        """By key: the fastest of its other values, against this point's."""
        found: dict[str, Outcome] = {}
        for key in (key for key in curve.key if key.startswith(SWEPT_PREFIXES) and point.point_id):
            if others := [pair for pair in self._alike[self._rest(curve, point, key)] if pair[0] is not curve]:
                other, best = max(others, key=lambda pair: pair[1].overall.samples_per_s or 0)
                rates = [
                    np.array(self._rates[each.point_id or ""])
                    * (each.overall.samples_per_s or 1)
                    / (each.samples_per_s or 1)
                    for each in (point, best)
                ]
                index = np.repeat([0, 1], [len(each) for each in rates])
                found[key] = (
                    other.key[key],
                    ratios.fit(np.concatenate(rates), index, np.full(len(index), np.nan)).ratios[1],
                )
        return found

    @staticmethod
    def _rest(curve: Curve, point: CurvePoint, key: str) -> str:
        ignored = (key, "options.compile_blocks") if key == "options.compile" else (key,)  # It follows from `compile`.
        return repr((key, point.workers, point.nodes, [item for item in curve.key.items() if item[0] not in ignored]))


def _tried(fixes: pd.DataFrame) -> dict[str, dict[str, Outcome]]:
    """By point and remedy."""
    ok, status, error = succeeded(fixes), texts(fixes, "status"), texts(fixes, "error")
    whole, steady, rounds, looks = (
        numbers(fixes, name) for name in ("whole_run_samples_per_s", "samples_per_s", "repeat", "looks")
    )
    rate = np.where(np.isnan(whole), steady, whole)
    rows: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list, {UNCHANGED: []}))
    for row, (point_id, name) in enumerate(zip(texts(fixes, "fix_of"), texts(fixes, "fix"), strict=True)):
        rows[point_id][name].append(row)

    def value(name: str, row: int) -> Any:
        given = texts(fixes, f"remedies.{_BY_FIX[name].name}")[row] if name in _BY_FIX else None
        return int(given) if isinstance(given, float) and given.is_integer() else given

    outcomes = {}
    for point_id, by_name in rows.items():
        good = {name: kept for name, own in by_name.items() if (kept := [row for row in own if ok[row]])}
        found: dict[str, ratios.Ratio | str] = {
            name: "The unchanged job has no timing to compare it with."
            if name in good
            else gist(error[own[0]]) or str(status[own[0]])
            for name, own in by_name.items()
            if name != UNCHANGED
        }
        if UNCHANGED in good:
            used = np.concatenate(list(good.values()))
            index = np.repeat(np.arange(len(good)), [len(own) for own in good.values()])
            fit = ratios.fit(rate[used], index, rounds[used], float(np.fmax.reduce(looks[used], initial=1)))
            found |= dict(list(zip(good, fit.ratios, strict=True))[1:])
        outcomes[point_id] = {name: (value(name, by_name[name][0]), outcome) for name, outcome in found.items()}
    return outcomes


def _settings(curve: Curve, point: CurvePoint) -> Point:
    key = curve.key
    groups: dict[str, Any] = {
        group: {name.removeprefix(f"{group}."): value for name, value in key.items() if name.startswith(f"{group}.")}
        for group in GROUPS
    }
    return Point(
        workload=str(key.get("workload", "")),
        backend=key.get("backend", ""),
        device=key.get("device", "cpu"),
        scaling=key.get("scaling", "weak"),
        workers=point.workers,
        nodes=point.nodes or 1,
        batch_per_worker=int(point.batch_per_worker or 0),
        global_batch=int(point.global_batch or 0),
        grad_accumulation=point.grad_accumulation or 1,
        auto_accumulation=bool(key.get("auto_accumulation")),
        cpus_per_worker=key.get("cpus_per_worker", 1),
        tensor_parallel=key.get("tensor_parallel", 1),
        **groups,
    )
