"""Which curves share a panel."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from orchestrator.analysis.answers import Curve
from orchestrator.analysis.labels import BATCHES, MAIN_SETTINGS, label, varying
from orchestrator.report.charts.figure import MOST_PANELS
from orchestrator.report.text import spaced

_MOST_TOGETHER = 6


def group(curves: Sequence[Curve], within: Collection[str]) -> list[list[Curve]]:
    """The curves of a group differ only in `within`. The weak and the strong group of one job are neighbours."""
    jobs: dict[tuple, dict[tuple, list[Curve]]] = defaultdict(lambda: defaultdict(list))
    separating = varying(curve.key for curve in curves) - {*within, "scaling"}
    for curve in curves:
        job = tuple((name, value) for name, value in curve.key.items() if name in separating)
        jobs[job][curve.scaling != "weak", curve.scaling or "", curve.unit].append(curve)
    every = list(jobs.values())
    # A figure draws only its first panels, so those should span the sweep.
    first = spaced(every, max(2, MOST_PANELS // max(map(len, every), default=1)))
    chosen = set(map(id, first))
    return [
        job[scaling] for job in [*first, *(job for job in every if id(job) not in chosen)] for scaling in sorted(job)
    ]


def legible_groups(curves: Sequence[Curve]) -> list[list[Curve]]:
    """As few panels as keep the lines few."""
    within = set(BATCHES)
    for name in sorted(varying(curve.key for curve in curves), key=lambda name: (name != "backend", name)):
        if max(map(len, group(curves, within | {name}))) <= _MOST_TOGETHER:
            within.add(name)
    return group(curves, within)


def subject(own: Sequence[Curve], differing: set[str]) -> str:
    """What these curves have in common. `differing` tells all the figure's curves apart."""
    return label(own[0].key, (differing | set(MAIN_SETTINGS)) - varying(curve.key for curve in own) - {"scaling"})


def scaling_of(curve: Curve) -> str:
    return {"weak": ", weak scaling", "strong": ", strong scaling"}.get(curve.scaling or "", "")
