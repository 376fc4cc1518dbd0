"""A bounded wait for the nodes that an autoscaler can add."""

import math
import time
from collections.abc import Callable, Sequence

from orchestrator.errors import InputError
from orchestrator.executors.ray.executor import DriverProcess
from orchestrator.spec.placement import ClusterNode
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import DoesNotFit, place, room
from orchestrator.sweep.points import expand

NO_ANSWER_S = 20  # An autoscaler looks every 5 s. If it has launched nothing by now, it will not.


def grow(sweep: Sweep, driver: DriverProcess, say: Callable[[str], None]) -> None:
    """Points that still do not fit afterwards are skipped. The driver withdraws the request when it ends.

    Ray does not tell what an autoscaler may launch, and ignores a request that it cannot meet whole. So the smallest
    need is asked for first.
    """
    wanted = _next_need(sweep, driver.call("present"))
    if not wanted or not driver.call("autoscales"):
        return
    say(f"Asking the autoscaler for more nodes, and waiting up to the timeout, {sweep.timeout:g} s.")
    deadline = time.monotonic() + sweep.timeout
    granted: list[ClusterNode] = []
    while wanted:
        driver.call("demand", wanted)
        stirred_at = time.monotonic()
        while (need := _next_need(sweep, driver.call("present"))) == wanted:
            stirred_at = time.monotonic() if driver.call("launching") else stirred_at
            if time.monotonic() > min(deadline, stirred_at + NO_ANSWER_S):
                driver.call("demand", granted)
                return
            time.sleep(1)
        granted, wanted = wanted, need


def _next_need(sweep: Sweep, nodes: Sequence[ClusterNode]) -> list[ClusterNode]:
    """The nodes that the smallest point which does not fit would take. `workers: auto` asks for one at the most."""
    try:
        points = expand(sweep, nodes)
    except InputError:  # None of the GPUs that it asks for is up.
        return [ClusterNode("", "", 1, 1, next(iter(sweep.accelerator_type), None))]
    for point in sorted((point for point in points if not point.obstacle), key=lambda p: (p.nodes, p.workers)):
        try:
            place(point, nodes)
        except DoesNotFit:
            rooms = (room(node, point.device, point.cpus_per_worker, point.accelerator_type) for node in nodes)
            each = max(math.ceil(point.workers / point.nodes), *rooms)  # so that no two of them share a node
            gpus = each if point.device == "gpu" else 0
            return [
                ClusterNode("", "", math.ceil(each * point.cpus_per_worker), gpus, point.accelerator_type)
            ] * point.nodes
    return []
