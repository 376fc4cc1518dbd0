"""Lists the user's source, with the cost beside each line."""

from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from orchestrator.analysis import labels
from orchestrator.analysis.answers import CurvePoint
from orchestrator.analysis.labels import joined
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import placed
from orchestrator.report.reasons import site_cost
from orchestrator.report.wording import word
from orchestrator.results.tables import Tables
from orchestrator.spec.profile import CONTEXT_LINES
from orchestrator.spec.site import Site

_MOST_LISTINGS = 4
_MOST_SITES = 5


class ListedLine(NamedTuple):
    """One line of a source listing, with its cost. With all fields empty, it marks lines that are left out."""

    place: str = ""
    code: str = ""
    cost: str = ""
    what: str = ""
    fix: str = ""


@dataclass(frozen=True)
class SourceListing:
    title: str
    rows: list[ListedLine]


def listings(tables: Tables, summary: Summary) -> list[SourceListing]:
    """Return a listing for each curve's least efficient point that has sites, the worst first."""
    worst = []
    for curve in summary.curves:
        with_sites = [point for point in curve.measured if point.sites]
        if with_sites:
            worst.append((curve, min(with_sites, key=lambda point: point.efficiency or 1)))
    worst.sort(key=lambda pair: pair[1].efficiency or 1)

    made = []
    for curve, point in worst[:_MOST_LISTINGS]:
        title = joined(labels.plain(curve.label), placed(point.workers, point.nodes))
        made.append(SourceListing(title, _lines(point, tables.sites)))
    return made


def _lines(point: CurvePoint, site_table: pd.DataFrame) -> list[ListedLine]:
    """Return a point's costliest lines and the stored lines around them, in the order of the source."""
    stored = site_table[site_table["point_id"] == point.point_id]
    code = {(row["file"], row["line"]): row["code"] for row in stored.to_dict("records")}
    sites = {(site.file, site.line): site for site in point.sites[:_MOST_SITES] if site.file and site.line}
    code |= {place: site.code for place, site in sites.items() if place not in code}
    near: set[tuple[str, int]] = set()
    for file, line in sites:
        near.update((file, line + offset) for offset in range(-CONTEXT_LINES, CONTEXT_LINES + 1))

    lines = [_listed(site.place or site.kind, site.code, site) for site in point.sites[:_MOST_SITES] if not site.line]
    for file, line in sorted(near & code.keys()):
        if lines and (file, line - 1) not in near:
            lines.append(ListedLine())
        lines.append(_listed(f"{file}:{line}", code[file, line], sites.get((file, line))))
    return lines


def _listed(place: str, code: str, site: Site | None) -> ListedLine:
    if site is None:
        return ListedLine(place, code)
    return ListedLine(place, code, site_cost(site), word(site.what), word(site.fix or ""))
