"""Jobs with a tensor plan, and with memory that can be worked out by hand."""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from orchestrator import TorchJob

# Each is called so many times a step, which adds 0.6 s.
COLLECTIVES = {
    "tensor_parallel": (_functional_collectives, "all_reduce", 3),
    "weight_gathers": (dist, "all_gather_single", 4),
    "gradient_sync": (dist, "reduce_scatter_single", 2),
}


class Block(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width))


def split(ctx):
    """Two blocks. `slow` delays one kind of traffic; `peeks` reads a value, which no fake tensor has."""
    width = ctx.model_size or 16
    if kind := ctx.params.get("slow"):
        module, name, calls = COLLECTIVES[kind]
        original = getattr(module, name)
        setattr(module, name, lambda *args, **kwargs: time.sleep(0.6 / calls) or original(*args, **kwargs))
    shape = (4, ctx.world_size, ctx.batch_per_worker, width)
    data = list(torch.randn(shape, generator=torch.Generator().manual_seed(1))[:, ctx.rank])

    def loss(model, batch):
        value = (model(batch) - batch.sin()).square().mean()
        return value * (value.item() > 0) if ctx.params.get("peeks") else value

    return TorchJob(
        model=nn.Sequential(Block(width), Block(width)),
        data=data,
        loss=loss,
        optimizer=lambda weights: torch.optim.SGD(weights, lr=0.3, momentum=0.9, foreach=True),
        shard=[Block],
        tensor_plan={"*.0": ColwiseParallel(), "*.2": RowwiseParallel()},
    )


class _Asleep(torch.autograd.Function):
    """Stands for a device's work: a third of it in the forward pass."""

    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        time.sleep(seconds / 3)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.seconds * 2 / 3)
        return gradient, None


class Sleeper(Block):
    def __init__(self, width, seconds):
        super().__init__(width)
        self.seconds = seconds

    def forward(self, x):
        return _Asleep.apply(super().forward(x), self.seconds)


def sleeping(ctx):
    """`depth` blocks of 16 x width x width bytes, which together take `step_ms`."""
    width, depth = ctx.model_size or 256, ctx.params.get("depth", 4)
    blocks = [Sleeper(width, ctx.params["step_ms"] / 1000 / depth) for _ in range(depth)]
    data = list(torch.randn(4, ctx.batch_per_worker, width))
    plan = {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()}
    return TorchJob(
        nn.Sequential(*blocks), data, lambda model, x: model(x).square().mean(), shard=[Block], tensor_plan=plan
    )
