"""What to change for each cause, and which of those changes the product can make and measure itself."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Any

from orchestrator.analysis.answers import MIN_EFFICIENCY, CurvePoint, is_efficient
from orchestrator.analysis.causes import explain
from orchestrator.analysis.curves import split
from orchestrator.analysis.losses import FLOOR
from orchestrator.analysis.scaling import judge
from orchestrator.backends import BACKENDS
from orchestrator.results.tables import Tables
from orchestrator.spec.point import Point
from orchestrator.workloads import WORKLOADS

_FOR_CAUSE = {
    "communication": (
        "accumulation", "larger_batch", "compression", "bucket_size", "fewer_nodes", "hybrid_sharding",
        "variable_placement", "more_servers",
    ),
    "input": ("loader_workers", "more_cpus", "prepare_data"),
    "contention": ("thread_limits", "more_cpus"),
    "straggler": ("balance_work",),
    "small_batch": ("larger_batch", "compiled_step"),
    "unexplained": ("compiled_step",),
    "validation": ("split_validation",),
    "checkpoint": ("background_checkpoint",),
    "loader_start": ("persistent_workers",),
    "repeated_data": ("shard_data",),
}  # fmt: skip
_IN_THE_CODE = {
    "no_sync": "Run all but the last micro-batch of a step inside model.no_sync(). The result is the same.",
    "fewer_collectives": "Join these collectives into one, or make them less often: each pays the link's latency.",
    "split_validation": "Split validation among the ranks with a DistributedSampler, or validate less often.",
    "background_checkpoint": "Save in the background, as torch.distributed.checkpoint.async_save does, or less often.",
    "persistent_workers": "Keep the loader's workers between epochs, with persistent_workers=True.",
    "shard_data": "Give each rank its own share of the data, with a DistributedSampler.",
}
_JOB_REFERENCE = re.compile(r"[\w-]+|(?!.*\.py\s).+\.py:\w+|[\w.]+:\w+")
_RETUNE = "The global batch grows, so the learning rate may need retuning, and a sample may teach less."


@dataclass(frozen=True)
class Remedy:
    name: str
    advice: str
    changes_optimisation: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The sweep keys that make it, such as `options.compression`. Empty if only the user can."""
    code_lines: tuple[str, ...] = ()
    """The same in the user's own training code."""

    @property
    def applicable(self) -> bool:
        return bool(self.settings)

    @property
    def sweep_lines(self) -> tuple[str, ...]:
        lines = []
        for key, value in self.settings.items():
            group, dot, name = key.partition(".")
            text = json.dumps(value) if group == "env" else value
            lines.append(f"{group}: {{{name}: {text}}}" if dot else f"{key}: {text}")
        return tuple(lines)

    @property
    def flags(self) -> str | None:
        return " ".join(f"--set {shlex.quote(f'{key}={value}')}" for key, value in self.settings.items()) or None

    def apply(self, point: Point) -> Point:
        """The point that a sweep with `settings` has in place of `point`."""
        if not self.applicable:
            raise ValueError(f"{self.name} is a change to the user's code: it cannot be applied to a point.")
        changes: dict[str, Any] = {}
        for key, value in self.settings.items():
            group, dot, name = key.partition(".")
            changes[group] = getattr(point, group) | {name: value} if dot else value
        return point.changed(**changes)


def remedies(point: Point, cause: str) -> list[Remedy]:
    """Those that fit the cause and the point's backend, the most promising first."""
    known = catalogue(point)
    return [known[name] for name in _FOR_CAUSE.get(cause, ()) if name in known]


def to_try(
    tables: Tables, points: Mapping[str, Point], min_efficiency: float = MIN_EFFICIENCY
) -> list[tuple[Point, list[Remedy]]]:
    """What to measure, on each curve that falls short: at its first poor count and its largest. `points` are by id."""
    rows = split(tables.trials)
    chosen = []
    for curve in explain(tables, rows, judge(tables.trials, rows, min_efficiency)):
        short = [found for found in curve.measured if _suspects(found)]
        poor = [found for found in short if not is_efficient(found.efficiency, min_efficiency)]
        for point_id, found in {found.point_id: found for found in poor[:1] + short[-1:]}.items():
            if point := points.get(point_id or ""):
                fitting = {r.name: r for cause in _suspects(found) for r in remedies(point, cause) if r.applicable}
                if fitting:
                    chosen.append((point, list(fitting.values())))
    return chosen


def catalogue(point: Point) -> dict[str, Remedy]:
    """Every remedy open to the point, whatever the cause. One that cannot reach a script has no `settings`."""
    if point.backend not in BACKENDS:
        return {}
    found = (
        *_of_batches(point),
        *_of_gradient_sync(point),
        *_of_resources(point),
        *starmap(Remedy, _IN_THE_CODE.items()),
    )
    return {r.name: r if _reaches(point, r) else replace(r, settings={}) for r in found}


def _suspects(point: CurvePoint) -> tuple[str, ...]:
    """With one repeat no cause is named, but a remedy for the largest loss can still be measured."""
    if point.cause is None and point.lost_s:
        largest = max(point.lost_s, key=point.lost_s.__getitem__)
        return (largest,) if point.lost_s[largest] > FLOOR * (point.step_time_s or 0) else ()
    return point.causes


def _reaches(point: Point, remedy: Remedy) -> bool:
    if _JOB_REFERENCE.fullmatch(point.workload):
        return True
    used = {name.removeprefix("params.") for name in re.findall(r"\{([\w.-]+)\}", point.workload)}
    if remedy.name == "accumulation":  # Given only a larger global batch, a script would not accumulate.
        return "grad_accumulation" in used
    if remedy.name == "larger_batch":
        return "batch_per_worker" in used or ("global_batch" in used and not point.auto_accumulation)
    if remedy.name == "loader_workers":
        return "loader_workers" in used
    return not any(key.startswith("options.") for key in remedy.settings)


def _of_batches(point: Point) -> Iterator[Remedy]:
    torch, steps = BACKENDS[point.backend].framework == "torch", point.grad_accumulation * 4
    own_loop = point.options.get("loop", "step") == "step"
    held = point.scaling == "strong" or point.auto_accumulation
    if own_loop:
        yield Remedy(
            "accumulation",
            f"Accumulate {steps} batches for each optimizer step, to sync gradients a quarter as often. {_RETUNE}",
            True,
            ({} if point.auto_accumulation else {"grad_accumulation": steps})
            | ({"global_batch": point.global_batch * 4} if held else {}),
            (
                f"last = (index + 1) % {steps} == 0  # step the optimizer only then",
                "model.set_requires_gradient_sync(last)"
                if point.backend == "torch-fsdp"
                else "with contextlib.nullcontext() if last else model.no_sync():",
                f"{'' if point.backend == 'torch-fsdp' else '    '}(compute_loss(model, batch) / {steps}).backward()",
            )
            if torch
            else (f"# In the step, average the gradients of {steps} batches, then call apply_gradients once.",),
        )
    else:
        advice = "Train with one compiled step, in place of Keras's own loop."
        yield Remedy("compiled_step", advice, False, {"options.loop": "step"}, ("@tf.function  # around strategy.run",))
    batch = point.batch_per_worker * 2
    if not batch:  # A script that keeps its own.
        yield Remedy("larger_batch", f"Double each worker's batch, if memory allows. {_RETUNE}", True)
        return
    yield Remedy(
        "larger_batch",
        f"Double each worker's batch, to {batch:,}, if memory allows. {_RETUNE}",
        True,
        ({"batch_per_worker": batch} if point.auto_accumulation or not held else {})
        | ({"global_batch": point.global_batch * 2} if held else {}),
        (f"DataLoader(dataset, batch_size={batch}, ...)",)
        if torch
        else (f"dataset.batch({batch} * strategy.num_replicas_in_sync)",),
    )


def _of_gradient_sync(point: Point) -> Iterator[Remedy]:
    has, options = BACKENDS[point.backend].options, point.options
    if "compression" in has and options.get("compression", "none") == "none":
        code = {
            "torch-ddp": (
                "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook",
                "model.register_comm_hook(None, fp16_compress_hook)",
            ),
            "torch-fsdp": ("fully_shard(model, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float16))",),
        }.get(point.backend, ("# Cast the gradients to tf.float16 before the all-reduce, and back after it.",))
        advice = "All-reduce gradients in 16 bits, which halves their bytes and rounds them."
        yield Remedy("compression", advice, True, {"options.compression": "fp16"}, code)
    if "bucket_mb" in has:
        bucket = 100 if (options.get("bucket_mb") or 25) < 100 else 25
        line = (
            f"DistributedDataParallel(model, bucket_cap_mb={bucket})"
            if point.backend == "torch-ddp"
            else f"tf.distribute.experimental.CommunicationOptions(bytes_per_pack={bucket} * 2**20)"
        )
        advice = (
            f"All-reduce in buckets of {bucket} MiB. Larger ones pay the latency less often; smaller ones start sooner."
        )
        yield Remedy("bucket_size", advice, False, {"options.bucket_mb": bucket}, (line,))
    if point.nodes > 1:
        advice = "Put the same workers on fewer nodes, if they fit, so that less crosses the network."
        yield Remedy("fewer_nodes", advice, False, {"nodes": point.nodes // 2})
    if "sharding" in has and 1 < point.nodes < point.workers and options.get("sharding") != "hybrid":
        advice = "Shard inside each node, so that weights are not gathered over the network. It takes more memory."
        yield Remedy("hybrid_sharding", advice, False, {"options.sharding": "hybrid"})
    if "variables" in has and point.device == "gpu":
        other = "cpu" if options.get("variables") == "gpu" else "gpu"
        advice = f"Keep the variables on the {other.upper()}. Which is faster depends on the links between the GPUs."
        yield Remedy("variable_placement", advice, False, {"options.variables": other})
    if "servers" in has:
        advice = "Spread the variables over twice the parameter servers."
        yield Remedy("more_servers", advice, False, {"options.servers": 2 * int(options.get("servers", 1))})


def _of_resources(point: Point) -> Iterator[Remedy]:
    torch = BACKENDS[point.backend].framework == "torch"
    defaults = WORKLOADS[point.workload].params if point.workload in WORKLOADS else {}
    now = (defaults | point.params).get("loader_workers")
    loaders = max(2, 2 * now) if isinstance(now, int) else 4
    yield Remedy(
        "loader_workers",
        f"Load batches ahead, {loaders} at a time for each worker.",
        False,
        {"params.loader_workers": loaders} if isinstance(now, int) else {},
        (f"DataLoader(dataset, num_workers={loaders}, persistent_workers=True, pin_memory={point.device == 'gpu'})",)
        if torch
        else (f"dataset.map(load, num_parallel_calls={loaders}).prefetch(tf.data.AUTOTUNE)",),
    )
    cpus = 2 * point.cpus_per_worker
    advice = f"Give each worker {cpus:g} CPU{'' if cpus == 1 else 's'}, if the nodes have them."
    yield Remedy("more_cpus", advice, False, {"cpus_per_worker": int(cpus) if cpus == int(cpus) else cpus})
    if str(point.env.get("OMP_NUM_THREADS", int(point.cpus_per_worker) or 1)) != "1":
        advice = "Limit each worker to one compute thread, so that their thread pools do not fight for the cores."
        yield Remedy("thread_limits", advice, False, {"env.OMP_NUM_THREADS": "1"})
    yield Remedy(
        "prepare_data",
        "Take away what the workers share or repeat: a lock, one disk, or decoding that could be done once beforehand.",
    )
    yield Remedy(
        "balance_work",
        "If one rank is always slow, look at its node, device and share of the data. If the slowest changes from step "
        "to step, batch samples of like length together.",
    )
