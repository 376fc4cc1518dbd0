"""Each point's remedies, with the gain of those that were measured."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.analysis import ratios
from orchestrator.analysis.answers import Curve, CurvePoint, Fix
from orchestrator.analysis.cautions import gist
from orchestrator.analysis.curves import numbers, succeeded, texts
from orchestrator.analysis.remedies import Remedy, catalogue, remedies
from orchestrator.results.schema import UNCHANGED
from orchestrator.spec.point import GROUPS, Point

_OWN_COLLECTIVES = {"no_sync": "no_sync", "sync": "fewer_collectives"}


def with_fixes(curves: list[Curve], fixes: pd.DataFrame) -> list[Curve]:
    tried = _outcomes(fixes)
    return [
        replace(curve, points=tuple(_with_fixes(curve, p, tried.get(p.point_id or "", {})) for p in curve.points))
        for curve in curves
    ]


def _with_fixes(curve: Curve, point: CurvePoint, tried: dict[str, ratios.Ratio | str]) -> CurvePoint:
    causes = (*point.causes, "input") if point.bottleneck == "input" else point.causes
    if not causes and not tried:
        return point
    settings = _settings(curve, point)
    known = catalogue(settings)
    fixes = []
    names = [remedy.name for cause in causes for remedy in remedies(settings, cause)]
    if "communication" in causes and point.sites and (mend := _OWN_COLLECTIVES.get(point.sites[0].kind)):
        # The advice for one all-reduce of the gradients would be beside the point.
        names = [
            mend,
            *(name for name in names if name not in {each.name for each in remedies(settings, "communication")}),
        ]
    for name in dict.fromkeys([*names, *tried]):
        remedy, outcome = known.get(name) or Remedy(name, ""), tried.get(name)
        fix = Fix(name, remedy.advice, remedy.changes_optimisation, remedy.sweep_lines, remedy.flags, remedy.code_lines)
        if isinstance(outcome, ratios.Ratio):
            fix = replace(
                fix, gain=outcome.value, gain_low=outcome.low, gain_high=outcome.high, verdict=outcome.verdict
            )
        fixes.append(replace(fix, error=outcome) if isinstance(outcome, str) else fix)
    return replace(point, fixes=tuple(sorted(fixes, key=lambda fix: -(fix.gain or 0))))


def _outcomes(fixes: pd.DataFrame) -> dict[str, dict[str, ratios.Ratio | str]]:
    """By point and remedy: the gain, or why there is none."""
    ok, status, error = succeeded(fixes), texts(fixes, "status"), texts(fixes, "error")
    rate, rounds, looks = (numbers(fixes, name) for name in ("samples_per_s", "repeat", "looks"))
    rows: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list, {UNCHANGED: []}))
    for row, (point_id, name) in enumerate(zip(texts(fixes, "fix_of"), texts(fixes, "fix"), strict=True)):
        rows[point_id][name].append(row)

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
        outcomes[point_id] = found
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
        **groups,
    )
