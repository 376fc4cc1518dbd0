"""What a sweep would do, for `--dry-run`."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.backends import BACKENDS
from orchestrator.executors.local import LocalExecutor
from orchestrator.memory.planner import MemoryPlanner
from orchestrator.memory.task import MemoryResult, MemoryTask
from orchestrator.search.rounds import expected_trials
from orchestrator.spec.link import Rehearsal
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import DoesNotFit, place, reservation
from orchestrator.sweep.points import expand
from orchestrator.sweep.trials import profile_s, trial_of

# Rough, and for small jobs: a large model's build and warm-up come on top.
START_S = 20
USUAL_GPUS = 8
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
    memory_bytes: dict[str, int | None] = field(default_factory=dict)
    """What a worker has, by the id of each point whose memory was estimated."""


def estimate(
    sweep: Sweep,
    nodes: Sequence[ClusterNode],
    say: Callable[[str], None] = lambda _: None,
    rehearsals: Sequence[Rehearsal | None] = (None,),
) -> Estimate:
    """Memory is estimated on this machine, and for GPUs even where it has none."""

    def here(point: Point, task: MemoryTask) -> MemoryResult:
        trial = trial_of(sweep, point, task).with_resources(device="cpu")
        with contextlib.closing(LocalExecutor()) as executor:
            executor.prepare([trial], [], 0)
            return executor.run(trial)

    imagined = sweep.large and set(sweep.device) == {"gpu"} and not any(node.gpus for node in nodes)
    usual = [ClusterNode("", "", 8 * USUAL_GPUS, USUAL_GPUS, kind) for kind in sweep.accelerator_type or [None]]
    if imagined:
        say(f"There is no GPU here, so nodes of {USUAL_GPUS} GPUs are assumed.")
        count = 1 if sweep.workers == "auto" else max(*sweep.nodes, math.ceil(max(sweep.workers) / USUAL_GPUS), 1)
        nodes = [replace(node, id=f"{node.accelerator_type} {index}") for node in usual for index in range(count)]
    memory = MemoryPlanner(sweep, nodes, here, say)
    points, on_gpus = [], []
    expanded = expand(sweep, nodes)
    for point in memory.fitted([replace(point, rehearsal=links) for links in rehearsals for point in expanded]):
        why = point.obstacle
        try:
            placement = place(point, nodes)
            on_gpus += [placement] if placement.gpu and not (why or point.rehearsal) else []
        except DoesNotFit as error:
            why = why or str(error)
        points.append((point, why))
    runnable = [point for point, why in points if not why]
    fewest, most = expected_trials(runnable, sweep.repeats, sweep.search)
    each_s = sum(_trial_s(sweep, point) for point in runnable) / max(1, len(runnable))
    once_s = START_S + sum(profile_s(sweep, point) for point in runnable)
    low_s, high_s = (min(once_s + count * each_s, sweep.budget or math.inf) for count in (fewest, most))
    gpus = sum(reservation(on_gpus).workers.values()) if on_gpus else 0
    limits = {point.id: memory.limit_bytes(point) for point, _ in points if point.footprint}
    return Estimate(points, (fewest, most), (low_s, high_s), gpus, sweep.search != "adaptive", limits)


def _trial_s(sweep: Sweep, point: Point) -> float:
    explaining = (EXPLAIN_SHARE if point.workers > 1 else EXPLAIN_SHARE_ALONE) if sweep.explain else 0
    window_s = sweep.seconds or DEFAULT_WINDOW_S
    return TRIAL_START_S[BACKENDS[point.backend].framework] + window_s * (1 + WARM_UP_SHARE + explaining)
