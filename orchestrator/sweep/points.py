"""The points that a sweep expands to on a given cluster."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from orchestrator import backends
from orchestrator.backends import BACKENDS
from orchestrator.errors import InputError
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.point import UNDECLARED, Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import fewest_nodes, room
from orchestrator.sweep.script_kind import detect
from orchestrator.workloads import built_in

DEFAULT_BATCH = 32
MOST_AUTO_CPU_WORKERS = 8

Device = Literal["cpu", "gpu"]


def expand(sweep: Sweep, nodes: Sequence[ClusterNode]) -> list[Point]:
    """Each point once, with a curve's together. One that cannot work has an `obstacle`; fitting is not checked."""
    points = {point.id: point for curve in _curves(sweep, nodes) for point in _along(curve, sweep, nodes)}
    return list(points.values())


def _curves(sweep: Sweep, nodes: Sequence[ClusterNode]) -> Iterator[Point]:
    """Each curve as its point on one worker, with the batch keys that it holds."""
    names = sweep.backend or (detect(sweep.script or "", sweep.base_dir).backend,)
    for workload, backend, device in itertools.product(
        sweep.workload or [sweep.script or ""], names, _devices(sweep, nodes)
    ):
        known = built_in(workload)
        options = {name: values for name, values in sweep.options.items() if name in BACKENDS[backend].options}
        default_batch = known.batch_per_worker if known else UNDECLARED if sweep.script else DEFAULT_BATCH
        for kind, ways, cpus, precision, size, batch, params, chosen, env in itertools.product(
            sweep.accelerator_type if sweep.accelerator_type and device == "gpu" else [None],
            sweep.tensor_parallel,
            sweep.cpus_per_worker,
            sweep.precision,
            sweep.model_size or [known.model_size if known else None],
            list(_batches(sweep, default_batch)),
            _combinations(sweep.params),
            _combinations(options),
            _combinations(sweep.env),
        ):
            yield Point(
                workload=workload,
                backend=backend,
                device=device,
                workers=1,
                nodes=1,
                model_size=size,
                precision=precision,
                accelerator_type=kind,
                cpus_per_worker=_auto_cpus(device, kind, nodes) if cpus == "auto" else float(cpus),
                params=params,
                options=chosen,
                env=env,
                tensor_parallel=ways,
                **batch,
            )


def _devices(sweep: Sweep, nodes: Sequence[ClusterNode]) -> list[Device]:
    has_gpus = any(node.gpus for node in nodes)
    if not has_gpus and (set(sweep.device) == {"gpu"} or (sweep.accelerator_type and "cpu" not in sweep.device)):
        raise InputError(
            "The sweep asks for GPUs, and this cluster has none. Join one that has with --address, "
            "or measure on CPUs: --set device=cpu."
        )
    kinds = sorted({node.accelerator_type for node in nodes if node.accelerator_type})
    if has_gpus and sweep.accelerator_type and set(sweep.accelerator_type).isdisjoint(kinds):
        raise InputError(
            f"accelerator_type: this cluster has no {' or '.join(sweep.accelerator_type)}. "
            f"It has {', '.join(kinds) or 'GPUs of no stated kind'}."
        )
    auto: Device = "gpu" if has_gpus else "cpu"
    return [auto if device == "auto" else device for device in sweep.device]


def _batches(sweep: Sweep, default: int) -> Iterator[dict[str, Any]]:
    for accumulation in sweep.grad_accumulation:
        if accumulation == "auto":
            for batch, total in itertools.product(sweep.batch_per_worker or [default], sweep.global_batch):
                yield {"scaling": "strong", "batch_per_worker": batch, "global_batch": total, "auto_accumulation": True}
            continue
        held = {"grad_accumulation": accumulation, "batch_per_worker": 0, "global_batch": 0}
        for batch in sweep.batch_per_worker or ([] if sweep.global_batch else [default]):
            largest = batch == "max"
            yield held | {"scaling": "weak", "batch_per_worker": 1 if largest else batch, "max_batch": largest}
        for total in sweep.global_batch:
            yield held | {"scaling": "strong", "global_batch": total}


def _combinations(group: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(group, values, strict=True)) for values in itertools.product(*group.values())]


def _auto_cpus(device: Device, kind: str | None, nodes: Sequence[ClusterNode]) -> float:
    shares = [n.cpus / n.gpus for n in nodes if n.gpus and n.cpus and kind in (None, n.accelerator_type)]
    if device == "cpu" or not shares:
        return 1.0
    return float(math.floor(min(shares))) or math.floor(min(shares) * 100) / 100


def _along(curve: Point, sweep: Sweep, nodes: Sequence[ClusterNode]) -> Iterator[Point]:
    rooms = [room(node, curve.device, curve.cpus_per_worker, curve.accelerator_type) for node in nodes]
    backend = BACKENDS[curve.backend]
    counts = sweep.workers if sweep.workers != "auto" else _auto_workers(curve, rooms)
    rooms = [each - each % curve.tensor_parallel for each in rooms]
    for workers in [count for count in counts if count >= curve.tensor_parallel] or counts[-1:]:
        servers = backend.servers(workers, curve.options) if curve.device == "cpu" else 0
        fewest = 1 if backend.one_process else min(workers, fewest_nodes(workers + servers, rooms))
        for count in (sweep.nodes or [fewest]) if workers > curve.tensor_parallel else [1]:
            point = curve.changed(workers=workers, nodes=count)
            yield replace(point, obstacle=_obstacle(point) or point.obstacle)


def _auto_workers(curve: Point, rooms: list[int]) -> list[int]:
    most = max(1, max(rooms, default=1) if BACKENDS[curve.backend].one_process else sum(rooms))
    if curve.device == "cpu":
        most = min(most, MOST_AUTO_CPU_WORKERS)
    return sorted({2**power for power in range(most.bit_length())} | {most})


def _obstacle(point: Point) -> str | None:
    if point.nodes > point.workers:
        return f"{point.workers} workers cannot be spread over {point.nodes} nodes."
    if point.nodes > point.replicas and not point.workers % point.tensor_parallel:
        return f"Tensor groups stay inside a node, so {point.replicas} of them cannot use {point.nodes} nodes."
    if point.max_batch and BACKENDS[point.backend].framework != "torch":
        return "batch_per_worker: max needs an estimate of memory, which only PyTorch jobs have."
    if point.precision == "tf32" and point.device == "cpu":
        return "precision tf32 needs GPUs."
    settings = {name: getattr(point, name) for name in ("workers", "nodes", "options", "tensor_parallel")}
    return backends.obstacle(point.backend, gpu=point.device == "gpu", **settings)
