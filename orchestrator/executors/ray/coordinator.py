"""The actor that passes trials to the workers of `WorkerGroup`. Ray Train's own channel is polled only every 2 s."""

import asyncio
from collections import defaultdict
from typing import Any

from orchestrator.node.combine import combine
from orchestrator.node.ranks import lay_out
from orchestrator.trial.trial import Outcome, R_co, Trial


class Coordinator:
    """Passes orders to the standing workers, and their answers back.

    On each node the first worker to join takes the orders; the others only hold their GPU and CPUs.
    """

    def __init__(self, workers: int) -> None:
        self._missing = workers
        self._placement_group: Any = None
        self._gpus: dict[str, list[str]] = {}
        self._orders: dict[str, asyncio.Queue[tuple[Any, ...]]] = defaultdict(asyncio.Queue)
        self._answers: dict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        self._complete = asyncio.Event()
        self._closed = asyncio.Event()

    # For the workers.

    async def join(self, node_id: str, gpus: list[str], placement_group: Any) -> bool:
        """Register a worker, and return whether it is the one that takes its node's orders."""
        self._placement_group = placement_group
        first = node_id not in self._gpus
        node_gpus = self._gpus.setdefault(node_id, [])
        node_gpus += gpus
        node_gpus.sort(key=lambda gpu: (len(gpu), gpu))  # The ids are text, and 10 comes after 9.
        self._missing -= 1
        if not self._missing:
            self._complete.set()
        return first

    async def next_order(self, node_id: str) -> tuple[Any, ...]:
        return await self._orders[node_id].get()

    async def answer(self, node_id: str, value: Any) -> None:
        self._answers[node_id].put_nowait(value)

    async def until_closed(self) -> None:
        await self._closed.wait()

    # For the driver and its Tune trials.

    async def until_complete(self) -> Any:
        """Wait until every worker has joined, and return their placement group."""
        await self._complete.wait()
        return self._placement_group

    async def prepare(self, code: Any, trials: list[Trial[Any]]) -> None:
        preparing = [self._ask(node_id, "prepare", code, trials, gpus) for node_id, gpus in self._gpus.items()]
        await asyncio.gather(*preparing)

    async def measure(self, trial: Trial[R_co]) -> R_co:
        """Run a trial: allocate ports and GPUs on its nodes, start its processes there, and combine their outcomes."""
        workers_by_node = {share.node.id: share.workers for share in trial.resources.placement.shares}
        on_one_node = len(workers_by_node) == 1
        allocating = []
        for node_id, workers in workers_by_node.items():
            gpus = self._gpus[node_id][:workers]
            allocating.append(self._ask(node_id, "allocate", trial, workers, gpus, on_one_node))
        processes_by_node = lay_out(trial, await asyncio.gather(*allocating))

        running = []
        trainers = 0
        for node_id, processes in zip(workers_by_node, processes_by_node, strict=True):
            running.append(self._ask(node_id, "run", processes))
            trainers += sum(not process.serves for process in processes)

        outcomes: list[Outcome] = []
        for node_done in asyncio.as_completed(running):
            outcomes += await node_done
            reason = _reason_to_call_off(outcomes, trainers)
            if reason:  # Otherwise a rank whose peer has died would wait out the timeout.
                for node_id in workers_by_node:
                    self._orders[node_id].put_nowait(("call_off", reason))
        return combine(trial, outcomes)

    async def close(self) -> None:
        self._closed.set()
        await asyncio.gather(*(self._ask(node_id, "close") for node_id in self._gpus))

    async def _ask(self, node_id: str, *order: Any) -> Any:
        """Give a node an order, as a name and its arguments, and return its answer or raise its exception."""
        self._orders[node_id].put_nowait(order)
        answer = await self._answers[node_id].get()
        if isinstance(answer, Exception):
            raise answer
        return answer


def _reason_to_call_off(outcomes: list[Outcome], trainers: int) -> str | None:
    """Return `timeout` or `over` once a process has failed or every trainer has ended, and None until then."""
    # A parameter server that we stopped has not failed.
    statuses = [outcome.report.status for outcome in outcomes if not (outcome.process.serves and outcome.stopped)]
    if "timeout" in statuses:
        return "timeout"
    if len(statuses) >= trainers or any(status != "ok" for status in statuses):
        return "over"
    return None
