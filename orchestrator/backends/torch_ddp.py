"""`torch-ddp`: every worker holds the whole model, and gradients are averaged during the backward pass."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from orchestrator.backends.session import ALL_WINDOWS
from orchestrator.backends.torch_session import TorchSession
from orchestrator.spec.note import Note

HOOKS = {"fp16": default_hooks.fp16_compress_hook, "bf16": default_hooks.bf16_compress_hook}


class DDP(TorchSession):
    def wrap(self, first_batch: Any) -> Any:
        self.windows = ALL_WINDOWS
        unused = self._leaves_parameters_unused(first_batch)
        if unused:
            self.notes.append(Note("trial.unused_parameters"))
        options = self.setup.options
        wrapped = DistributedDataParallel(
            self.plain, bucket_cap_mb=options.get("bucket_mb"), find_unused_parameters=unused
        )
        hook = HOOKS.get(options.get("compression", "none"))
        if hook:
            wrapped.register_comm_hook(None, hook)
        return wrapped

    def exchanging(self, now: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if now else self.wrapped.no_sync()

    def _leaves_parameters_unused(self, batch: Any) -> bool:
        """Try one batch, and return whether any rank has a weight with no gradient. DDP must be told in advance."""
        with self.autocast():
            loss = self.plain(self.keep([batch])[0])
        loss.backward()
        unused = torch.tensor([float(any(weight.grad is None for weight in self.trainable()))], device=self.device)
        self.plain.zero_grad()
        dist.all_reduce(unused)
        return bool(unused.item())
