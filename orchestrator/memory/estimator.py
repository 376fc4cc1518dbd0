"""Estimates the memory and the FLOPs of many trials in one process, as rank 0 of a group that is not there."""

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils import flop_counter

from orchestrator import workloads
from orchestrator.backends import torch_layout
from orchestrator.frameworks.torch import private as torch_private
from orchestrator.frameworks.batches import map_arrays
from orchestrator.errors import OrchestratorError, Unsupported
from orchestrator.measure.job import load, session_class, setup_of
from orchestrator.memory.timeline import BATCH, Timeline
from orchestrator.node.child import Reporter
from orchestrator.spec.footprint import Footprint, NoFootprint
from orchestrator.trial.trial import Process, Trial

FEW_BLOCKS = 3  # The first and the last differ from the rest in what FSDP gathers beside them.
USABLE = 0.95
"""The largest batch leaves the rest of the memory for what the estimate misses."""
_SHAPE_MEMORY = ("shard_size", "activation_checkpointing", "compression")


def run(process: Process, reporter: Reporter) -> None:
    estimator = _Estimator(process)
    reporter.report.footprints = [estimator.footprint(trial) for trial in process.trial.layouts]
    reporter.report.status = "ok"
    reporter.save()


class _Estimator:
    def __init__(self, process: Process) -> None:
        self._process, self._build = process, load(process.trial)
        self._timelines: dict[str, Timeline] = {}
        self._flops: dict[str, float] = {}

    def footprint(self, trial: Trial) -> Footprint | NoFootprint:
        # Whatever does not bear on memory is made alike, so that such trials share one step.
        replicas = trial.workers // trial.tensor_parallel
        model = Trial(trial.workload, model_size=trial.model_size, params=trial.params, batch_per_worker=2)
        layout = replace(
            model,
            backend=trial.backend if replicas > 1 else "torch-ddp",
            workers=trial.tensor_parallel * (replicas if trial.backend == "torch-fsdp" else min(replicas, 2)),
            tensor_parallel=trial.tensor_parallel,
            precision=trial.precision,
            grad_accumulation=min(trial.grad_accumulation, 2),
            options={name: value for name, value in trial.options.items() if name in _SHAPE_MEMORY},
        )
        try:
            if (key := str(layout)) not in self._timelines:
                self._timelines[key] = self._timeline(layout)
            if str(model) not in self._flops:
                self._flops[str(model)] = self._flops_per_sample(model)
        except Unsupported as error:
            return NoFootprint(str(error), impossible=True)
        except OrchestratorError:
            raise
        except Exception as error:  # Fake tensors hold no values, which a job may ask for in any way.
            traceback.print_exc()
            return NoFootprint(traceback.format_exception_only(error)[-1].strip().splitlines()[0][:200])
        timeline, batch = self._timelines[key], trial.batch_per_worker
        if trial.max_batch and trial.memory_bytes:
            batch = timeline.largest_batch(USABLE * trial.memory_bytes)
        parts = timeline.parts(batch)
        peaks = {name: int(sizes.max()) for name, sizes in parts.items()}
        return Footprint(batch, int(sum(parts.values()).max()), peaks, self._flops[str(model)])  # type: ignore[union-attr]

    def _timeline(self, trial: Trial) -> Timeline:
        trial, copies = _shortened(trial)
        in_buckets = trial.backend == "torch-ddp" and trial.tensor_parallel == 1 and trial.workers > 1
        with self._faked(replace(trial, workers=1) if in_buckets else trial) as (session, batch):
            block = torch_layout.blocks(session.job)[1] if copies > 1 else None
            return Timeline(session, [batch] * trial.grad_accumulation, block, copies, in_buckets)

    def _flops_per_sample(self, trial: Trial) -> float:
        forward, backward = torch_private.cpu_attention()
        on_cpus = {
            forward: lambda *shapes, **_: flop_counter.sdpa_flop_count(*shapes[:3]),
            backward: lambda *shapes, **_: flop_counter.sdpa_backward_flop_count(*shapes[:4]),
        }

        def count(trial: Trial) -> float:
            counter = flop_counter.FlopCounterMode(display=False, custom_mapping=on_cpus)
            with self._faked(trial) as (session, batch), counter:
                session.plain(batch).backward()
            return float(counter.get_total_flops() / BATCH)

        trial, copies = _shortened(trial)
        few = count(trial)
        return few + (copies - 1) * (few - count(replace(trial, model_size=FEW_BLOCKS - 1))) if copies > 1 else few

    @contextlib.contextmanager
    def _faked(self, trial: Trial) -> Iterator[tuple[Any, Any]]:
        """A session that is ready to step, and a batch. The job is built for real, but for its weights."""
        with contextlib.ExitStack() as held:
            if trial.workers > 1:
                torch_private.join_imagined_group(trial.workers)
                held.callback(torch_private.leave_imagined_group)
            process = replace(self._process, trial=trial, world_size=trial.workers)
            session: Any = session_class(process)(setup_of(process))
            with torch_layout.weightless():
                session.build(self._build)
            [real] = session.keep([next(iter(session.data))])
            with torch_private.FakeTensorMode(allow_non_fake_inputs=True) as faking:
                batch, weights = map_arrays(_enlarged, real), torch_layout.Weights(session.job.model, session.device, 0)
                for module in session.job.model.modules():
                    weights.fill(module)
            session.prepare(batch)  # Meshes need real tensors.
            held.enter_context(faking)
            yield session, batch


def _enlarged(value: Any) -> Any:
    return torch.empty(BATCH, *value.shape[1:], dtype=value.dtype) if torch.is_tensor(value) and value.ndim else value


def _shortened(trial: Trial) -> tuple[Trial, int]:
    """A deep Transformers model is cut to a few blocks. Also gives how many the middle one then stands for."""
    if source := workloads.hf_source(trial.workload):
        from orchestrator.workloads.hf_job import read_config

        if (depth := read_config(source, trial.model_size).num_hidden_layers) > FEW_BLOCKS:
            return replace(trial, model_size=FEW_BLOCKS), depth - FEW_BLOCKS + 1
    return trial, 1
