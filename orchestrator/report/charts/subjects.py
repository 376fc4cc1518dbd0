"""Chooses and names the points that get a panel of their own."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import placed


class PanelPoint(NamedTuple):
    curve: Curve
    point: CurvePoint


def largest_points(summary: Summary, point_ids: Collection[str]) -> list[PanelPoint]:
    """Return each curve's largest point among those with one of these ids, the worst first."""
    largest = []
    for curve in summary.curves:
        points = [point for point in curve.measured if point.point_id in point_ids]
        if points:
            largest.append(PanelPoint(curve, points[-1]))
    return worst_first(largest)


def worst_first(subjects: list[PanelPoint]) -> list[PanelPoint]:
    """Sort points so that each cause's least efficient comes first, then each cause's second, and so on.

    Only the first few are drawn, and this way they cover every cause.
    """
    counts: Counter[str | None] = Counter()
    turns = []
    for subject in sorted(subjects, key=lambda subject: subject.point.steady.efficiency or 1):
        counts[subject.point.cause] += 1
        turns.append((counts[subject.point.cause], subject))
    turns.sort(key=lambda turn: turn[0])
    return [subject for _, subject in turns]


def point_title(title: str, point: CurvePoint, summary: Summary) -> str:
    return f"{title}: {placed(point.workers, point.nodes, summary.worker_noun)}"


def curve_subtitle(curve: Curve, summary: Summary) -> str:
    """Name a curve by its main settings, and by those that tell it from the others."""
    shown = labels.varying(other.key for other in summary.curves) | set(labels.MAIN_SETTINGS)
    return labels.label(curve.key, shown)
