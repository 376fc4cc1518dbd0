"""The polynomial in PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.job import Context, TorchJob
from orchestrator.workloads import settings_for
from orchestrator.workloads.polynomial.data import Points
from orchestrator.workloads.torch_parts import feed, sgd


class Polynomial(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.coefficients = nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        y = torch.zeros_like(x)
        for coefficient in self.coefficients.unbind():
            y = y * x + coefficient
        return y


def build(ctx: Context) -> TorchJob:
    settings = settings_for("polynomial", ctx)
    return TorchJob(
        model=Polynomial(settings.size),
        data=feed(Points(ctx), settings, ctx),
        loss=lambda model, batch: functional.mse_loss(model(batch[0]), batch[1]),
        optimizer=sgd,
        shard=[Polynomial],
    )
