"""The standing Ray Train worker group, which reserves and places what every trial of a sweep runs on."""

import contextlib
import secrets
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from orchestrator.engine.board import Board
from orchestrator.engine.threads import in_background
from orchestrator.engine.worker import stand_by
from orchestrator.sweep.placement import Reservation

NODE_ID = "ray.io/node-id"


def here() -> dict[str, str]:
    return {NODE_ID: ray.get_runtime_context().get_node_id()}


class LeanTrainer(DataParallelTrainer):
    """Without two helper actors that take seconds to start: the group has no datasets, and its nodes exist already.

    Only attributes are replaced, so under a Ray that names them otherwise this is the plain trainer.
    """

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        if policy := parts.get("scaling_policy"):
            for request in ("_send_resource_request", "_maybe_send_resource_request", "_cancel_resource_request"):
                setattr(policy, request, lambda: None)
        for callback in parts.get("callbacks", ()):
            if type(callback).__name__ == "DatasetsCallback":
                callback.before_init_train_context = lambda workers: {"dataset_shard_provider": [None] * len(workers)}
        return super()._initialize_and_run_controller(**parts)


class Group:
    def __init__(self, reservation: Reservation, scratch: Path) -> None:
        self.reservation = reservation
        seats = [{NODE_ID: node_id} for node_id, count in reservation.workers.items() for _ in range(count)]
        self.board = ray.remote(Board).options(num_cpus=0, label_selector=here()).remote(len(seats))
        # TorchTrainer's workers would each hold a CUDA context, and would serve only one framework.
        trainer = LeanTrainer(
            stand_by,
            train_loop_config={"board": self.board},
            scaling_config=ScalingConfig(
                num_workers=len(seats),
                use_gpu=reservation.gpu,
                resources_per_worker={"CPU": reservation.cpus_per_worker} | ({"GPU": 1} if reservation.gpu else {}),
                label_selector=seats,
            ),
            run_config=_run_config(scratch),
        )
        self.ended: Future[object] = in_background(trainer.fit)
        """Done before `close` only if the group was lost."""

    def close(self) -> None:
        if not self.ended.done():
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(self.board.close.remote(), timeout=5)
        ray.kill(self.board)


def _run_config(scratch: Path) -> RunConfig:
    return RunConfig(name=f"orchestrator-{secrets.token_hex(4)}", storage_path=str(scratch / "train"))
