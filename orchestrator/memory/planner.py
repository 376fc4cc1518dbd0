"""Estimates each point's memory before it runs: to skip what cannot fit, and to choose the largest batch that can."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from orchestrator.backends import framework_of
from orchestrator.errors import OrchestratorError
from orchestrator.memory.task import MemoryResult, MemoryTask, SizedJob
from orchestrator.quantities import size
from orchestrator.simulated_gpu.gpus import GPUS, OVERHEAD_BYTES
from orchestrator.spec.footprint import WOULD_NOT_FIT, Footprint, NoFootprint
from orchestrator.spec.note import Note
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.trials import job_at
from orchestrator.workloads import hf_source

HOPELESS = 1.1
"""A point whose estimate is over the limit by less than this is tried."""
BACK_OFF = 0.85


class MemoryPlanner:
    """Fits a sweep's points to the memory of its nodes."""

    def __init__(
        self,
        sweep: Sweep,
        nodes: Sequence[ClusterNode],
        run: Callable[[Point, MemoryTask], MemoryResult],
        say: Callable[[Note], None],
        dry_run: bool = False,
    ) -> None:
        """Take `run`, which carries out a `MemoryTask` in one process with a point's settings."""
        self._sweep = sweep
        self._nodes = nodes
        self._run = run
        self._say = say
        self._dry_run = dry_run

    def applies(self, point: Point) -> bool:
        """Return whether the point is a PyTorch job for which memory is likely to matter."""
        if point.priced_gpu and not (point.max_batch or self._dry_run):  # Its trial asks the allocator itself.
            return False
        wanted = self._sweep.large or point.workload == "transformer"
        return wanted and not (self._sweep.script or point.obstacle) and framework_of(point.backend).can_estimate_memory

    def limit_bytes(self, point: Point) -> int | None:
        """Return the memory that a worker has on the smallest node that the point could get, if it is known."""
        if self._sweep.memory_per_worker:
            return self._sweep.memory_per_worker
        if point.priced_gpu:
            return GPUS[point.priced_gpu].memory_mib * 2**20 - OVERHEAD_BYTES
        if point.device == "cpu":
            sharing = 1 if point.rehearsal else math.ceil(point.workers / point.nodes)
            sizes = [node.hardware.memory_bytes // sharing for node in self._nodes]
        else:
            alike = [node for node in self._nodes if point.accelerator_type in (None, node.accelerator_type)]
            sizes = [(node.hardware.gpu_memory_bytes or 0) - OVERHEAD_BYTES for node in alike]
        return min((size_bytes for size_bytes in sizes if size_bytes > 0), default=None)

    def fitted(self, points: Sequence[Point]) -> list[Point]:
        """Return the points with memory estimates, any `max` batch resolved, and an obstacle if they cannot fit."""
        by_job = defaultdict(list)
        for point in filter(self.applies, points):
            by_job[point.workload, str(point.env), point.device, point.accelerator_type].append(point)
        fitted: dict[str, Point] = {}
        for alike in by_job.values():
            reasons = set()
            for point, estimate in zip(alike, self._estimates(alike), strict=True):
                fitted[point.id] = self._fitted(point, estimate)
                if isinstance(estimate, NoFootprint) and not estimate.impossible:
                    reasons.add(estimate.why)
            for why in reasons:
                self._say(Note("progress.memory_not_estimated", workload=alike[0].workload, why=why))
        return [fitted.get(point.id, point) for point in points]

    def at_batch(self, point: Point, batch: int) -> Point:
        """Return a copy of a `max`-batch point with this batch size, and the memory estimate for it."""
        if batch == point.batch_per_worker:
            return point
        [estimate] = self._estimates([replace(point, batch_per_worker=batch, max_batch=False)])
        footprint = estimate if isinstance(estimate, Footprint) else None
        return replace(point.changed(batch_per_worker=batch), footprint=footprint)

    def _estimates(self, points: Sequence[Point]) -> list[Footprint | NoFootprint]:
        """Estimate points of one job and kind of device, all in one process."""
        alone = replace(points[0], backend="torch-ddp", workers=1, nodes=1, tensor_parallel=1, options={})
        result = self._run(alone, MemoryTask(tuple(map(self._configuration, points))))
        if result.status == "failed" and hf_source(alone.workload):  # No trial of it would fare better.
            raise OrchestratorError(f"The job cannot run: {result.error}")
        if result.status != "ok":
            return [NoFootprint((result.error or "").partition("\n")[0])] * len(points)
        return result.footprints

    def _configuration(self, point: Point) -> SizedJob:
        job = job_at(self._sweep, point)
        if job.options.get("sharding") == "hybrid":  # The estimate has no nodes to shard inside.
            job = replace(job, options={"shard_size": point.replicas // point.nodes} | job.options)
        fill_bytes = self.limit_bytes(point) if point.max_batch else None
        capability = GPUS[point.priced_gpu].capability if point.priced_gpu else None
        return SizedJob(job, point.workers, fill_bytes, on_gpu=point.device == "gpu", capability=capability)

    def _fitted(self, point: Point, estimate: Footprint | NoFootprint) -> Point:
        if isinstance(estimate, NoFootprint):
            if estimate.impossible:
                return replace(point, obstacle=estimate.why)
            if point.max_batch:
                return replace(point, obstacle=f"batch_per_worker: max needs an estimate of memory: {estimate.why}")
            return point
        limit = self.limit_bytes(point)
        if point.max_batch:
            point = point.changed(batch_per_worker=estimate.batch_per_worker)
        point = replace(point, footprint=estimate)
        if limit and estimate.peak_bytes > HOPELESS * limit:
            why = f"{WOULD_NOT_FIT}: it needs about {size(estimate.peak_bytes)}, and a worker has {size(limit)}."
            return replace(point, obstacle=why)
        if point.max_batch and not limit:
            return replace(point, obstacle="The device's memory is not known. Give memory_per_worker.")
        return point
