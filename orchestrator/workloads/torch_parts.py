"""What the PyTorch built-ins share. `keras_parts` is its twin."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from orchestrator.job import Context, TorchJob
from orchestrator.workloads.batches import Batches
from orchestrator.workloads.params import Settings


def feed(batches: Batches, settings: Settings, ctx: Context) -> Iterable[Any]:
    if settings.feed == "generator":
        return batches
    return DataLoader(
        batches,
        batch_size=None,
        num_workers=settings.loader_workers,
        persistent_workers=settings.loader_workers > 0,
        pin_memory=ctx.device.startswith("cuda"),
    )


def glorot(module: nn.Module) -> None:
    """Keras's initial weights, under which one learning rate suits every width."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def sgd(parameters: Any) -> torch.optim.Optimizer:
    # No momentum: a dead unit's would decay into denormal numbers, which slow a CPU down in the middle of a trial.
    return torch.optim.SGD(parameters, lr=0.02)


def class_loss(model: nn.Module, batch: Any) -> torch.Tensor:
    return functional.cross_entropy(model(batch[0]), batch[1])


def tag_loss(model: nn.Module, batch: Any) -> torch.Tensor:
    return functional.binary_cross_entropy_with_logits(model(batch[0]), batch[1])


def image_job(model: nn.Module, batches: Batches, settings: Settings, ctx: Context, shard: list[type]) -> TorchJob:
    loss = tag_loss if settings.multi_label else class_loss
    return TorchJob(model.apply(glorot), feed(batches, settings, ctx), loss, optimizer=sgd, shard=shard)
