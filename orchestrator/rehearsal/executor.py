"""Trials of many workers on this machine's one device. The cluster is imagined, and only rank 0 runs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from orchestrator.errors import OrchestratorError, cannot_rehearse
from orchestrator.executors.local import LocalExecutor, this_machine
from orchestrator.rehearsal.waiting import Timed, with_waiting
from orchestrator.spec.note import Note
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.result import TimeResult
from orchestrator.trial.trial import R_co, Trial


class RehearsingExecutor(LocalExecutor):
    """Runs only rank 0 of each trial, on this machine, and presents a simulated cluster of its copies."""

    def __init__(self, nodes: int, workers_per_node: int, on_gpu: bool, cpus_per_worker: float | None) -> None:
        """Simulate `nodes` nodes. By default a worker has one CPU, or on GPUs this machine's cores per GPU."""
        super().__init__()
        here = this_machine()
        cpus = workers_per_node * (cpus_per_worker or (here.cpus / here.gpus if on_gpu else 1))
        first = replace(here, cpus=cpus, gpus=workers_per_node * on_gpu)
        self._nodes = [first, *(replace(first, id=f"{here.id} {n:07}", imagined=True) for n in range(1, nodes))]

    def __str__(self) -> str:
        return "one device of this machine, as rank 0"

    def nodes(self) -> list[ClusterNode]:
        return self._nodes

    def run(self, trial: Trial[R_co]) -> R_co:
        if trial.target.starts_own_workers:
            raise OrchestratorError(str(cannot_rehearse("A script that builds a Ray Train trainer")))
        result = super().run(trial)
        if result.status == "skipped" and result.cannot_rehearse:
            raise OrchestratorError(result.error)
        if isinstance(result, TimeResult):
            return _with_assumptions(with_waiting(result), tuple(_assumptions(trial)))
        return result


def _with_assumptions(result: Timed, assumes: tuple[Note, ...]) -> Timed:
    measured = result.measured and replace(result.measured, assumes=assumes)
    return replace(result, measured=measured, more=[_with_assumptions(each, assumes) for each in result.more])


def _assumptions(trial: Trial[Any]) -> Iterator[Note]:
    shares, links = trial.resources.placement.shares, trial.resources.rehearsal
    if trial.resources.device == "cpu":
        yield Note("trial.assumes_cpu")
    if links and len(shares) > 1:
        yield Note("trial.assumes_link_between_nodes", link=links.between.name)
    if links and shares[0].workers > 1:
        yield Note("trial.assumes_link_inside_nodes", link=links.inside.name)
    if trial.resources.workers > 1:
        yield Note("trial.assumes_alike_ranks")
        yield Note("trial.assumes_copied_values")
