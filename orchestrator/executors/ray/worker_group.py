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

from orchestrator.executors.ray import private
from orchestrator.executors.ray.address import NODE_ID
from orchestrator.executors.ray.coordinator import Coordinator
from orchestrator.executors.ray.worker import stand_by
from orchestrator.sweep.placement import Reservation
from orchestrator.threads import in_background


def here() -> dict[str, str]:
    """Return the label selector that pins an actor to this node."""
    return {NODE_ID: ray.get_runtime_context().get_node_id()}


def pinned(workers: Mapping[str, int], gpu: bool, cpus_per_worker: float) -> ScalingConfig:
    """Make a scaling config that puts the given number of workers on each node, by node id."""
    selectors = []
    for node_id, count in workers.items():
        selectors += [{NODE_ID: node_id} for _ in range(count)]
    resources = {"CPU": cpus_per_worker}
    if gpu:
        resources["GPU"] = 1
    return ScalingConfig(
        num_workers=len(selectors), use_gpu=gpu, resources_per_worker=resources, label_selector=selectors
    )


class WorkerGroup:
    """A Ray Train run whose workers train nothing themselves: they hold the reservation and await orders."""

    def __init__(self, reservation: Reservation, scratch: Path, on_private_ray: bool) -> None:
        self.reservation = reservation
        scaling = pinned(reservation.workers, reservation.gpu, reservation.cpus_per_worker)
        self.coordinator = (
            ray.remote(Coordinator).options(num_cpus=0, label_selector=here()).remote(scaling.num_workers)
        )
        # TorchTrainer's workers would each hold a CUDA context, and would serve only one framework.
        trainer = DataParallelTrainer(
            stand_by,
            train_loop_config={"coordinator": self.coordinator},
            scaling_config=scaling,
            run_config=RunConfig(name=f"orchestrator-{secrets.token_hex(4)}", storage_path=str(scratch / "train")),
        )
        private.without_helper_actors(trainer, on_private_ray)
        self.complete: Future[Any] = self.coordinator.until_complete.remote().future()
        """Done once every worker stands by, with their placement group."""
        self.ended: Future[object] = in_background(lambda: self._stand(trainer))
        """Done before `close` only if the group was lost."""

    def _stand(self, trainer: DataParallelTrainer) -> None:
        """Run the trainer until the group is closed or lost."""
        try:
            trainer.fit()
        finally:  # A controller that was killed leaves its reservation standing until the driver ends.
            if self.complete.done() and not self.complete.exception():
                ray.util.remove_placement_group(self.complete.result())

    def close(self) -> None:
        if not self.ended.done():
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(self.coordinator.close.remote(), timeout=5)
        ray.kill(self.coordinator)
