"""Estimates each point's memory before it runs: to skip what cannot fit, and to choose the largest batch that can."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.analysis.words import size
from orchestrator.backends import BACKENDS
from orchestrator.errors import OrchestratorError
from orchestrator.spec.footprint import WOULD_NOT_FIT, Footprint, NoFootprint
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.spec.result import TrialResult
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.trials import trial_of
from orchestrator.trial.trial import Trial
from orchestrator.workloads import hf_source

HOPELESS = 1.1
"""A point whose estimate is over the limit by less than this is tried."""
BACK_OFF = 0.85
GPU_OVERHEAD_BYTES = 1_500_000_000  # CUDA's context, and the buffers of NCCL and cuBLAS


class Memory:
    def __init__(
        self,
        sweep: Sweep,
        nodes: Sequence[ClusterNode],
        run: Callable[[Point, tuple[Trial, ...]], TrialResult],
        say: Callable[[str], None],
    ) -> None:
        """`run` estimates trials in one process, which is set up as for the point."""
        self._sweep, self._nodes, self._run, self._say = sweep, nodes, run, say

    def applies(self, point: Point) -> bool:
        wanted = self._sweep.large or point.workload == "transformer"
        return wanted and not (self._sweep.script or point.obstacle) and BACKENDS[point.backend].framework == "torch"

    def limit_bytes(self, point: Point) -> int | None:
        if self._sweep.memory_per_worker:
            return self._sweep.memory_per_worker
        if point.device == "cpu":
            sharing = 1 if point.rehearsal else math.ceil(point.workers / point.nodes)
            sizes = [node.hardware.memory_bytes // sharing for node in self._nodes]
        else:
            alike = [node for node in self._nodes if point.accelerator_type in (None, node.accelerator_type)]
            sizes = [(node.hardware.gpu_memory_bytes or 0) - GPU_OVERHEAD_BYTES for node in alike]
        return min((each for each in sizes if each > 0), default=None)

    def fitted(self, points: Sequence[Point]) -> list[Point]:
        """With their footprints, their batch where it is `max`, and an obstacle where they cannot fit."""
        by_job = defaultdict(list)
        for point in filter(self.applies, points):
            by_job[point.workload, str(point.env)].append(point)
        found: dict[str, Point] = {}
        for own in by_job.values():
            estimates = self._estimates(own)
            found |= {point.id: self._with(point, estimate) for point, estimate in zip(own, estimates, strict=True)}
            for why in {each.why for each in estimates if isinstance(each, NoFootprint) and not each.impossible}:
                self._say(f"The memory of {own[0].workload} could not be estimated on fake tensors: {why}")
        return [found.get(point.id, point) for point in points]

    def at_batch(self, point: Point, batch: int) -> Point:
        """A point whose batch is `max`, at another."""
        if batch == point.batch_per_worker:
            return point
        [found] = self._estimates([replace(point, batch_per_worker=batch, max_batch=False)])
        return replace(point.changed(batch_per_worker=batch), footprint=found if isinstance(found, Footprint) else None)

    def _estimates(self, points: Sequence[Point]) -> list[Footprint | NoFootprint]:
        alone = replace(points[0], backend="torch-ddp", workers=1, nodes=1, tensor_parallel=1, options={})
        result = self._run(alone, tuple(map(self._trial, points)))
        if result.status == "failed" and hf_source(alone.workload):  # No trial of it would fare better.
            raise OrchestratorError(f"The job cannot run: {result.error}")
        return result.footprints or [NoFootprint((result.error or "").partition("\n")[0])] * len(points)

    def _trial(self, point: Point) -> Trial:
        in_a_node = {"shard_size": point.replicas // point.nodes} if point.options.get("sharding") == "hybrid" else {}
        trial = trial_of(self._sweep, point)
        return replace(trial, memory_bytes=self.limit_bytes(point), options=in_a_node | trial.options)

    def _with(self, point: Point, found: Footprint | NoFootprint) -> Point:
        limit = self.limit_bytes(point)
        if isinstance(found, NoFootprint):
            needed = f"batch_per_worker: max needs an estimate of memory: {found.why}" if point.max_batch else None
            return replace(point, obstacle=found.why if found.impossible else needed)
        point = replace(
            point.changed(batch_per_worker=found.batch_per_worker) if point.max_batch else point, footprint=found
        )
        if limit and found.peak_bytes > HOPELESS * limit:
            why = f"{WOULD_NOT_FIT}: it needs about {size(found.peak_bytes)}, and a worker has {size(limit)}."
            return replace(point, obstacle=why)
        if point.max_batch and not limit:
            return replace(point, obstacle="The device's memory is not known. Give memory_per_worker.")
        return point
