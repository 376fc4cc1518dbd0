"""What the PyTorch backends share. With one worker it trains the plain model."""

import contextlib
import io
import os
import random
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from orchestrator.backends import torch_layout, torch_private  # noqa: F401
from orchestrator.backends.batches import map_arrays
from orchestrator.backends.queue_clock import QueueClock
from orchestrator.backends.session import (
    AMPERE,
    DEFAULT_LEARNING_RATE,
    WEIGHTS_SAMPLED,
    Clock,
    Session,
    Setup,
    not_a_job,
)
from orchestrator.backends.torch_keras import as_torch_job
from orchestrator.errors import Unsupported
from orchestrator.job import Context, KerasJob, TorchJob
from orchestrator.spec.report import Trained

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class CudaClock(QueueClock):
    def __init__(self, device: Any = None) -> None:
        """None is whichever device is current."""
        super().__init__()
        self._device = device

    def stamp(self, fetching: bool) -> Any:
        if not fetching:  # A prefetcher fetches on a stream of its own, which is idle while training goes on.
            self._stream = torch.cuda.current_stream(self._device)
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def elapsed_s(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1000

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._device)

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def peak_memory_bytes(self) -> int:
        return int(torch.cuda.max_memory_allocated(self._device))


class Objective(torch.nn.Module):
    """Wrappers go around this, so the user's `loss` gets the user's own model, attributes and all."""

    def __init__(self, job: TorchJob) -> None:
        super().__init__()
        self.model = job.model
        self._loss = [job.loss]  # in a list, so that a loss which is a Module is not registered twice

    def forward(self, batch: Any) -> Any:
        return self._loss[0](self.model, batch)


class TorchSession(Session):
    job: TorchJob
    moves_the_model = False
    """Whether `wrap` puts the model on the device itself."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        context = setup.context
        self.device = torch.device(context.device)
        self.clock = CudaClock(self.device) if setup.gpu else Clock()
        self.distributed = context.world_size * setup.tensor_parallel > 1
        torch.set_num_threads(setup.threads)
        if setup.gpu:
            torch.cuda.set_device(self.device)
            self.check_precision(has_tf32(self.device))
            if setup.memory_bytes:
                total = torch.cuda.get_device_properties(self.device).total_memory
                torch.cuda.set_per_process_memory_fraction(min(1.0, setup.memory_bytes / total), self.device)
        if "cudnn_benchmark" in setup.options:
            torch.backends.cudnn.benchmark = setup.options["cudnn_benchmark"]
        if setup.tf32 is not None:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = setup.tf32
        if self.distributed and not dist.is_initialized():
            self.transport = setup.options.get("collective", "nccl" if setup.gpu else "gloo")
            device = self.device if self.transport == "nccl" else None
            if int(os.environ["RANK"]):
                _await_listener(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            # The trial's own timeout ends a hang, and can tell which rank caused it.
            dist.init_process_group(self.transport, timeout=timedelta(days=1), device_id=device)
        self._loss = torch.zeros(())

    def build(self, build: Callable[[Context], Any]) -> None:
        for seeder in (random.seed, np.random.seed, torch.manual_seed):
            seeder(self.setup.rank_seed)
        job = build(self.setup.context)
        self.from_keras = isinstance(job, KerasJob)
        if isinstance(job, KerasJob):
            if self.setup.options.get("compile"):
                raise Unsupported("torch.compile does not apply to a Keras model.")
            job = as_torch_job(job)
        if not isinstance(job, TorchJob):
            raise not_a_job(job)
        self.job, self.data = job, job.data

    def prepare(self, first_batch: Any) -> None:
        self.plain = Objective(self.job).train()
        lazy = any(isinstance(weight, torch.nn.UninitializedParameter) for weight in self.plain.parameters())
        lazy = lazy or not getattr(self.job.model, "built", True)
        self.weights = torch_layout.Weights(self.job.model, self.device, self.setup.context.seed)
        if lazy or not (self.distributed and self.moves_the_model):
            for module in self.plain.modules():
                self.weights.fill(module)
            if any(each.device != self.device for each in (*self.plain.parameters(), *self.plain.buffers())):
                self.plain.to(self.device)
        if lazy:
            with torch.no_grad():
                self.plain(self.keep([first_batch])[0])
        if not self.trainable():
            raise ValueError("the job's model has no trainable parameter.")
        options, blocks = self.setup.options, torch_layout.blocks(self.job)
        if options.get("activation_checkpointing"):
            if not blocks:
                raise Unsupported("activation checkpointing needs the model's blocks. Name their class in `shard`.")
            for block in blocks:
                torch_layout.recompute(block)
        self.wrapped = self.wrap(first_batch) if self.distributed else self.plain
        if options.get("compile") and self.setup.large and blocks:
            for block in blocks:  # Alike blocks share one compilation, and FSDP's hooks stay outside it.
                block.forward = torch.compile(block.forward)
        elif options.get("compile"):
            self.job.model.compile()
        make = self.job.optimizer or (lambda weights: torch.optim.SGD(weights, lr=DEFAULT_LEARNING_RATE))
        self.optimizer = make(self.to_optimize())
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.setup.precision == "fp16")

    def wrap(self, first_batch: Any) -> Any:
        """`plain`, made to exchange gradients. Called only with several workers."""
        return self.plain

    def exchanging(self, now: bool) -> contextlib.AbstractContextManager[Any]:
        """Around a forward and backward pass of `wrapped`: whether this one ends with the exchange."""
        return contextlib.nullcontext()

    def trainable(self) -> list[Any]:
        return [weight for weight in self.plain.parameters() if weight.requires_grad]

    def to_optimize(self) -> list[Any]:
        return self.trainable()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = DTYPES.get(self.setup.precision)
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    def keep(self, batches: list[Any]) -> list[Any]:
        return list(map_arrays(self._to_device, batches))

    def _to_device(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            return value.to(self.device, non_blocking=True)
        return value.to(self.device) if self.setup.gpu and hasattr(value, "to") else value

    def step(self, batches: list[Any], exchange: bool) -> None:
        objective = self.wrapped if exchange else self.plain
        for number, batch in enumerate(batches, 1):
            with self.exchanging(number == len(batches)) if exchange and self.distributed else contextlib.nullcontext():
                with self.autocast():
                    loss = objective(map_arrays(self._to_device, batch))
                self.scaler.scale(loss / len(batches) if len(batches) > 1 else loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self._loss = loss.detach()

    def inspect(self) -> Trained:
        return replace(weigh(self.trainable(), self.whole), loss=float(self._loss), transport=self.transport)

    def whole(self, weight: Any) -> Any:
        return weight

    def all_reduce(self, message_bytes: int) -> Callable[[], None]:
        message = torch.zeros(message_bytes // 4, device=self.device)
        return lambda: dist.all_reduce(message)

    @staticmethod
    def touch_gpu() -> None:
        torch.ones(1, device="cuda").item()


def has_tf32(device: Any) -> bool:
    return bool(torch.cuda.get_device_capability(device) >= AMPERE)


def _await_listener(host: str, port: int) -> None:
    """A rank that knocks before rank 0 listens would back off for half a second, and that would count as set-up."""
    while True:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection((host, port)):
            return
        time.sleep(0.002)


@contextlib.contextmanager
def traced(gpu: bool) -> Iterator[io.StringIO]:
    """Holds the profiler's trace of this block, once it is left."""
    kinds, trace = torch.profiler.ProfilerActivity, io.StringIO()
    # No Python stacks: their tracer takes the probe's hook on `Module.__call__` for a module.
    with torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * gpu]) as profiler:
        yield trace
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        trace.write(Path(folder, "trace.json").read_text(errors="replace"))


def weigh(weights: list[Any], whole: Callable[[Any], Any] | None) -> Trained:
    """`whole(weight)` gives the values to sample. With None, they are not sampled."""
    flats = (whole(weight).detach().reshape(-1) for weight in weights if whole)
    sampled = [value for flat in flats for value in flat[:: 1 + len(flat) // WEIGHTS_SAMPLED].float().tolist()]
    counts = [getattr(weight, "ds_numel", weight.numel()) for weight in weights]  # DeepSpeed empties what it shards.
    size = sum(count * weight.element_size() for count, weight in zip(counts, weights, strict=True))
    return Trained(sum(counts) or None, size or None, [sampled])
