"""What a Ray Train worker of the standing group does. It imports no framework, so it holds no CUDA context."""

import contextlib
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

from orchestrator.executors import classified
from orchestrator.executors.ray.code import Code
from orchestrator.node.node import Node
from orchestrator.trial.trial import Trial


def stand_by(config: dict[str, Any]) -> None:
    """Run as a Ray Train worker until the group closes. The first on each node runs trials; the others only wait."""
    coordinator = config["coordinator"]
    node_id = ray.get_runtime_context().get_node_id()
    gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
    with contextlib.suppress(ray.exceptions.RayActorError):  # The coordinator goes when its driver does.
        takes_orders = ray.get(coordinator.join.remote(node_id, gpus, ray.util.get_current_placement_group()))
        if takes_orders:
            _take_orders(coordinator, node_id)
        else:
            ray.get(coordinator.until_closed.remote())


def _take_orders(coordinator: Any, node_id: str) -> None:
    """Carry out the coordinator's orders on a `Node`, until the order is to close."""
    node = Node(ray.util.get_node_ip_address())
    called_off: queue.SimpleQueue[str] = queue.SimpleQueue()

    def prepare(code: Code, trials: Sequence[Trial[Any]], gpus: Sequence[str]) -> None:
        node.gpus = gpus
        node.code_dir = code.folder_on(node_id, node.scratch.path)
        node.prepare(trials)

    def carry_out(action: Callable[..., Any], *arguments: Any) -> None:
        try:
            answer = action(*arguments)
        except Exception as error:
            answer = classified(error)
        ray.get(coordinator.answer.remote(node_id, answer))

    actions: dict[str, Callable[..., Any]] = {"prepare": prepare, "allocate": node.allocate}
    # Orders are carried out in another thread, so that this one still hears when a trial is called off.
    with contextlib.closing(node), ThreadPoolExecutor(1) as order_thread:
        try:
            while True:
                name, *arguments = ray.get(coordinator.next_order.remote(node_id))
                if name == "close":
                    break
                if name == "call_off":
                    called_off.put(*arguments)
                elif name == "run":
                    called_off = queue.SimpleQueue()  # A late call to end the last trial must not end this one.
                    order_thread.submit(carry_out, node.run, *arguments, called_off)
                else:
                    order_thread.submit(carry_out, actions[name], *arguments)
        finally:
            called_off.put("over")
    ray.get(coordinator.answer.remote(node_id, None))
