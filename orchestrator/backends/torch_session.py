"""What the PyTorch backends share. With one worker it trains the plain model."""

import contextlib
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from orchestrator.accelerators import ACCELERATOR
from orchestrator.backends import torch_layout
from orchestrator.backends.session import DEFAULT_LEARNING_RATE, Session, Setup, not_a_job
from orchestrator.backends.torch_keras import as_torch_job
from orchestrator.errors import Unsupported
from orchestrator.frameworks.batches import map_arrays
from orchestrator.frameworks.torch import private  # noqa: F401 (so that the launcher imports torch._dynamo, once)
from orchestrator.frameworks.torch.devices import (
    DEVICE_TYPE,
    GpuClock,
    allow_tf32,
    device_module,
    has_tf32,
    uses_tf32,
    weigh,
)
from orchestrator.frameworks.torch.rendezvous import await_rank_0
from orchestrator.job import Context, KerasJob, TorchJob
from orchestrator.spec.note import Note
from orchestrator.spec.report import Trained

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Objective(torch.nn.Module):
    """The job's model and loss as one module. DDP and FSDP wrap this, so `loss` gets the user's own model."""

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
        self.device = torch.device(setup.context.device)
        self.distributed = setup.context.world_size * setup.tensor_parallel > 1
        self._loss = torch.zeros(())
        torch.set_num_threads(setup.threads)
        if setup.gpu:
            self._take_gpu()
        if "cudnn_benchmark" in setup.options:
            torch.backends.cudnn.benchmark = setup.options["cudnn_benchmark"]
        if setup.tf32 is not None:
            allow_tf32(setup.tf32)
        if self.distributed and not dist.is_initialized():
            self._connect()

    def _take_gpu(self) -> None:
        self.clock = GpuClock(self.device)
        device_module.set_device(self.device)
        self.check_precision(has_tf32(self.device))
        if self.setup.memory_bytes:
            total_bytes = device_module.get_device_properties(self.device).total_memory
            device_module.set_per_process_memory_fraction(min(1.0, self.setup.memory_bytes / total_bytes), self.device)

    def _connect(self) -> None:
        default = ACCELERATOR.collective_library if self.setup.gpu else "gloo"
        self.transport = self.setup.options.get("collective", default)
        device = self.device if self.transport == ACCELERATOR.collective_library else None
        await_rank_0()
        # The trial's own timeout ends a hang, and can tell which rank caused it.
        dist.init_process_group(self.transport, timeout=timedelta(days=1), device_id=device)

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
        self._make_weights(first_batch)
        if not self.trainable():
            raise ValueError("the job's model has no trainable parameter.")
        blocks = torch_layout.blocks(self.job)
        if self.setup.options.get("activation_checkpointing"):
            if not blocks:
                raise Unsupported("activation checkpointing needs the model's blocks. Name their class in `shard`.")
            for block in blocks:
                torch_layout.recompute(block)
        self.wrapped = self.wrap(first_batch) if self.distributed else self.plain
        if self.setup.options.get("compile"):
            self._compile(blocks)
        if self.job.optimizer:
            self.optimizer = self.job.optimizer(self.to_optimize())
        else:
            self.optimizer = torch.optim.SGD(self.to_optimize(), lr=DEFAULT_LEARNING_RATE)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.setup.precision == "fp16")
        # Besides the sweep, the job's own code or TORCH_ALLOW_TF32_CUBLAS_OVERRIDE may have turned it on.
        if self.setup.precision == "fp32" and uses_tf32(self.trainable()[0]):
            self.notes.append(Note("trial.tf32"))

    def _make_weights(self, first_batch: Any) -> None:
        """Initialise meta weights and move the model to the device, unless `wrap` will do so.

        A lazy model is also run on `first_batch`, which creates its weights.
        """
        has_lazy_weights = any(
            isinstance(weight, torch.nn.UninitializedParameter) for weight in self.plain.parameters()
        )
        lazy = has_lazy_weights or not getattr(self.job.model, "built", True)
        self.weights = torch_layout.Weights(self.job.model, self.device, self.setup.context.seed)
        if self.distributed and self.moves_the_model and not lazy:
            return
        for module in self.plain.modules():
            self.weights.fill(module)
        if any(tensor.device != self.device for tensor in (*self.plain.parameters(), *self.plain.buffers())):
            self.plain.to(self.device)
        if lazy:
            with torch.no_grad():
                self.plain(self.keep([first_batch])[0])

    def _compile(self, blocks: Sequence[Any]) -> None:
        if self.setup.large and blocks:
            for block in blocks:  # Alike blocks share one compilation, and FSDP's hooks stay outside it.
                block.forward = torch.compile(block.forward)
        else:
            self.job.model.compile()

    def wrap(self, first_batch: Any) -> Any:
        """Return the model `self.plain` wrapped to sync its gradients. Called only with several workers."""
        return self.plain

    def exchanging(self, now: bool) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a forward and backward pass of `wrapped`, which syncs gradients only if `now`."""
        return contextlib.nullcontext()

    def trainable(self) -> list[Any]:
        return [weight for weight in self.plain.parameters() if weight.requires_grad]

    def to_optimize(self) -> list[Any]:
        """Return the weights, or the groups of them, that the optimizer is given."""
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
        """Return all of a weight's values, of which this rank may hold only a shard."""
        return weight

    def all_reduce(self, message_bytes: int) -> Callable[[], None]:
        message = torch.zeros(message_bytes // 4, device=self.device)
        return lambda: dist.all_reduce(message)

    @staticmethod
    def touch_gpu() -> None:
        torch.ones(1, device=DEVICE_TYPE).item()
