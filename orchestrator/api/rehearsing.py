"""Rehearsing a sweep on one device."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from orchestrator.api.running import run_with
from orchestrator.backends import BACKENDS
from orchestrator.errors import InputError, cannot_rehearse
from orchestrator.executors.local import this_machine
from orchestrator.node.scratch import check_room
from orchestrator.rehearsal.executor import RehearsingExecutor
from orchestrator.spec.link import Rehearsal
from orchestrator.sweep.links import read_link
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.reading import read_sweep
from orchestrator.sweep.script_kind import detect

if TYPE_CHECKING:
    from orchestrator.api.results import Results

LINK, NODE_LINK = "10Gbit", "nvlink3"
WORKERS = (1, 2, 4, 8, 16, 32, 64)
MOST_WORKERS = 65_536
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
    """As `run`, on one device and with no Ray: the job runs as rank 0, and its collectives take a link's time."""
    sweep, executor, rehearsals = staged(read_sweep(sweep), workers_per_node, link, node_link)
    return run_with(executor, sweep, output, retry_failed, rehearsals)


def staged(
    sweep: Sweep, workers_per_node: int, link: str | os.PathLike[str] | Sequence[str], node_link: str | os.PathLike[str]
) -> tuple[Sweep, RehearsingExecutor, list[Rehearsal]]:
    named = [part for each in (link if isinstance(link, list | tuple) else [link]) for part in _listed(str(each))]
    inside = read_link(str(node_link), "--node-link")
    rehearsals = [Rehearsal(between, inside) for between in dict.fromkeys(map(read_link, named or [""]))]
    backends = sweep.backend or (detect(sweep.script or "", sweep.base_dir).backend,)
    if any(BACKENDS[name].framework != "torch" for name in backends):
        raise InputError(str(cannot_rehearse("TensorFlow")))
    if not isinstance(workers_per_node, int) or workers_per_node < 1:
        raise InputError(f"--workers-per-node {workers_per_node}: expected a whole number of at least 1.")
    if sweep.device[1:] or sweep.cpus_per_worker[1:]:
        raise InputError("A rehearsal has one device. Give device and cpus_per_worker one value each.")
    workers = WORKERS if sweep.workers == "auto" else sweep.workers
    if (nodes := max(math.ceil(max(workers) / workers_per_node), *sweep.nodes, 1)) > MOST_WORKERS:
        raise InputError(f"A rehearsal imagines at most {MOST_WORKERS:,} nodes.")
    on_gpu = sweep.device != ("cpu",) and this_machine().gpus > 0
    if sweep.device == ("gpu",) and not on_gpu:
        raise InputError(
            "The sweep asks for GPUs, and this machine has none. Rehearse on a machine with one, or with a CPU's "
            "compute time: use --workers, and --set device=cpu."
        )
    check_room()
    cpus = None if sweep.cpus_per_worker[0] == "auto" else float(sweep.cpus_per_worker[0])
    sweep = sweep.model_copy(update={"workers": workers, "repeats": sweep.repeats or REPEATS})
    return sweep, RehearsingExecutor(nodes, workers_per_node, on_gpu, cpus), rehearsals


def _listed(text: str) -> list[str]:
    return [text] if os.path.isfile(text) else text.split(",")  # noqa: PTH113 (`is_file` raises for a long name)
