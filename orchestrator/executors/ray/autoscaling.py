"""A bounded wait for the nodes that an autoscaler can add."""

import math
import time
from collections.abc import Callable, Sequence

from orchestrator.errors import InputError
from orchestrator.executors.ray.executor import DriverProcess
from orchestrator.spec.note import Note
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import DoesNotFit, place, room
from orchestrator.sweep.points import expand

NO_ANSWER_S = 20  # An autoscaler looks every 5 s. If it has launched nothing by now, it will not.


def grow(sweep: Sweep, driver: DriverProcess, say: Callable[[Note], None]) -> None:
    """Ask the cluster's autoscaler for the nodes that the sweep lacks, and wait for them up to the sweep's timeout.

    Points that still do not fit afterwards are skipped. The driver withdraws the request when it ends.

    Ray does not tell what an autoscaler may launch, and ignores a request that it cannot meet whole. So the smallest
    need is asked for first.
    """
    wanted = _next_need(sweep, driver.call("present"))
    if not wanted or not driver.call("autoscales"):
        return
    say(Note("progress.awaiting_nodes", timeout_s=sweep.timeout))
    deadline = time.monotonic() + sweep.timeout
    granted: list[ClusterNode] = []
    while wanted:
        driver.call("demand", wanted)
        next_need = _await_nodes(sweep, driver, wanted, deadline)
        if next_need is None:
            driver.call("demand", granted)
            return
        granted = wanted
        wanted = next_need


def _await_nodes(
    sweep: Sweep, driver: DriverProcess, wanted: list[ClusterNode], deadline: float
) -> list[ClusterNode] | None:
    """Wait until the sweep no longer needs `wanted`, and return its next need. Return None if the nodes do not come."""
    last_active_at = time.monotonic()
    while True:
        need = _next_need(sweep, driver.call("present"))
        if need != wanted:
            return need
        if driver.call("launching"):
            last_active_at = time.monotonic()
        if time.monotonic() > min(deadline, last_active_at + NO_ANSWER_S):
            return None
        time.sleep(1)


def _next_need(sweep: Sweep, nodes: Sequence[ClusterNode]) -> list[ClusterNode]:
    """Return the nodes to request for the smallest point that does not fit `nodes`, or an empty list if all fit.

    If the cluster has none of the GPUs that the sweep asks for, return one node with one GPU.
    """
    try:
        points = expand(sweep, nodes)
    except InputError:  # None of the GPUs that it asks for is up.
        accelerator_type = sweep.accelerator_type[0] if sweep.accelerator_type else None
        return [ClusterNode("", "", cpus=1, gpus=1, accelerator_type=accelerator_type)]
    possible = [point for point in points if not point.obstacle]
    for point in sorted(possible, key=lambda point: (point.nodes, point.workers)):
        try:
            place(point, nodes)
        except DoesNotFit:
            return [_node_for(point, nodes)] * point.nodes
    return []


def _node_for(point: Point, nodes: Sequence[ClusterNode]) -> ClusterNode:
    """Describe one of a point's nodes. It is no smaller than any present, so that Ray cannot fit two on one node."""
    rooms = [room(node, point.device, point.cpus_per_worker, point.accelerator_type) for node in nodes]
    workers = max([math.ceil(point.workers / point.nodes), *rooms])
    cpus = math.ceil(workers * point.cpus_per_worker)
    gpus = workers if point.device == "gpu" else 0
    return ClusterNode("", "", cpus, gpus, point.accelerator_type)
