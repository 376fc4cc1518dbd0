"""Adds what a watch's short trace found on a GPU to each point: host syncs, launches, and device time by line."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from orchestrator.analysis.answers import Cost, Curve, CurveFinding, CurvePoint
from orchestrator.diagnosis.merging import merged
from orchestrator.results.blame import sites_by_point
from orchestrator.spec.note import Note
from orchestrator.spec.site import Site

LEAST_IDLE = 0.1
"""The share of a step that the GPU must idle for a cause to be named, or compute for a line to be."""
_LEAST_SITE = 0.02
_CAUSES = ("host_sync", "launch")
_VAGUE = (None, "unexplained", "small_batch")
"""What the windows say of a step that the host bounds. The trace says it more exactly."""


def is_traced(blamed: pd.DataFrame) -> pd.Series:
    """Return which rows of `blamed.parquet` are for `with_traced_sites`."""
    return (blamed["source"] == "trace") & blamed["kind"].isin([*_CAUSES, "compute"])


def with_traced_sites(traced: pd.DataFrame, curves: list[Curve]) -> list[Curve]:
    by_point = sites_by_point(traced)
    return [_traced_curve(curve, by_point) for curve in curves] if by_point else curves


def _traced_curve(curve: Curve, by_point: dict[str, list[Site]]) -> Curve:
    points = []
    findings = []
    for point in curve.points:
        traced = by_point.get(point.point_id or "")
        if traced and point.step_time_s:
            point = _traced_point(point, traced, point.step_time_s)
            findings += _cheap_syncs(point, traced)
        points.append(point)
    return replace(curve, points=tuple(points), findings=(*curve.findings, *findings[:1]))


def _traced_point(point: CurvePoint, traced: Sequence[Site], step_s: float) -> CurvePoint:
    # The trace was scaled to the first trial's step, and later ones may have been quicker.
    idle_s = {cause: min(step_s, sum(site.saves_s for site in traced if site.kind == cause)) for cause in _CAUSES}
    causes = sorted(
        (cause for cause in _CAUSES if idle_s[cause] > LEAST_IDLE * step_s), key=lambda cause: -idle_s[cause]
    )
    costly = [site for site in traced if site.kind in causes and site.saves_s > _LEAST_SITE * step_s]

    # Stack samples find the host at its syncs, where it only waits for the work of other lines.
    syncing = {site.place for site in traced if site.kind == "host_sync"}
    others = [
        site for site in point.sites if (site.source, site.kind) != ("samples", "compute") or site.place not in syncing
    ]
    named = {site.place for site in (*others, *costly)}
    computing = [site for site in traced if site.kind == "compute" and site.time_s > LEAST_IDLE * step_s]
    computing = [site for site in computing if site.place not in named]
    # The trace tells only of compute. What samples found beside that on one line, such as a checkpoint, stays.
    beside = [site for site in others if site.source == "samples" and site.kind not in ("compute", "backward")]
    sites = [*beside, *merged([*costly, *(site for site in others if site not in beside)]), *computing]
    point = replace(point, sites=tuple(sorted(sites, key=lambda site: -site.saves_s)))
    return _with_causes(point, {cause: idle_s[cause] for cause in causes}, step_s) if causes else point


def _with_causes(point: CurvePoint, idle_s: dict[str, float], step_s: float) -> CurvePoint:
    """Add the causes of idling, the largest first. They lead, unless the windows have found why scaling falls short."""
    costs = tuple(
        Cost(point.point_id, cause, seconds, None, None, "trace", significant=True, overlaps=True)
        for cause, seconds in idle_s.items()
    )
    evidence = tuple(
        Note("trace.idles", cause=cause, time_s=seconds, step_s=step_s) for cause, seconds in idle_s.items()
    )
    waits_more_for_data = (point.data_wait_s or 0) > max(idle_s.values())
    point = replace(point, costs=(*point.costs, *costs))
    if point.causes and (point.cause not in _VAGUE or waits_more_for_data):
        return replace(point, causes=(*point.causes, *idle_s), evidence=(*point.evidence, *evidence))
    if waits_more_for_data:
        return replace(point, evidence=(*point.evidence, *evidence))
    causes = (*idle_s, *(cause for cause in point.causes if cause != "unexplained"))
    return replace(point, cause=causes[0], causes=causes, evidence=(*evidence, *point.evidence))


def _cheap_syncs(point: CurvePoint, traced: Sequence[Site]) -> list[CurveFinding]:
    """Return a finding that lists the host syncs which are not worth a site, if there are any."""
    cheap = [site for site in traced if site.kind == "host_sync" and site.line and site not in point.sites]
    if not cheap:
        return []
    note = Note("trace.cheap_syncs", syncs=tuple((site.place, site.saves_s) for site in cheap))
    return [CurveFinding("host_syncs", note, *point.scale)]
