"""Matches each point's costs with remedies, and adds the gain of those that were measured."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from orchestrator.analysis.answers import MIN_EFFICIENCY, Curve, CurvePoint, Fix, is_efficient
from orchestrator.backends import BACKENDS
from orchestrator.diagnosis.changes import broadcasts_buffers, moot_remedies, without_refuted
from orchestrator.diagnosis.gains import Attempt, SweptValues, TriedFixes
from orchestrator.diagnosis.losses import FLOOR
from orchestrator.remedies.case import Case
from orchestrator.remedies.remedy import Remedy
from orchestrator.remedies.table import BY_FIX, remedies_for
from orchestrator.results.tables import Tables
from orchestrator.spec.note import Note
from orchestrator.spec.point import GROUPS, Point

WASTE = 0.1
"""The fraction of the run above which a cost gets a remedy, even if the baseline has that cost too."""
_MINOR = 0.25
_FOR_OWN_COLLECTIVES = {"no_sync": "no_sync", "sync": "fewer_collectives"}
"""The remedy for each kind of site at which the script communicates by itself."""


def causes_to_mend(point: CurvePoint) -> tuple[str, ...]:
    """Return the causes to offer remedies for: the point's `causes`, and two that waste time even if it scales well.

    These are `input`, if data loading is the largest part of the step, and `loader_start`, if it is over `WASTE`.
    """
    causes = list(point.causes)
    if point.bottleneck == "input":
        causes.append("input")
    if point.whole_run and point.whole_run.share["loader_start"] > WASTE:
        causes.append("loader_start")
    return tuple(dict.fromkeys(causes))


def suspects(point: CurvePoint) -> tuple[str, ...]:
    """Return the causes whose remedies are worth measuring on a point: `causes_to_mend`, and two that are less sure.

    These are the largest loss where one repeat could name no cause, and `input` for a baseline that waits for data.
    """
    causes = []
    step_s = point.step_time_s or 0
    if point.cause is None and point.step_costs:  # One repeat names no cause, but it does show the largest loss.
        largest = max(point.step_costs.values(), key=lambda cost: cost.seconds)
        if largest.seconds > FLOOR * step_s:
            causes.append(largest.cause)
    causes += causes_to_mend(point)
    if point.verdict == "baseline" and (point.data_wait_s or 0) > WASTE * (step_s or 1):
        causes.append("input")
    return tuple(dict.fromkeys(causes))


def worth_trying(curve: Curve, min_efficiency: float = MIN_EFFICIENCY) -> list[CurvePoint]:
    """Choose the points to measure remedies on: of those with `suspects`, the first inefficient one and the largest."""
    suspected = [point for point in curve.measured if suspects(point)]
    inefficient = [point for point in suspected if not is_efficient(point.efficiency, min_efficiency)]
    chosen = {point.point_id: point for point in inefficient[:1] + suspected[-1:]}
    return list(chosen.values())


def with_fixes(curves: list[Curve], tables: Tables) -> list[Curve]:
    """Return the curves with remedies on their points. A curve whose backend is not in `BACKENDS` gets none."""
    tried = TriedFixes(tables.fixes)
    swept = SweptValues(curves, tables.trials)
    return [_with_fixes(curve, tried, swept) if curve.key.get("backend") in BACKENDS else curve for curve in curves]


def _with_fixes(curve: Curve, tried: TriedFixes, swept: SweptValues) -> Curve:
    fixes_by_point = [list(_fixes(curve, point, tried.of(point), swept)) for point in curve.points]
    refuted = _refuted(fixes_by_point)
    points = []
    for point, fixes in zip(curve.points, fixes_by_point, strict=True):
        kept = [fix for fix in fixes if fix.verdict or fix.error or fix.name not in refuted]
        kept.sort(key=lambda fix: -(fix.gain or 0))
        sites = tuple(without_refuted(site, refuted) for site in point.sites)
        points.append(replace(point, fixes=tuple(kept), sites=sites) if kept or sites else point)
    return replace(curve, points=tuple(points))


def _refuted(fixes_by_point: list[list[Fix]]) -> set[str]:
    """Return the names of the remedies that were measured on some point of a curve, and were faster on none."""
    measured: set[str] = set()
    helped: set[str] = set()
    for fixes in fixes_by_point:
        measured.update(fix.name for fix in fixes if fix.verdict)
        helped.update(fix.name for fix in fixes if fix.verdict == "faster")
    return measured - helped


def _fixes(curve: Curve, point: CurvePoint, tried: dict[str, Attempt], swept: SweptValues) -> Iterator[Fix]:
    """Yield the remedies that suit the point or were tried on it, and then other swept values that were faster."""
    causes = tuple(cause for cause in causes_to_mend(point) if not _is_beside_growth(point, cause))
    if not causes and not tried:
        return
    case = Case(_settings(curve, point), seen={"loader": point.loading.loader} if point.loading else {})
    from_lists = swept.best(curve, point)
    for name in dict.fromkeys([*_advised(case, point, causes), *tried]):
        remedy = BY_FIX.get(name) or Remedy(name, (), "")  # A stored name may no longer be in the table.
        yield _fix_by_remedy(remedy, case, tried.get(name), from_lists)
    for key, attempt in from_lists.items():
        if attempt.gain and attempt.gain.verdict == "faster":
            advice = Note("fixes.set_key", key=key, value=str(attempt.value))
            yield _with_outcome(_with_keys(Fix(key, advice, False), {key: attempt.value}), attempt)


def _is_beside_growth(point: CurvePoint, cause: str) -> bool:
    """Return whether a cause is small beside work that grows. That has no remedy, so this one's would come first."""
    lost_s = {cost.cause: cost.seconds for cost in point.costs if cost.significant}
    return cause in lost_s and lost_s[cause] < _MINOR * lost_s.get("growing_work", 0)


def _advised(case: Case, point: CurvePoint, causes: tuple[str, ...]) -> list[str]:
    """Return the names of the remedies for these causes, the most promising first."""
    remedies = [remedy for remedy, _ in remedies_for(case, causes) if remedy.fix not in moot_remedies(point)]
    for_own_collectives = None
    if "communication" in causes and point.sites:
        for_own_collectives = _FOR_OWN_COLLECTIVES.get(point.sites[0].kind)
    if for_own_collectives:
        remedies.insert(0, BY_FIX[for_own_collectives])

    # The advice for one all-reduce of the gradients is beside the point where other traffic takes the time.
    other_traffic = point.main_traffic == "tensor_parallel" or any(map(broadcasts_buffers, point.sites[:1]))
    names = []
    for remedy in remedies:
        beside_the_point = other_traffic or for_own_collectives not in (None, remedy.fix)
        if not (beside_the_point and "communication" in remedy.causes):
            names.append(remedy.fix)
    return names


def _fix_by_remedy(remedy: Remedy, case: Case, attempt: Attempt | None, from_lists: dict[str, Attempt]) -> Fix:
    """Build the `Fix` for a remedy, with the gain that `attempt` measured, if any.

    `from_lists` has the fastest other value of each swept key. If the remedy sets such a key, that entry is removed
    from it, and stands in for a missing `attempt`.
    """
    value = attempt.value if attempt else None
    if value is None:
        value = next(iter(remedy.offers(case)), True)
    change = remedy.change(case, value)
    keys = change.keys if change else {}

    listed = [key for key in keys if key in from_lists]
    if listed:
        users_attempt = from_lists.pop(listed[0])
        if attempt is None:  # The sweep has measured it, though `try_fixes` has not.
            attempt = users_attempt
            value = attempt.value
            keys = {listed[0]: value}

    advice = Note("fixes.remedy", advice=remedy.advice, value=str(value), only_if=remedy.condition.only_if)
    changes_optimisation = remedy.changes not in (None, "hardware")
    fix = Fix(remedy.fix, advice, changes_optimisation, code_lines=remedy.lines(case, value))
    return _with_outcome(_with_keys(fix, keys), attempt)


def _with_keys(fix: Fix, keys: dict[str, Any]) -> Fix:
    """Add the sweep keys that apply a fix, as lines of a sweep file and as flags."""
    lines = []
    flags = []
    for key, value in keys.items():
        group, _, name = key.partition(".")
        text = json.dumps(value) if group == "env" else value
        lines.append(f"{group}: {{{name}: {text}}}" if name else f"{key}: {text}")
        flags += ["--set", f"{key}={value}"]
    return replace(fix, sweep_lines=tuple(lines), flags=shlex.join(flags) or None)


def _with_outcome(fix: Fix, attempt: Attempt | None) -> Fix:
    if attempt is None:
        return fix
    gain = attempt.gain
    if gain is None:
        return replace(fix, error=attempt.error)
    return replace(fix, gain=gain.value, gain_low=gain.low, gain_high=gain.high, verdict=gain.verdict)


def _settings(curve: Curve, point: CurvePoint) -> Point:
    """Rebuild the settings that a point was run with, as far as the remedies ask about them."""
    key = curve.key
    groups: dict[str, Any] = {group: {} for group in GROUPS}
    for column, value in key.items():
        group, dot, name = column.partition(".")
        if dot and group in groups:
            groups[group][name] = value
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
