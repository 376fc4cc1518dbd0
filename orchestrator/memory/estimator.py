"""Estimates the memory and FLOPs of many configurations in one process, as rank 0 of a fake process group."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils import flop_counter

from orchestrator import workloads
from orchestrator.accelerators import ACCELERATOR
from orchestrator.backends import torch_layout
from orchestrator.errors import OrchestratorError, Unsupported
from orchestrator.frameworks.batches import map_arrays
from orchestrator.frameworks.torch import private as torch_private
from orchestrator.frameworks.torch.devices import DEVICE_TYPE, has_tf32
from orchestrator.frameworks.torch.gpu_kernels import as_on_gpu
from orchestrator.memory.task import SizedJob
from orchestrator.memory.timeline import BATCH, MemoryTimeline
from orchestrator.spec.footprint import Footprint, NoFootprint
from orchestrator.trial.resources import Resources
from orchestrator.trial.sessions import job_of, load, open_session
from orchestrator.trial.target import Job
from orchestrator.trial.trial import Process

FEW_BLOCKS = 3  # The first and the last differ from the rest in what FSDP gathers beside them.
USABLE = 0.95
"""The largest batch leaves the rest of the memory for what the estimate misses."""
_SHAPE_MEMORY = ("shard_size", "activation_checkpointing", "compression")


class Estimator:
    """Runs one step of a job's own session on fake tensors, for each way to lay the job out."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._build = load(job_of(process))
        self._timelines: dict[str, MemoryTimeline] = {}
        self._flops: dict[str, float | None] = {}

    def footprint(self, configuration: SizedJob) -> Footprint | NoFootprint:
        """Estimate one worker's memory, or say why that cannot be done."""
        job = configuration.job
        model = Job(workload=job.workload, model_size=job.model_size, params=job.params, batch_per_worker=2)
        simplest = _simplest_alike(configuration, model)
        try:
            if str(simplest) not in self._timelines:
                self._timelines[str(simplest)] = self._timeline(simplest)
        except Unsupported as error:
            return NoFootprint(str(error), impossible=True)
        except OrchestratorError:
            raise
        except Exception as error:  # Fake tensors hold no values, which a job may ask for in any way.
            traceback.print_exc()
            return NoFootprint(traceback.format_exception_only(error)[-1].strip().splitlines()[0][:200])

        timeline = self._timelines[str(simplest)]
        batch = job.batch_per_worker
        if configuration.fill_bytes:
            batch = timeline.largest_batch(USABLE * configuration.fill_bytes)
        parts = timeline.parts(batch)
        peaks = {name: int(sizes.max()) for name, sizes in parts.items()}
        return Footprint(batch, int(sum(parts.values()).max()), peaks, self._flops_if_countable(model))  # type: ignore[union-attr]

    def _timeline(self, configuration: SizedJob) -> MemoryTimeline:
        """Record one step. DDP cannot run on fake tensors, so it is one worker's step with DDP's buckets added."""
        job, copies = _shortened(configuration.job)
        workers = configuration.workers
        kernels = as_on_gpu(self._has_flash(configuration)) if configuration.on_gpu else contextlib.nullcontext()
        in_buckets = job.backend == "torch-ddp" and job.tensor_parallel == 1 and workers > 1
        with self._faked(job, 1 if in_buckets else workers) as (session, batch), kernels:
            block = torch_layout.blocks(session.job)[1] if copies > 1 else None
            return MemoryTimeline(session, [batch] * job.grad_accumulation, block, copies, in_buckets)

    def _has_flash(self, configuration: SizedJob) -> bool:
        """Return whether the GPU has flash attention, which came with TF32. With no GPU to ask, assume a recent one."""
        if configuration.capability:
            return configuration.capability >= ACCELERATOR.first_with_tf32
        return not self._process.trial.resources.on_gpu or has_tf32(DEVICE_TYPE)

    def _flops_if_countable(self, model: Job) -> float | None:
        """Count a model's FLOPs once. If that fails only MFU is lost, and the estimate of memory stands."""
        if str(model) not in self._flops:
            try:
                self._flops[str(model)] = self._flops_per_sample(model)
            except Exception:  # Torch's formulas refuse some shapes.
                traceback.print_exc()
                self._flops[str(model)] = None
        return self._flops[str(model)]

    def _flops_per_sample(self, job: Job) -> float:
        """Return the FLOPs of a forward and backward pass for one sample. A deep model's come from a few blocks."""
        forward, backward = torch_private.cpu_attention()
        on_cpus = {
            forward: lambda *shapes, **_: flop_counter.sdpa_flop_count(*_ungrouped(shapes[:3])),
            backward: lambda *shapes, **_: flop_counter.sdpa_backward_flop_count(*_ungrouped(shapes[:4])),
        }

        def count(job: Job) -> float:
            counter = flop_counter.FlopCounterMode(display=False, custom_mapping=on_cpus)
            with self._faked(job, 1) as (session, batch), counter:
                session.plain(batch).backward()
            return float(counter.get_total_flops() / BATCH)

        job, copies = _shortened(job)
        flops = count(job)
        if copies > 1:
            one_block = flops - count(replace(job, model_size=FEW_BLOCKS - 1))
            flops += (copies - 1) * one_block
        return flops

    @contextlib.contextmanager
    def _faked(self, job: Job, workers: int) -> Iterator[tuple[Any, Any]]:
        """Yield a session that is ready to step, and a batch. The weights and the batch are fake tensors."""
        with contextlib.ExitStack() as held:
            if workers > 1:
                torch_private.join_imagined_group(workers)
                held.callback(torch_private.leave_imagined_group)
            trial = replace(self._process.trial, target=job, resources=Resources(workers=workers))
            session: Any = open_session(replace(self._process, trial=trial, world_size=workers))
            with torch_layout.weightless():
                session.build(self._build)
            [real] = session.keep([next(iter(session.data))])
            with torch_private.FakeTensorMode(allow_non_fake_inputs=True) as faking:
                batch = map_arrays(_enlarged, real)
                weights = torch_layout.Weights(session.job.model, session.device, 0)
                for module in session.job.model.modules():
                    weights.fill(module)
            session.prepare(batch)  # Meshes need real tensors.
            held.enter_context(faking)
            yield session, batch


def _simplest_alike(configuration: SizedJob, model: Job) -> SizedJob:
    """Return the simplest configuration with the same memory use, so that alike ones share one recorded step.

    `model` is the job with only its workload, size and params set.
    """
    job = configuration.job
    replicas = configuration.workers // job.tensor_parallel
    if job.backend != "torch-fsdp":  # Only sharding makes a third replica matter.
        replicas = min(replicas, 2)
    simplest = replace(
        model,
        backend=job.backend if replicas > 1 else "torch-ddp",
        tensor_parallel=job.tensor_parallel,
        precision=job.precision,
        grad_accumulation=min(job.grad_accumulation, 2),
        options={name: value for name, value in job.options.items() if name in _SHAPE_MEMORY},
    )
    return replace(configuration, job=simplest, workers=replicas * job.tensor_parallel, fill_bytes=None)


def _ungrouped(shapes: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """Give keys and values as many heads as the queries. The FLOPs are the same, and older formulas insist on it."""
    batch, heads = shapes[0][:2]
    return [(batch, heads, *shape[2:]) for shape in shapes]


def _enlarged(value: Any) -> Any:
    """Return an empty tensor like this one with `BATCH` rows, a size that marks what grows with the batch."""
    if torch.is_tensor(value) and value.ndim:
        return torch.empty(BATCH, *value.shape[1:], dtype=value.dtype)
    return value


def _shortened(job: Job) -> tuple[Job, int]:
    """Return the job with a deep Transformers model cut to three blocks, and how many the middle one stands for.

    Any other job is returned as it is, with 1.
    """
    source = workloads.hf_source(job.workload)
    if not source:
        return job, 1
    from orchestrator.workloads.hf_job import read_config  # It imports Transformers.

    depth = read_config(source, job.model_size).num_hidden_layers
    if depth <= FEW_BLOCKS:
        return job, 1
    return replace(job, model_size=FEW_BLOCKS), depth - FEW_BLOCKS + 1
