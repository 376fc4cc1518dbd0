"""Merges the sites that experiments, traces and stack samples found into one list for each point."""

from collections.abc import Iterable
from dataclasses import replace

import pandas as pd

from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.results.blame import sites_by_point
from orchestrator.spec.causes import RECURRING, cause_of_site
from orchestrator.spec.site import Site

_TRUST = {"experiment": 2, "trace": 1, "samples": 0}


def merged(sites: Iterable[Site]) -> tuple[Site, ...]:
    """Order sites by what they would save. Where several sources name one line, only the surest source's stay.

    Work between steps stays too, since only samples see it. Sites that would save the same keep their order.
    """
    sites = list(sites)
    best_trust: dict[str, int] = {}
    for site in sites:
        if site.line:
            best_trust[site.place] = max(best_trust.get(site.place, 0), _TRUST[site.source])
    kept = [site for site in sites if _TRUST[site.source] >= best_trust.get(site.place, 0) or recurs(site)]
    return tuple(sorted(kept, key=lambda site: -site.saves_s))


def recurs(site: Site) -> bool:
    """Return whether a site is of work between steps, which no experiment times."""
    return cause_of_site(site.kind) in RECURRING


def with_blamed_sites(blamed: pd.DataFrame, curves: list[Curve]) -> list[Curve]:
    """Add the sites of `blamed.parquet` to those that the points have."""
    by_point = sites_by_point(blamed)
    if not by_point:
        return curves

    def with_sites(point: CurvePoint) -> CurvePoint:
        return replace(point, sites=merged([*by_point.get(point.point_id or "", ()), *point.sites]))

    return [replace(curve, points=tuple(map(with_sites, curve.points))) for curve in curves]
