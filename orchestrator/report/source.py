"""The user's source, with the cost beside each line."""

from dataclasses import dataclass

from orchestrator.analysis import labels
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import duration, placed
from orchestrator.results.tables import Tables

_MOST_LISTINGS, _MOST_SITES, _CONTEXT = 4, 5, 2


@dataclass(frozen=True)
class Listing:
    title: str
    rows: list[tuple[str, str, str, str]]
    """Place, code, cost and what happens there. An empty row stands for lines left out."""


def listings(tables: Tables, summary: Summary) -> list[Listing]:
    """For each curve's least efficient point that has sites, the worst first."""
    blamed = [(curve, [point for point in curve.measured if point.sites]) for curve in summary.curves]
    worst = [
        (curve, min(points, key=lambda point: point.overall.efficiency or 1)) for curve, points in blamed if points
    ]
    made = []
    for curve, point in sorted(worst, key=lambda pair: pair[1].overall.efficiency or 1)[:_MOST_LISTINGS]:
        own = tables.sites[tables.sites["point_id"] == point.point_id]
        code = dict(zip(zip(own["file"], own["line"], strict=True), own["code"], strict=True))
        sites = {(site.file, site.line): site for site in point.sites[:_MOST_SITES]}
        near = {(file, line + offset) for file, line in sites for offset in range(-_CONTEXT, _CONTEXT + 1)}
        rows: list[tuple[str, str, str, str]] = []
        for file, line in sorted(near & code.keys()):
            if rows and (file, line - 1) not in near:
                rows.append(("", "", "", ""))
            site = sites.get((file, line))
            cost = (
                (f"loses {duration(site.lost_s)}" if site.lost_s else f"takes {duration(site.time_s)}") if site else ""
            )
            rows.append((f"{file}:{line}", code[file, line], cost, site.what if site else ""))
        title = ", ".join(filter(None, [labels.plain(curve.label), placed(point.workers, point.nodes)]))
        made.append(Listing(title, rows))
    return made
