"""The points that a sweep expands to on a given cluster."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from orchestrator import backends
from orchestrator.backends import BACKENDS, framework_of
from orchestrator.errors import InputError
from orchestrator.spec.placement import ClusterNode, simulated_gpu_of
from orchestrator.spec.point import UNDECLARED, Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import fewest_nodes, room
from orchestrator.sweep.script_kind import detect
from orchestrator.workloads import built_in

DEFAULT_BATCH = 32
MOST_AUTO_CPU_WORKERS = 8

Device = Literal["cpu", "gpu"]


class _HeldBatch(NamedTuple):
    """The batch settings that stay fixed along a curve. `Point.changed` computes the one that varies with workers."""

    scaling: Literal["weak", "strong"]
    batch_per_worker: int = 0
    global_batch: int = 0
    grad_accumulation: int = 1
    auto_accumulation: bool = False
    max_batch: bool = False


def expand(sweep: Sweep, nodes: Sequence[ClusterNode]) -> list[Point]:
    """List the sweep's points without duplicates, curve by curve.

    A point that cannot work has an `obstacle`. Whether the cluster has room for a point is not checked here.
    """
    workloads = sweep.workload or [sweep.script or ""]
    backend_names = sweep.backend or [detect(sweep.script or "", sweep.base_dir).backend]
    points = {}
    for workload, backend, device in itertools.product(workloads, backend_names, _devices(sweep, nodes)):
        for curve in _curves(sweep, nodes, workload, backend, device):
            for point in _points_of_curve(curve, sweep, nodes):
                points[point.id] = point
    return list(points.values())


def _curves(sweep: Sweep, nodes: Sequence[ClusterNode], workload: str, backend: str, device: Device) -> Iterator[Point]:
    """Yield a one-worker point for each combination of the swept settings other than `workers` and `nodes`."""
    defaults = built_in(workload)
    default_size = defaults.model_size if defaults else None
    accelerator_types = sweep.accelerator_type if device == "gpu" else ()
    swept_options = {name: values for name, values in sweep.options.items() if name in BACKENDS[backend].options}
    can_be_large = not sweep.script and framework_of(backend).can_estimate_memory
    launcher_threads = _leaves_threads_to_launcher(sweep)

    combinations = itertools.product(
        accelerator_types or [None],
        sweep.tensor_parallel,
        sweep.cpus_per_worker,
        sweep.precision,
        sweep.model_size or [default_size],
        _held_batches(sweep, workload),
        _combinations(sweep.params),
        _combinations(swept_options),
        _combinations(sweep.env),
    )
    for accelerator_type, tensor_parallel, cpus, precision, size, batch, params, options, env in combinations:
        if cpus == "auto":
            cpus = _auto_cpus(device, accelerator_type, nodes)
        yield Point(
            workload=workload,
            backend=backend,
            device=device,
            workers=1,
            nodes=1,
            model_size=size,
            precision=precision,
            accelerator_type=accelerator_type,
            gpu_type=simulated_gpu_of(nodes) if device == "gpu" else None,
            cpus_per_worker=float(cpus),
            launcher_threads=launcher_threads,
            params=params,
            options=_implied_options(sweep, backend, device, precision) | options,
            env=env,
            tensor_parallel=tensor_parallel,
            large=sweep.large and can_be_large,
            **batch._asdict(),
        )


def _leaves_threads_to_launcher(sweep: Sweep) -> bool:
    """Return whether a worker's threads are those of the user's own run, and not one for each of its CPUs.

    A job has no run of the user's own, and Ray Train goes by the CPUs itself.
    """
    if not sweep.script or sweep.cpus_per_worker != ("auto",):
        return False
    return not detect(sweep.script, sweep.base_dir).own_trainer


def _implied_options(sweep: Sweep, backend: str, device: Device, precision: str) -> dict[str, Any]:
    """Return the options that keep a job's comparison of frameworks, or of TF32 with other precisions, fair.

    On GPUs the two frameworks have different defaults, and both use some TF32 for fp32. These options go into the
    point like any other, so its trials are never pooled with those that ran with the framework's defaults.
    """
    if sweep.script or device != "gpu":
        return {}
    frameworks = {BACKENDS[name].framework for name in sweep.backend}
    compares_frameworks = len(frameworks) > 1
    compares_tf32 = "tf32" in sweep.precision

    options: dict[str, Any] = {}
    if precision != "tf32" and (compares_frameworks or compares_tf32):
        options["tf32"] = False
    if compares_frameworks:
        options["compile"] = False
        if "cudnn_benchmark" in BACKENDS[backend].options:
            options["cudnn_benchmark"] = True
        if backend == "tf-multiworker":
            options["collective"] = "nccl"
    return options


def check_gpus_are_readable(sweep: Sweep, nodes: Sequence[ClusterNode]) -> None:
    """Refuse a sweep that would otherwise fall back to CPUs, or be placed on GPUs that cannot be read."""
    if set(sweep.device) == {"cpu"}:
        return
    has_gpus = any(node.gpus for node in nodes)
    for node in nodes:
        if node.hardware.gpu_error and (node.gpus or not has_gpus):
            raise InputError(
                f"The GPUs of {node.hardware.hostname or node.address} cannot be read: "
                f"{node.hardware.gpu_error.rstrip('.')}. `orchestrator doctor` checks them; a driver that was just "
                "upgraded needs a reboot. To measure on CPUs instead: --set device=cpu."
            )


def _devices(sweep: Sweep, nodes: Sequence[ClusterNode]) -> list[Device]:
    """Resolve `device: auto`, and refuse a sweep that asks only for GPUs that the cluster lacks."""
    check_gpus_are_readable(sweep, nodes)
    has_gpus = any(node.gpus for node in nodes)
    needs_gpus = set(sweep.device) == {"gpu"} or (sweep.accelerator_type and "cpu" not in sweep.device)
    if needs_gpus and not has_gpus:
        raise InputError(
            "The sweep asks for GPUs, and this cluster has none. Join one that has with --address, "
            "or measure on CPUs: --set device=cpu."
        )
    available = {node.accelerator_type for node in nodes if node.accelerator_type}
    if has_gpus and sweep.accelerator_type and available.isdisjoint(sweep.accelerator_type):
        raise InputError(
            f"accelerator_type: this cluster has no {' or '.join(sweep.accelerator_type)}. "
            f"It has {', '.join(sorted(available)) or 'GPUs of no stated kind'}."
        )
    auto: Device = "gpu" if has_gpus else "cpu"
    return [auto if device == "auto" else device for device in sweep.device]


def _held_batches(sweep: Sweep, workload: str) -> Iterator[_HeldBatch]:
    """Yield each curve's batch settings: weak scaling for each `batch_per_worker`, strong for each `global_batch`."""
    per_worker = sweep.batch_per_worker
    if not per_worker and not sweep.global_batch:
        per_worker = (_default_batch(sweep, workload),)
    for accumulation in sweep.grad_accumulation:
        if accumulation == "auto":
            for batch, total in itertools.product(per_worker, sweep.global_batch):
                yield _HeldBatch("strong", int(batch), total, auto_accumulation=True)
            continue
        for batch in per_worker:
            if batch == "max":  # The memory planner finds the batch later.
                yield _HeldBatch("weak", batch_per_worker=1, grad_accumulation=accumulation, max_batch=True)
            else:
                yield _HeldBatch("weak", batch_per_worker=batch, grad_accumulation=accumulation)
        for total in sweep.global_batch:
            yield _HeldBatch("strong", global_batch=total, grad_accumulation=accumulation)


def _default_batch(sweep: Sweep, workload: str) -> int:
    defaults = built_in(workload)
    if defaults:
        return defaults.batch_per_worker
    return UNDECLARED if sweep.script else DEFAULT_BATCH


def _combinations(group: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """List every way to pick one value for each name."""
    return [dict(zip(group, values, strict=True)) for values in itertools.product(*group.values())]


def _auto_cpus(device: Device, accelerator_type: str | None, nodes: Sequence[ClusterNode]) -> float:
    """Return a worker's default CPUs: 1 on CPUs, and on GPUs the fewest cores per GPU of any suitable node."""
    suitable = [node for node in nodes if node.gpus and node.cpus and accelerator_type in (None, node.accelerator_type)]
    if device == "cpu" or not suitable:
        return 1.0
    cpus_per_gpu = min(node.cpus / node.gpus for node in suitable)
    if cpus_per_gpu >= 1:
        return math.floor(cpus_per_gpu)
    return math.floor(cpus_per_gpu * 100) / 100


def _points_of_curve(curve: Point, sweep: Sweep, nodes: Sequence[ClusterNode]) -> Iterator[Point]:
    """Yield the curve's point at each count of workers and of nodes."""
    rooms = [room(node, curve.device, curve.cpus_per_worker, curve.accelerator_type) for node in nodes]
    asked = _auto_workers(curve, rooms) if sweep.workers == "auto" else sweep.workers
    # If no count fills one tensor group, the largest is kept, so that its obstacle tells the user why.
    counts = [workers for workers in asked if workers >= curve.tensor_parallel] or asked[-1:]
    for workers in counts:
        if workers <= curve.tensor_parallel:
            node_counts: Sequence[int] = [1]
        else:
            node_counts = sweep.nodes or [_default_node_count(curve, workers, rooms)]
        for node_count in node_counts:
            point = curve.changed(workers=workers, nodes=node_count)
            yield replace(point, obstacle=_obstacle(point) or point.obstacle)


def _default_node_count(curve: Point, workers: int, rooms: list[int]) -> int:
    """Return the fewest nodes that hold the workers in whole tensor groups, and any parameter servers."""
    backend = BACKENDS[curve.backend]
    if backend.one_process:
        return 1
    processes = workers
    if curve.device == "cpu":
        processes += backend.servers(workers, curve.options)
    usable_rooms = [capacity - capacity % curve.tensor_parallel for capacity in rooms]
    return min(workers, fewest_nodes(processes, usable_rooms))


def _auto_workers(curve: Point, rooms: list[int]) -> list[int]:
    """Return the counts of `workers: auto`: the powers of two that fit, and the largest count that fits."""
    most = max(rooms, default=1) if BACKENDS[curve.backend].one_process else sum(rooms)
    most = max(1, most)
    if curve.device == "cpu":
        most = min(most, MOST_AUTO_CPU_WORKERS)
    powers_of_two = {2**power for power in range(most.bit_length())}
    return sorted(powers_of_two | {most})


def _obstacle(point: Point) -> str | None:
    """Say why the point cannot work on any cluster, if its settings show that."""
    if point.nodes > point.workers:
        return f"{point.workers} workers cannot be spread over {point.nodes} nodes."
    if point.nodes > point.replicas and point.workers % point.tensor_parallel == 0:
        return f"Tensor groups stay inside a node, so {point.replicas} of them cannot use {point.nodes} nodes."
    if point.max_batch and not framework_of(point.backend).can_estimate_memory:
        return "batch_per_worker: max needs an estimate of memory, which only PyTorch jobs have."
    if point.precision == "tf32" and point.device == "cpu":
        return "precision tf32 needs GPUs."
    return backends.obstacle(
        point.backend,
        gpu=point.device == "gpu",
        workers=point.workers,
        nodes=point.nodes,
        options=point.options,
        tensor_parallel=point.tensor_parallel,
    )
