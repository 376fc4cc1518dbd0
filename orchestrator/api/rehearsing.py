"""Rehearsing a sweep on one device."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.api.running import run_with
from orchestrator.backends import framework_of
from orchestrator.errors import InputError, cannot_rehearse
from orchestrator.executors.local import this_machine
from orchestrator.node.scratch import check_room
from orchestrator.rehearsal.executor import RehearsingExecutor
from orchestrator.spec.link import Rehearsal
from orchestrator.sweep.links import read_link
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.points import check_gpus_are_readable
from orchestrator.sweep.reading import read_sweep
from orchestrator.sweep.script_kind import detect

if TYPE_CHECKING:
    from orchestrator.api.results import Results

LINK = "10Gbit"
NODE_LINK = "nvlink3"
WORKERS = (1, 2, 4, 8, 16, 32, 64)
MOST_NODES = 65_536
REPEATS = 3  # More would not narrow the link model's error.


def rehearse(
    sweep: str | os.PathLike[str] | Mapping[str, Any] | Sweep,
    *,
    workers_per_node: int = 1,
    link: str | os.PathLike[str] | Sequence[str] = LINK,
    node_link: str | os.PathLike[str] = NODE_LINK,
    output: str | os.PathLike[str] | None = None,
    retry_failed: bool = False,
) -> "Results":
    """Measure as `run` does, but on one device: the job runs as rank 0, and its collectives take a link's time."""
    plan = plan_rehearsal(read_sweep(sweep), workers_per_node, link, node_link)
    return run_with(plan.executor, plan.sweep, output, retry_failed, plan.rehearsals)


class RehearsalPlan(NamedTuple):
    sweep: Sweep
    """The user's sweep, with a rehearsal's defaults filled in."""
    executor: RehearsingExecutor
    rehearsals: list[Rehearsal]
    """One for each link between nodes. Every point is measured under each."""


def plan_rehearsal(
    sweep: Sweep, workers_per_node: int, link: str | os.PathLike[str] | Sequence[str], node_link: str | os.PathLike[str]
) -> RehearsalPlan:
    """Check that the sweep can be rehearsed on this machine, and imagine a cluster that is large enough for it."""
    inside_node = read_link(str(node_link), "--node-link")
    distinct_links = dict.fromkeys(read_link(name) for name in _link_names(link))
    rehearsals = [Rehearsal(between_nodes, inside_node) for between_nodes in distinct_links]
    _check_sweep(sweep)

    workers = WORKERS if sweep.workers == "auto" else sweep.workers
    nodes = _nodes_needed(sweep, max(workers), workers_per_node)
    on_gpu = _runs_on_gpu(sweep)
    check_room()
    cpus = None if sweep.cpus_per_worker[0] == "auto" else float(sweep.cpus_per_worker[0])
    sweep = sweep.model_copy(update={"workers": workers, "repeats": sweep.repeats or REPEATS})
    return RehearsalPlan(sweep, RehearsingExecutor(nodes, workers_per_node, on_gpu, cpus), rehearsals)


def _check_sweep(sweep: Sweep) -> None:
    """Raise `InputError` unless the sweep uses PyTorch only, with one `device` and one `cpus_per_worker`."""
    backends = sweep.backend or (detect(sweep.script or "", sweep.base_dir).backend,)
    if not all(framework_of(name).can_rehearse for name in backends):
        raise InputError(str(cannot_rehearse("TensorFlow")))
    if len(sweep.device) > 1 or len(sweep.cpus_per_worker) > 1:
        raise InputError("A rehearsal has one device. Give device and cpus_per_worker one value each.")


def _nodes_needed(sweep: Sweep, most_workers: int, workers_per_node: int) -> int:
    if not isinstance(workers_per_node, int) or workers_per_node < 1:
        raise InputError(f"--workers-per-node {workers_per_node}: expected a whole number of at least 1.")
    nodes = max(math.ceil(most_workers / workers_per_node), *sweep.nodes, 1)
    if nodes > MOST_NODES:
        raise InputError(f"A rehearsal imagines at most {MOST_NODES:,} nodes.")
    return nodes


def _runs_on_gpu(sweep: Sweep) -> bool:
    """Return whether to rehearse on this machine's GPU. Raise if the sweep requires one and there is none."""
    here = this_machine()
    check_gpus_are_readable(sweep, [here])
    on_gpu = sweep.device != ("cpu",) and here.gpus > 0
    if sweep.device == ("gpu",) and not on_gpu:
        raise InputError(
            "The sweep asks for GPUs, and this machine has none. Rehearse on a machine with one, or with a CPU's "
            "compute time: use --workers, and --set device=cpu."
        )
    return on_gpu


def _link_names(link: str | os.PathLike[str] | Sequence[str]) -> list[str]:
    """Return the link names in `link`, splitting each string at its commas unless it is the path of a file."""
    given = link if isinstance(link, list | tuple) else [link]
    names = []
    for text in map(str, given):
        if os.path.isfile(text):  # noqa: PTH113 (`is_file` raises for a long name)
            names.append(text)
        else:
            names += text.split(",")
    return names or [""]  # No link at all is refused as an empty one is.
