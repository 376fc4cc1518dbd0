"""Where a point's workers go on a cluster, and what a sweep must reserve for that."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.backends import BACKENDS
from orchestrator.spec.placement import ClusterNode, Placement, Share
from orchestrator.spec.point import Point


@dataclass(frozen=True)
class Reservation:
    """A Ray Train worker group. Its workers are all alike, each with one GPU or none."""

    workers: dict[str, int]
    """By node id."""
    cpus_per_worker: float
    gpu: bool


class DoesNotFit(Exception):
    """The message is the reason that a `skipped` row gives."""


def room(node: ClusterNode, device: str, cpus_per_worker: float, accelerator_type: str | None) -> int:
    """How many workers the node can hold."""
    by_cpus = math.floor(node.cpus / cpus_per_worker + 1e-6)
    if device == "cpu":
        return by_cpus
    return min(by_cpus, node.gpus) if accelerator_type in (None, node.accelerator_type) else 0


def fewest_nodes(workers: int, rooms: Iterable[int]) -> int:
    """For more workers than fit: as many nodes like the largest as it would take."""
    ordered = sorted(rooms, reverse=True)
    for count, held in enumerate(itertools.accumulate(ordered), 1):
        if held >= workers:
            return count
    return math.ceil(workers / ordered[0]) if ordered and ordered[0] else 1


def place(point: Point, nodes: Sequence[ClusterNode]) -> Placement:
    """On exactly `point.nodes` nodes, as evenly as they allow. Roomier nodes go first, so a curve shares its first."""
    rooms = {node: room(node, point.device, point.cpus_per_worker, point.accelerator_type) for node in nodes}
    group = point.tensor_parallel
    if 0 < max(rooms.values(), default=0) < group:
        raise DoesNotFit(
            f"A tensor group of {group} stays inside a node, and none holds more than {max(rooms.values())}."
        )
    rooms = {node: each - each % group for node, each in rooms.items()}
    usable = sorted(
        (n for n in nodes if rooms[n]), key=lambda n: (-rooms[n], n.accelerator_type or "", n.address, n.id)
    )
    chosen = usable[: point.nodes]
    servers = BACKENDS[point.backend].servers(point.workers, point.options)
    hosted = {node: len(range(index, servers, point.nodes)) for index, node in enumerate(chosen)}
    # On GPU nodes the servers share the workers' CPUs; on CPUs each needs as many as a worker.
    free = {node: rooms[node] - (hosted[node] if point.device == "cpu" else 0) for node in chosen}
    if len(chosen) < point.nodes or sum(free.values()) < max(point.workers, group) or min(free.values()) < 1:
        raise DoesNotFit(_shortfall(point, servers, [rooms[node] for node in usable]))
    counts = dict.fromkeys(chosen, 0)
    turns = (node for held in itertools.count(0, group) for node in chosen if held < free[node])
    for node in itertools.islice(turns, point.replicas):
        counts[node] += group
    shares = tuple(Share(node, counts[node], hosted[node]) for node in chosen)
    return Placement(shares, point.cpus_per_worker, point.device == "gpu")


def reservation(layouts: Sequence[Placement]) -> Reservation:
    """The most that any of them needs on each node. They are all on GPUs, or all on CPUs."""
    workers: dict[ClusterNode, int] = {}
    cpus: dict[ClusterNode, float] = {}
    for layout in layouts:
        for share in layout.shares:
            workers[share.node] = max(workers.get(share.node, 0), share.workers)
            needed = (share.workers + share.servers) * layout.cpus_per_worker
            cpus[share.node] = max(cpus.get(share.node, 0), needed)
    each = min(max(cpus[node] / workers[node] for node in workers), *(node.cpus / workers[node] for node in workers))
    each = math.floor(each + 1e-6) if each >= 1 else math.floor(each * 1000) / 1000
    return Reservation({node.id: count for node, count in workers.items()}, each, layouts[0].gpu)


def _shortfall(point: Point, servers: int, rooms: list[int]) -> str:
    each = f"{point.cpus_per_worker:g} CPU{'' if point.cpus_per_worker == 1 else 's'}"
    if point.device == "gpu":
        each = f"one {point.accelerator_type or ''} GPU and {each}".replace("  ", " ")
    wanted = f"{point.workers} worker{'s' * (point.workers > 1)}"
    wanted += f" and {servers} parameter server{'s' * (servers > 1)}" if servers else ""
    wanted += f" on {point.nodes} nodes" if point.nodes > 1 else ""
    has = f"room for {sum(rooms)} on {len(rooms)} node{'s' * (len(rooms) != 1)}"
    way_out = " Add nodes, or lower cpus_per_worker." if point.device == "cpu" else ""
    return f"The cluster cannot fit {wanted} with {each} each: it has {has}.{way_out}"
