"""A job of your own, in PyTorch. It holds nothing about parallelism."""

import torch
from digits_data import batches
from torch import nn

from orchestrator import Context, TorchJob


def build(ctx: Context) -> TorchJob:
    width = ctx.model_size or 128
    return TorchJob(
        model=nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)),
        data=batches(ctx),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    )
