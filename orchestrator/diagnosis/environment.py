"""Adds to the curves what is known of their settings and environment without a line of samples to show it."""

from dataclasses import replace

import pandas as pd

from orchestrator.analysis.answers import Curve, CurveFinding, CurvePoint
from orchestrator.diagnosis.merging import merged
from orchestrator.results.stored_notes import slow_transport
from orchestrator.spec.note import Note
from orchestrator.spec.site import Site


def with_environment(trials: pd.DataFrame, curves: list[Curve]) -> list[Curve]:
    """Blame a transport that fell back for its point's communication, and tell of parameters that are never trained."""
    warned = trials.dropna(subset="warnings")
    fallbacks = dict(zip(warned["point_id"], map(slow_transport, warned["warnings"]), strict=True))
    diagnosed = []
    for curve in curves:
        points = tuple(_with_fallback(point, fallbacks.get(point.point_id)) for point in curve.points)
        diagnosed.append(replace(curve, points=points, findings=(*curve.findings, *_untrained(points))))
    return diagnosed


def _with_fallback(point: CurvePoint, link: str | None) -> CurvePoint:
    """Add a site for a slow link, unless an experiment has found the variable that chose it.

    Its saving is a ceiling, since no link is free.
    """
    sync = point.step_costs.get("communication")
    if not (link and sync and sync.significant) or any("NCCL_" in site.code for site in point.sites):
        return point
    what, fix = Note("settings.fell_back", link=link), Note("settings.mend_transport")
    site = Site(None, None, "", sync.seconds, what, sync.seconds, "environment", saves_s=sync.seconds, fix=fix)
    return replace(point, sites=merged([site, *point.sites]))


def _untrained(points: tuple[CurvePoint, ...]) -> list[CurveFinding]:
    for point in reversed(points):
        for site in point.sites:
            if site.kind == "unused_parameters":
                note = Note("settings.finding", place=site.place, what=site.what, fix=site.fix)
                return [CurveFinding("unused_parameters", note, *point.scale)]
    return []
