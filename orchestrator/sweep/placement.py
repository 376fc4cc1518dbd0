"""Where a point's workers go on a cluster, and what a sweep must reserve for that."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orchestrator.backends import BACKENDS
from orchestrator.spec.placement import ClusterNode, Placement, Share
from orchestrator.spec.point import Point

_ROUNDING_SLACK = 1e-6
"""Added before rounding down, since 0.3 / 0.1 is just under 3."""


@dataclass(frozen=True)
class Reservation:
    """A Ray Train worker group. Its workers are all alike, each with one GPU or none."""

    workers: dict[str, int]
    """The number of workers on each node, by the node's id."""
    cpus_per_worker: float
    gpu: bool


class DoesNotFit(Exception):
    """The cluster has no room for a point. The message is the reason that its `skipped` row gives."""


def room(node: ClusterNode, device: str, cpus_per_worker: float, accelerator_type: str | None) -> int:
    """Return how many workers the node can hold."""
    by_cpus = math.floor(node.cpus / cpus_per_worker + _ROUNDING_SLACK)
    if device == "cpu":
        return by_cpus
    if accelerator_type not in (None, node.accelerator_type):
        return 0
    return min(by_cpus, node.gpus)


def fewest_nodes(workers: int, rooms: Iterable[int]) -> int:
    """Return how many nodes the workers need. If they do not fit, count as if every node were like the largest."""
    largest_first = sorted(rooms, reverse=True)
    for count, capacity in enumerate(itertools.accumulate(largest_first), 1):
        if capacity >= workers:
            return count
    if not any(largest_first):
        return 1
    return math.ceil(workers / largest_first[0])


def place(point: Point, nodes: Sequence[ClusterNode]) -> Placement:
    """Spread the point's workers over exactly `point.nodes` nodes, as evenly as they allow, or raise DoesNotFit.

    The roomiest nodes are taken, so all the points of a curve share their first node. Parameter servers are dealt
    to the nodes in turn, and then the workers are, a tensor group at a time.
    """
    rooms = _usable_rooms(point, nodes)
    chosen = list(rooms)[: point.nodes]
    server_count = BACKENDS[point.backend].servers(point.workers, point.options)

    servers = {}
    free = {}
    for index, node in enumerate(chosen):
        servers[node] = len(range(index, server_count, point.nodes))
        free[node] = rooms[node]
        if point.device == "cpu":  # There a server needs as many CPUs as a worker. On GPU nodes it shares theirs.
            free[node] -= servers[node]

    needed = max(point.workers, point.tensor_parallel)
    if len(chosen) < point.nodes or sum(free.values()) < needed or min(free.values()) < 1:
        raise DoesNotFit(_describe_shortfall(point, server_count, list(rooms.values())))

    workers = _deal_workers(point, free)
    shares = tuple(Share(node, workers[node], servers[node]) for node in chosen)
    return Placement(shares, point.cpus_per_worker, point.device == "gpu")


def reservation(placements: Sequence[Placement]) -> Reservation:
    """Return the worker group that fits each of the placements in turn. They must be all on GPUs, or all on CPUs."""
    workers: dict[ClusterNode, int] = defaultdict(int)
    cpus: dict[ClusterNode, float] = defaultdict(float)
    for placement in placements:
        for share in placement.shares:
            workers[share.node] = max(workers[share.node], share.workers)
            share_cpus = (share.workers + share.servers) * placement.cpus_per_worker
            cpus[share.node] = max(cpus[share.node], share_cpus)

    # Ray Train's workers are all alike, so each gets what the neediest node wants, as far as every node can give it.
    wanted = max(cpus[node] / count for node, count in workers.items())
    available = min(node.cpus / count for node, count in workers.items())
    cpus_per_worker = min(wanted, available)
    if cpus_per_worker >= 1:  # Ray takes fractions only below one.
        cpus_per_worker = math.floor(cpus_per_worker + _ROUNDING_SLACK)
    else:
        cpus_per_worker = math.floor(cpus_per_worker * 1000) / 1000
    workers_by_id = {node.id: count for node, count in workers.items()}
    return Reservation(workers_by_id, cpus_per_worker, placements[0].gpu)


def _usable_rooms(point: Point, nodes: Sequence[ClusterNode]) -> dict[ClusterNode, int]:
    """Return how many workers, in whole tensor groups, each usable node holds. The roomiest node comes first."""
    rooms = {node: room(node, point.device, point.cpus_per_worker, point.accelerator_type) for node in nodes}
    group = point.tensor_parallel
    largest = max(rooms.values(), default=0)
    if 0 < largest < group:
        raise DoesNotFit(f"A tensor group of {group} stays inside a node, and none holds more than {largest}.")
    usable = {node: capacity - capacity % group for node, capacity in rooms.items() if capacity >= group}
    order = sorted(usable, key=lambda node: (-usable[node], node.accelerator_type or "", node.address, node.id))
    return {node: usable[node] for node in order}


def _deal_workers(point: Point, free: dict[ClusterNode, int]) -> dict[ClusterNode, int]:
    """Return each node's number of workers, giving each replica in turn to the emptiest node that has room."""
    workers = dict.fromkeys(free, 0)
    for _ in range(point.replicas):
        open_nodes = [node for node in free if workers[node] < free[node]]
        emptiest = min(open_nodes, key=workers.__getitem__)
        workers[emptiest] += point.tensor_parallel
    return workers


def _describe_shortfall(point: Point, servers: int, rooms: list[int]) -> str:
    wanted = _counted(point.workers, "worker")
    if servers:
        wanted += f" and {_counted(servers, 'parameter server')}"
    if point.nodes > 1:
        wanted += f" on {point.nodes} nodes"

    per_worker = _counted(point.cpus_per_worker, "CPU")
    way_out = " Add nodes, or lower cpus_per_worker."
    if point.device == "gpu":
        gpu = f"{point.accelerator_type} GPU" if point.accelerator_type else "GPU"
        per_worker = f"one {gpu} and {per_worker}"
        way_out = ""
    available = f"room for {sum(rooms)} on {_counted(len(rooms), 'node')}"
    return f"The cluster cannot fit {wanted} with {per_worker} each: it has {available}.{way_out}"


def _counted(number: float, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:.7g} {noun}s"
