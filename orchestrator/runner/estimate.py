"""What a sweep would do, for `--dry-run`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.backends import BACKENDS
from orchestrator.runner.trials import watch_s
from orchestrator.search.rounds import expected_trials
from orchestrator.spec.layout import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import DoesNotFit, place, reservation
from orchestrator.sweep.points import expand

# Rough, and for small jobs: a large model's build and warm-up come on top.
START_S = 20
TRIAL_START_S = {"torch": 0.3, "tensorflow": 1.2}
DEFAULT_WINDOW_S = 1.0
WARM_UP_SHARE, EXPLAIN_SHARE_ALONE, EXPLAIN_SHARE = 0.3, 0.3, 1.3


@dataclass(frozen=True)
class Estimate:
    """The pairs are ranges: adaptive repeats go on while a verdict is open."""

    points: list[tuple[Point, str | None]]
    """Each with the reason that it would be skipped."""
    trials: tuple[int, int]
    seconds: tuple[float, float]
    gpus: int
    """Held for the whole sweep, though small trials leave some idle."""
    bounded: bool = True
    """False for an adaptive search, where a noisy job can take more trials than the higher figure."""


def estimate(sweep: Sweep, nodes: Sequence[ClusterNode]) -> Estimate:
    points, on_gpus = [], []
    for point in expand(sweep, nodes):
        why = point.obstacle
        try:
            placement = place(point, nodes)
            on_gpus += [placement] if placement.gpu and not why else []
        except DoesNotFit as error:
            why = why or str(error)
        points.append((point, why))
    runnable = [point for point, why in points if not why]
    fewest, most = expected_trials(runnable, sweep.repeats, sweep.search)
    each_s = sum(_trial_s(sweep, point) for point in runnable) / max(1, len(runnable))
    once_s = START_S + sum(watch_s(sweep, point) for point in runnable)
    low_s, high_s = (min(once_s + count * each_s, sweep.budget or math.inf) for count in (fewest, most))
    gpus = sum(reservation(on_gpus).workers.values()) if on_gpus else 0
    return Estimate(points, (fewest, most), (low_s, high_s), gpus, bounded=sweep.search != "adaptive")


def _trial_s(sweep: Sweep, point: Point) -> float:
    explaining = (EXPLAIN_SHARE if point.workers > 1 else EXPLAIN_SHARE_ALONE) if sweep.explain else 0
    window_s = sweep.seconds or DEFAULT_WINDOW_S
    return TRIAL_START_S[BACKENDS[point.backend].framework] + window_s * (1 + WARM_UP_SHARE + explaining)
