"""Which curves share a panel."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from orchestrator.analysis.answers import Curve
from orchestrator.analysis.labels import BATCHES, MAIN_SETTINGS, label, varying
from orchestrator.report.charts.figure import MOST_PANELS
from orchestrator.report.text import spaced

_MOST_TOGETHER = 6


def group(curves: Sequence[Curve], within: Collection[str]) -> list[list[Curve]]:
    """Group the curves that differ only in the settings named in `within`, one group for each panel.

    A job's weak and strong groups are neighbours, and the first groups are spread evenly over the jobs.
    """
    separating = varying(curve.key for curve in curves) - {*within, "scaling"}
    by_job: dict[tuple, dict[tuple, list[Curve]]] = defaultdict(lambda: defaultdict(list))
    for curve in curves:
        settings = tuple((name, value) for name, value in curve.key.items() if name in separating)
        weak_first = (curve.scaling != "weak", curve.scaling or "", curve.unit)
        by_job[settings][weak_first].append(curve)
    jobs = list(by_job.values())

    # A figure draws only its first panels, so those should span the sweep.
    panels_per_job = max(map(len, jobs), default=1)
    first = spaced(range(len(jobs)), max(2, MOST_PANELS // panels_per_job))
    rest = [index for index in range(len(jobs)) if index not in first]
    groups = []
    for index in first + rest:
        groups += [jobs[index][scaling] for scaling in sorted(jobs[index])]
    return groups


def legible_groups(curves: Sequence[Curve]) -> list[list[Curve]]:
    """Group the curves into panels. Batches always share one, and other settings do while it has at most six curves."""
    within = set(BATCHES)
    for name in sorted(varying(curve.key for curve in curves), key=lambda name: (name != "backend", name)):
        if max(map(len, group(curves, within | {name}))) <= _MOST_TOGETHER:
            within.add(name)
    return group(curves, within)


def subject(curves: Sequence[Curve], differing: set[str]) -> str:
    """Return a panel's subtitle: the main settings, and those in `differing`, that all these curves have in common."""
    return label(curves[0].key, (differing | set(MAIN_SETTINGS)) - varying(curve.key for curve in curves) - {"scaling"})


def scaling_of(curve: Curve) -> str:
    return {"weak": ", weak scaling", "strong": ", strong scaling"}.get(curve.scaling or "", "")
