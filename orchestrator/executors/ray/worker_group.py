"""The standing Ray Train worker group, which reserves and places what every trial of a sweep runs on."""

import contextlib
import secrets
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from orchestrator.executors.ray.address import NODE_ID
from orchestrator.executors.ray.coordinator import Board
from orchestrator.executors.ray.worker import stand_by
from orchestrator.sweep.placement import Reservation
from orchestrator.threads import in_background


def here() -> dict[str, str]:
    return {NODE_ID: ray.get_runtime_context().get_node_id()}


def pinned(workers: Mapping[str, int], gpu: bool, cpus_per_worker: float) -> ScalingConfig:
    """So many workers on each of these nodes."""
    seats = [{NODE_ID: node_id} for node_id, count in workers.items() for _ in range(count)]
    resources = {"CPU": cpus_per_worker} | ({"GPU": 1} if gpu else {})
    return ScalingConfig(num_workers=len(seats), use_gpu=gpu, resources_per_worker=resources, label_selector=seats)


class LeanTrainer(DataParallelTrainer):
    """Without Train's helper actors, which are slow to start, and then each wake 100 times a second.

    The group has no datasets, meets no barrier of Train's, finds its nodes there already, and gives them back itself.
    Only attributes are replaced, so under a Ray that names them otherwise this is the plain trainer.
    """

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        if policy := parts.get("scaling_policy"):
            for request in ("_send_resource_request", "_maybe_send_resource_request", "_cancel_resource_request"):
                setattr(policy, request, lambda: None)
        for callback in parts.get("callbacks", ()):
            if type(callback).__name__ == "DatasetsCallback":
                callback.before_init_train_context = lambda workers: {"dataset_shard_provider": [None] * len(workers)}
            elif type(callback).__name__ == "PlacementGroupCleanerCallback":
                callback.after_controller_start = lambda *_, **__: None
                callback.after_worker_group_start = _end_barrier
        return super()._initialize_and_run_controller(**parts)


def _end_barrier(worker_group: Any) -> None:
    with contextlib.suppress(AttributeError):
        ray.kill(worker_group.get_worker_group_state().sync_actor)


class Group:
    def __init__(self, reservation: Reservation, scratch: Path) -> None:
        self.reservation = reservation
        scaling = pinned(reservation.workers, reservation.gpu, reservation.cpus_per_worker)
        self.board = ray.remote(Board).options(num_cpus=0, label_selector=here()).remote(scaling.num_workers)
        # TorchTrainer's workers would each hold a CUDA context, and would serve only one framework.
        trainer = LeanTrainer(
            stand_by,
            train_loop_config={"board": self.board},
            scaling_config=scaling,
            run_config=_run_config(scratch),
        )
        self.complete: Future[Any] = self.board.until_complete.remote().future()
        """Done once every worker stands by, with their placement group."""
        self.ended: Future[object] = in_background(lambda: self._stand(trainer))
        """Done before `close` only if the group was lost."""

    def _stand(self, trainer: LeanTrainer) -> None:
        try:
            trainer.fit()
        finally:  # A controller that was killed leaves its reservation standing until the driver ends.
            if self.complete.done() and not self.complete.exception():
                ray.util.remove_placement_group(self.complete.result())

    def close(self) -> None:
        if not self.ended.done():
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(self.board.close.remote(), timeout=5)
        ray.kill(self.board)


def _run_config(scratch: Path) -> RunConfig:
    return RunConfig(name=f"orchestrator-{secrets.token_hex(4)}", storage_path=str(scratch / "train"))
