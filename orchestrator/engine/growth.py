"""A bounded wait for the nodes that an autoscaler can add."""

import time
from collections.abc import Sequence

from orchestrator.engine.cluster import Cluster
from orchestrator.engine.progress import Progress
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import ClusterNode, DoesNotFit, place
from orchestrator.sweep.point import Point
from orchestrator.sweep.points import expand


def reachable_nodes(sweep: Sweep, cluster: Cluster) -> list[ClusterNode]:
    """What the sweep may count on. `workers: auto` never rents more nodes, unless there are none to train on."""
    present = [node for node in cluster.nodes() if node.cpus]
    possible = sorted((node for node in cluster.possible_nodes() if node.cpus), key=lambda n: (-n.gpus, -n.cpus))
    if not possible or sweep.workers != "auto":
        return possible or present
    return present if present and (any(node.gpus for node in present) or not possible[0].gpus) else possible[:1]


def grow(sweep: Sweep, cluster: Cluster, progress: Progress) -> None:
    """Points that still do not fit afterwards are skipped. The driver withdraws the request when it ends."""
    reachable = reachable_nodes(sweep, cluster)
    points = [point for point in expand(sweep, reachable) if not point.obstacle and _nodes_for(point, reachable)]

    def all_fit() -> bool:
        nodes = cluster.nodes()
        return all(_nodes_for(point, nodes) for point in points)

    if all_fit():
        return
    wanted = list({node for point in points for node in _nodes_for(point, reachable)})
    progress.say(f"Asking the autoscaler for {len(wanted)} nodes, and waiting up to the timeout, {sweep.timeout:g} s.")
    cluster.demand(wanted)
    deadline = time.monotonic() + sweep.timeout
    while time.monotonic() < deadline and not all_fit():
        time.sleep(1)


def _nodes_for(point: Point, nodes: Sequence[ClusterNode]) -> list[ClusterNode]:
    try:
        return [share.node for share in place(point, nodes).shares]
    except DoesNotFit:
        return []
