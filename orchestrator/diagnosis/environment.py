"""Adds to the curves what is known of their settings and environment without a line of samples to show it."""

from collections import defaultdict
from dataclasses import replace

from orchestrator.analysis.answers import Curve, CurveFinding, CurvePoint, Fix
from orchestrator.diagnosis.merging import merged, recurs
from orchestrator.diagnosis.sites import LEAST_LOSS
from orchestrator.results.blame import stacks_of
from orchestrator.results.parquet import Row
from orchestrator.results.stored_notes import note_of, slow_transport
from orchestrator.results.tables import Tables
from orchestrator.spec.call_tree import Stack
from orchestrator.spec.note import Note
from orchestrator.spec.site import Site

LEAST_CAUSE = 0.05
"""The share of a step from which a cause is taken for the reason why necessary work is slow."""
_FAR_MORE = 2


def with_environment(tables: Tables, curves: list[Curve]) -> list[Curve]:
    """Put causes before the lines that bear them, blame a transport that fell back, and tell of unused parameters."""
    warned = tables.trials.dropna(subset="warnings")
    fallbacks = dict(zip(warned["point_id"], map(slow_transport, warned["warnings"]), strict=True))
    causes = defaultdict(list)
    for row in tables.blamed.to_dict("records"):
        if isinstance(row.get("explains"), str):
            causes[row["point_id"]].append(row)
    if not causes and not any(fallbacks.values()):
        return curves

    diagnosed = []
    for curve in curves:
        points = []
        for point in curve.points:
            stacks = stacks_of(tables.stacks, point.point_id) if causes[point.point_id] else []
            for cause in sorted(causes[point.point_id], key=lambda row: row["saves_s"]):
                point = _behind_cause(point, cause["explains"].split(), cause["saves_s"], stacks)
                if cause["source"] == "experiment":
                    point = _with_measured_fix(point, cause)
            point = _without_fixes_that_would_fail(point)
            points.append(_with_fallback(point, fallbacks.get(point.point_id)))
        diagnosed.append(replace(curve, points=tuple(points), findings=(*curve.findings, *_untrained(points))))
    return diagnosed


def _behind_cause(point: CurvePoint, kinds: list[str], saves_s: float, stacks: list[Stack]) -> CurvePoint:
    """Take a cause's saving off the sampled sites that show the same seconds, so that none is promised twice.

    A site with next to nothing left goes. What is left of a backward pass never comes before the cause.
    """
    libraries = {frame.file for stack in stacks for frame in stack.frames if frame.library and "library" in kinds}
    is_large = saves_s >= LEAST_CAUSE * (point.step_time_s or 0)
    others, bearing = [], []
    for site in point.sites:
        if site.source != "samples" or not (site.kind in kinds or site.file in libraries):
            others.append(site)
            continue
        left_s = max(0.0, site.saves_s - saves_s)
        if is_large and site.kind == "backward":
            left_s = min(left_s, saves_s)
        if left_s > LEAST_LOSS * (point.step_time_s or 0):
            bearing.append(replace(site, saves_s=left_s))
    return replace(point, sites=merged([*others, *bearing]))


def _with_measured_fix(point: CurvePoint, cause: Row) -> CurvePoint:
    """Put an experiment's fix first among a point's, unless work between steps costs far more.

    If it mends half of the loss, guesses at the loss go.
    """
    advice = Note("settings.as_advice", fix=note_of(cause["fix"]))
    fix = Fix(cause["kind"], advice, False, verdict="faster")
    fix = replace(fix, gain=cause["gain"], gain_low=cause["gain_low"], gain_high=cause["gain_high"])
    if any(site.saves_s > _FAR_MORE * cause["saves_s"] and recurs(site) for site in point.sites):
        return replace(point, fixes=(*point.fixes, fix))
    loss_s = (point.step_time_s or 0) * (1 - (point.steady.efficiency or 1))
    if not point.causes or cause["lost_s"] < loss_s / 2:
        return replace(point, fixes=(fix, *point.fixes))
    point = replace(point, fixes=(fix, *(other for other in point.fixes if other.verdict or other.error)))
    if "threads" not in cause["explains"].split():
        return point
    # Processes that wait for a core look like slow loading, or like a rank that is late.
    causes = tuple(dict.fromkeys(["contention", *point.causes]))
    return replace(point, cause="contention", causes=causes, evidence=(Note("settings.cores_explain"), *point.evidence))


def _without_fixes_that_would_fail(point: CurvePoint) -> CurvePoint:
    """Drop the advice to stop DDP's search for unused parameters, where there are some."""
    if all(site.kind != "unused_parameters" for site in point.sites):
        return point
    return replace(
        point, fixes=tuple(fix for fix in point.fixes if fix.name != "find_unused_parameters" or fix.verdict)
    )


def _with_fallback(point: CurvePoint, link: str | None) -> CurvePoint:
    """Add a site for a slow link, unless an experiment has found the variable that chose it.

    Its saving is a ceiling, since no link is free.
    """
    sync = point.step_costs.get("communication")
    if not (link and sync and sync.significant) or any("NCCL_" in site.code for site in point.sites):
        return point
    what, fix = Note("settings.fell_back", link=link), Note("settings.mend_transport")
    site = Site(None, None, "", sync.seconds, what, sync.seconds, "environment", saves_s=sync.seconds, fix=fix)
    point = _behind_cause(point, ["backward"], sync.seconds, [])
    return replace(point, sites=merged([site, *point.sites]))


def _untrained(points: list[CurvePoint]) -> list[CurveFinding]:
    for point in reversed(points):
        for site in point.sites:
            if site.kind == "unused_parameters":
                note = Note("settings.finding", place=site.place, what=site.what, fix=site.fix)
                return [CurveFinding("unused_parameters", note, *point.scale)]
    return []
