"""The actor through which trials reach the standing workers. Ray Train's own channel is a barrier polled every 2 s."""

import asyncio
from collections import defaultdict
from typing import Any

from orchestrator.node.combine import combine
from orchestrator.node.ranks import lay_out
from orchestrator.trial.trial import Outcome, R_co, Trial


class Coordinator:
    """On each node the first worker to join takes the orders; the others only hold their GPU and CPUs."""

    def __init__(self, workers: int) -> None:
        self._missing = workers
        self._placement_group: Any = None
        self._gpus: dict[str, list[str]] = {}
        self._orders: dict[str, asyncio.Queue[tuple[Any, ...]]] = defaultdict(asyncio.Queue)
        self._answers: dict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        self._complete, self._closed = asyncio.Event(), asyncio.Event()

    # For the workers.

    async def join(self, node_id: str, gpus: list[str], placement_group: Any) -> bool:
        self._placement_group = placement_group
        first = node_id not in self._gpus
        self._gpus[node_id] = sorted(self._gpus.get(node_id, []) + gpus, key=lambda gpu: (len(gpu), gpu))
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
        await self._complete.wait()
        return self._placement_group

    async def prepare(self, code: Any, trials: list[Trial[Any]]) -> None:
        await asyncio.gather(*(self._ask(node_id, "prepare", code, trials) for node_id in self._gpus))

    async def measure(self, trial: Trial[R_co]) -> R_co:
        ids = [share.node.id for share in trial.resources.placement.shares]
        asked = [
            self._ask(node_id, "allocate", trial, share.workers, self._gpus[node_id][: share.workers], len(ids) == 1)
            for node_id, share in zip(ids, trial.resources.placement.shares, strict=True)
        ]
        placed = lay_out(trial, await asyncio.gather(*asked))
        trainers = sum(not process.serves for processes in placed for process in processes)
        outcomes: list[Outcome] = []
        for done in asyncio.as_completed([self._ask(i, "run", each) for i, each in zip(ids, placed, strict=True)]):
            outcomes += await done
            statuses = [each.report.status for each in outcomes if not each.process.serves or not each.stopped]
            if len(statuses) >= trainers or set(statuses) - {"ok"}:
                for node_id in ids:  # Otherwise a rank whose peer has died would wait out the timeout.
                    self._orders[node_id].put_nowait(("call_off", "timeout" if "timeout" in statuses else "over"))
        return combine(trial, outcomes)

    async def close(self) -> None:
        self._closed.set()
        await asyncio.gather(*(self._ask(node_id, "close") for node_id in self._gpus))

    async def _ask(self, node_id: str, *order: Any) -> Any:
        self._orders[node_id].put_nowait(order)
        answer = await self._answers[node_id].get()
        if isinstance(answer, Exception):
            raise answer
        return answer
