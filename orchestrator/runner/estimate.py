"""What a sweep would do, for `--dry-run`."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from orchestrator.backends import framework_of
from orchestrator.errors import OrchestratorError
from orchestrator.executors.local import LocalExecutor
from orchestrator.memory.planner import MemoryPlanner
from orchestrator.memory.task import MemoryResult, MemoryTask
from orchestrator.runner.device_trace import can_be_traced
from orchestrator.search.rounds import expected_trials
from orchestrator.simulated_gpu.environment import variables
from orchestrator.spec.link import Rehearsal
from orchestrator.spec.note import Note
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import DoesNotFit, place, reservation
from orchestrator.sweep.points import expand
from orchestrator.sweep.trials import profile_s, trial_of

# Rough, and for small jobs: a large model's build and warm-up come on top.
START_S = 20
USUAL_GPUS = 8
DEFAULT_WINDOW_S = 1.0
WARM_UP_SHARE, EXPLAIN_SHARE_ALONE, EXPLAIN_SHARE = 0.3, 0.3, 1.3


@dataclass(frozen=True)
class Estimate:
    """What a sweep would run and cost. Trials and seconds are ranges, since repeats go on while a verdict is open."""

    points: list[tuple[Point, str | None]]
    """Each point, with the reason that it would be skipped, or None if it would run."""
    trials: tuple[int, int]
    seconds: tuple[float, float]
    gpus: int
    """Held for the whole sweep, though small trials leave some idle."""
    bounded: bool = True
    """False for an adaptive search, where a noisy job can take more trials than the higher figure."""
    memory_bytes: dict[str, int | None] = field(default_factory=dict)
    """The memory limit of one worker, by the id of each point whose memory was estimated."""


def estimate(
    sweep: Sweep,
    nodes: Sequence[ClusterNode],
    say: Callable[[Note], None] = lambda _: None,
    rehearsals: Sequence[Rehearsal | None] = (None,),
) -> Estimate:
    """Plan the sweep without timing anything. Memory is estimated on this machine, for GPUs even where it has none."""
    if sweep.large and set(sweep.device) == {"gpu"} and not any(node.gpus for node in nodes):
        say(Note("progress.gpus_assumed", gpus=USUAL_GPUS))
        nodes = _assumed_nodes(sweep)
    memory = MemoryPlanner(sweep, nodes, partial(_estimate_here, sweep), say, dry_run=True)
    expanded = expand(sweep, nodes)
    fitted = memory.fitted([point.rehearsed(links) for links in rehearsals for point in expanded])
    points = [(point, _obstacle(point, nodes)) for point in fitted]
    runnable = [point for point, why in points if not why]

    fewest, most = expected_trials(runnable, sweep.repeats, sweep.search)
    seconds = (_sweep_s(sweep, runnable, fewest), _sweep_s(sweep, runnable, most))
    limits = {point.id: memory.limit_bytes(point) for point in fitted if point.footprint}
    return Estimate(points, (fewest, most), seconds, _gpus_held(runnable, nodes), sweep.search != "adaptive", limits)


def _assumed_nodes(sweep: Sweep) -> list[ClusterNode]:
    """Return enough imaginary nodes of `USUAL_GPUS` GPUs for the sweep, for each of its accelerator types."""
    count = 1 if sweep.workers == "auto" else max(*sweep.nodes, math.ceil(max(sweep.workers) / USUAL_GPUS), 1)
    return [
        ClusterNode(f"{kind} {index}", "", 8 * USUAL_GPUS, USUAL_GPUS, kind)
        for kind in sweep.accelerator_type or [None]
        for index in range(count)
    ]


def _estimate_here(sweep: Sweep, point: Point, task: MemoryTask) -> MemoryResult:
    """Run a memory estimate on this machine's CPU, in a local executor of its own."""
    trial = trial_of(sweep, point, task).with_resources(device="cpu", rehearsal=None)
    if point.priced_gpu:  # Torch's CUDA build may have only the stand-ins for NVIDIA's libraries. Any other needs none.
        with contextlib.suppress(OrchestratorError):
            trial = trial.with_resources(env=trial.resources.env | variables(point.priced_gpu))
    with contextlib.closing(LocalExecutor()) as executor:
        executor.prepare([trial], [], 0)
        return executor.run(trial)


def _obstacle(point: Point, nodes: Sequence[ClusterNode]) -> str | None:
    try:
        place(point, nodes)
    except DoesNotFit as why:
        return point.obstacle or str(why)
    return point.obstacle


def _gpus_held(points: Sequence[Point], nodes: Sequence[ClusterNode]) -> int:
    placements = [place(point, nodes) for point in points if point.device == "gpu" and not point.rehearsal]
    return sum(reservation(placements).workers.values()) if placements else 0


def _sweep_s(sweep: Sweep, points: Sequence[Point], trials: int) -> float:
    """Estimate the seconds that `trials` trials take, with start-up and a profile a point, up to the budget."""
    mean_trial_s = sum(_trial_s(sweep, point) for point in points) / max(1, len(points))
    once_s = START_S + sum(profile_s(sweep, point) for point in points)
    once_s += sum(_trial_s(sweep, point) for point in points if profile_s(sweep, point) and can_be_traced(point))
    return min(once_s + trials * mean_trial_s, sweep.budget or math.inf)


def _trial_s(sweep: Sweep, point: Point) -> float:
    """Estimate the seconds of one trial: start-up, warm-up, the timed window and any diagnostic windows."""
    explaining = 0.0
    if sweep.explain:
        explaining = EXPLAIN_SHARE if point.workers > 1 else EXPLAIN_SHARE_ALONE
    window_s = sweep.seconds or DEFAULT_WINDOW_S
    return framework_of(point.backend).trial_start_s + window_s * (1 + WARM_UP_SHARE + explaining)
