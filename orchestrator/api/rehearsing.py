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
from orchestrator.simulated_gpu.environment import priced_variables
from orchestrator.simulated_gpu.gpus import GPUS, type_named
from orchestrator.simulation.executor import SimulatingExecutor
from orchestrator.spec.link import Link, PricedRehearsal, Rehearsal
from orchestrator.sweep.links import read_link
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.points import check_gpus_are_readable
from orchestrator.sweep.reading import read_sweep
from orchestrator.sweep.script_kind import detect

if TYPE_CHECKING:
    from orchestrator.analysis.advice import Goal, Prices
    from orchestrator.api.results import Results


class _DefaultCount(int):
    """A count that the caller left out, so a simulated GPU's usual one takes its place."""


class _DefaultLink(str):
    """A link that the caller left out, so a simulated GPU's usual one takes its place."""


WORKERS_PER_NODE = _DefaultCount(1)
LINK = _DefaultLink("10Gbit")
NODE_LINK = _DefaultLink("nvlink3")
WORKERS = (1, 2, 4, 8, 16, 32, 64)
MOST_NODES = 65_536
REPEATS = 3  # More would not narrow the link model's error.
GPUS_PER_NODE = 8

Links = str | os.PathLike[str] | Sequence[str] | None


def rehearse(
    sweep: str | os.PathLike[str] | Mapping[str, Any] | Sweep,
    *,
    gpu_type: str | Sequence[str] | None = None,
    workers_per_node: int = WORKERS_PER_NODE,
    link: str | os.PathLike[str] | Sequence[str] = LINK,
    node_link: str | os.PathLike[str] = NODE_LINK,
    samples: float | None = None,
    price_per_hour: "Prices" = None,
    deadline: str | float | None = None,
    output: str | os.PathLike[str] | None = None,
    retry_failed: bool = False,
) -> "Results":
    """Measure as `run` does, but on one device: the job runs as rank 0, and its collectives take a link's time.

    With `gpu_type`, that device is a simulated GPU of each of these types in turn. Its nodes and links are the
    usual ones for its type, unless they are given.
    """
    goal = rehearsal_goal(gpu_type, samples, price_per_hour, deadline)
    plan = plan_rehearsal(
        read_sweep(sweep),
        None if workers_per_node is WORKERS_PER_NODE else workers_per_node,
        None if link is LINK else link,
        None if node_link is NODE_LINK else node_link,
        gpu_type,
    )
    return run_with(plan.executor, plan.sweep, output, retry_failed, plan.rehearsals, goal)


def rehearsal_goal(
    gpu_type: str | Sequence[str] | None, samples: float | None, price_per_hour: "Prices", deadline: str | float | None
) -> "Goal":
    """Read the job's size, prices and deadline. Raise now, before any trial, if one of the GPUs has no price."""
    from orchestrator.analysis.advice import Goal

    goal = Goal.parse(samples, price_per_hour, deadline)
    for name in _gpu_types(gpu_type) or [""]:
        goal.price(1, 1, gpu_type=name)
    return goal


class RehearsalPlan(NamedTuple):
    sweep: Sweep
    """The user's sweep, with a rehearsal's defaults filled in."""
    executor: RehearsingExecutor
    rehearsals: list[Rehearsal]
    """One for each link between nodes, and each type of simulated GPU. Every point is measured under each."""


def plan_rehearsal(
    sweep: Sweep,
    workers_per_node: int | None = None,
    link: Links = None,
    node_link: str | os.PathLike[str] | None = None,
    gpu_type: str | Sequence[str] | None = None,
    dry_run: bool = False,
) -> RehearsalPlan:
    """Check that the sweep can be rehearsed on this machine, and imagine a cluster that is large enough for it."""
    gpu_types = _gpu_types(gpu_type)
    rehearsals = _rehearsals(gpu_types, link, node_link)
    if workers_per_node is None:
        workers_per_node = GPUS_PER_NODE if gpu_types else int(WORKERS_PER_NODE)
    _check_sweep(sweep)

    workers = WORKERS if sweep.workers == "auto" else sweep.workers
    nodes = _nodes_needed(sweep, max(workers), workers_per_node)
    cpus = None if sweep.cpus_per_worker[0] == "auto" else float(sweep.cpus_per_worker[0])
    if gpu_types:
        sweep = _for_simulation(sweep.model_copy(update={"workers": workers}))
        if not dry_run:
            priced_variables(gpu_types[0])  # It compiles the simulated GPU, or says what to install.
        check_room()
        return RehearsalPlan(sweep, SimulatingExecutor(nodes, workers_per_node, cpus), rehearsals)
    on_gpu = _runs_on_gpu(sweep)
    check_room()
    sweep = sweep.model_copy(update={"workers": workers, "repeats": sweep.repeats or REPEATS})
    return RehearsalPlan(sweep, RehearsingExecutor(nodes, workers_per_node, on_gpu, cpus), rehearsals)


def _gpu_types(given: str | Sequence[str] | None) -> list[str]:
    """Return the distinct types that these names stand for. Each string may hold several, joined by commas."""
    if given is None:
        return []
    texts = given if isinstance(given, list | tuple) else [given]
    return list(dict.fromkeys(type_named(name) for name in ",".join(map(str, texts)).split(",")))


def _rehearsals(gpu_types: Sequence[str], link: Links, node_link: str | os.PathLike[str] | None) -> list[Rehearsal]:
    """List each link between nodes, for each type of GPU. Where none is given, a GPU has its usual ones."""

    def links(usual_between: str, usual_inside: str) -> list[tuple[Link, Link]]:
        inside = read_link(str(usual_inside if node_link is None else node_link), "--node-link")
        names = _link_names(usual_between if link is None else link)
        return [(between, inside) for between in dict.fromkeys(map(read_link, names))]

    if not gpu_types:
        return [Rehearsal(*pair) for pair in links(LINK, NODE_LINK)]
    return [
        PricedRehearsal(*pair, gpu_type)
        for gpu_type in gpu_types
        for pair in links(GPUS[gpu_type].link, GPUS[gpu_type].node_link)
    ]


def _for_simulation(sweep: Sweep) -> Sweep:
    """Return the sweep as simulated GPUs take it: once, since they repeat themselves, and with only its steps timed."""
    if sweep.device == ("cpu",):
        raise InputError("--gpu-type simulates GPUs, and the sweep has device: cpu. Keep one.")
    for key in ("accelerator_type", "watch", "trace", "try_fixes"):
        if getattr(sweep, key):
            raise InputError(f"{key} needs real devices, and --gpu-type simulates them. Keep one.")
    return sweep.model_copy(update={"device": ("gpu",), "repeats": sweep.repeats or 1, "explain": False})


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
            "The sweep asks for GPUs, and this machine has none. Rehearse on a machine with one, on a simulated "
            "one with --gpu-type, or with a CPU's compute time: use --workers, and --set device=cpu."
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
