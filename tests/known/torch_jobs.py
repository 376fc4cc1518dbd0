"""PyTorch jobs whose right answers are known."""

import gc
import os
import time

import torch
from plants import FEATURES, Plants
from torch import nn
from torch.utils.data import DataLoader

from orchestrator import TorchJob


class Net(nn.Module):
    def __init__(self, plants):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(FEATURES, 6), nn.Tanh(), nn.Linear(6, 1))
        if plants.get("least"):
            self.layers = nn.Linear(FEATURES, 1, bias=False)
        size = int(plants.get("gradient_mb") * 250_000)
        self.ballast = nn.Parameter(torch.zeros(size)) if size else None
        self.spare = nn.Linear(2, 2) if plants.get("unused") else None

    def forward(self, x):
        return self.layers(x) + (0 if self.ballast is None else self.ballast[0])


def planted(ctx):
    plants = Plants(ctx)

    def loss(model, batch):
        plants.step()
        assert not plants.get("inspect") or isinstance(model, Net)
        return nn.functional.mse_loss(model(batch[0]).float(), batch[1]) * float(plants.get("loss_scale", 1))

    def optimizer(weights):
        return torch.optim.SGD(weights, lr=0.05 * (2 if plants.get("diverge") and plants.last else 1))

    return TorchJob(Net(plants), plants, loss, optimizer, shard=[nn.Linear] if plants.get("shard") else ())


def with_loader(ctx):
    """Two loader processes, each of which takes `load_ms` a batch and runs eight ahead."""
    job = planted(ctx)
    rows = torch.randn(100_000, FEATURES)
    load_s = ctx.params["load_ms"] / 1000
    loader = DataLoader(
        rows,
        ctx.batch_per_worker,
        num_workers=2,
        prefetch_factor=8,
        collate_fn=lambda items: time.sleep(load_s) or (torch.stack(items), torch.stack(items)[:, :1]),
    )
    return TorchJob(job.model, loader, job.loss)


def tokens(ctx):
    data = [{"text": ["a"] * 3, "ids": torch.ones(3, 7)}]
    return TorchJob(nn.Linear(7, 1), data, lambda m, b: m(b.pop("ids")).mean(), count=lambda b: 21, unit="tokens")


def one_pass(ctx):
    job = planted(ctx)
    return TorchJob(job.model, (batch for batch, _ in zip(job.data, range(2), strict=False)), job.loss)


def tells_its_environment(ctx):
    print("HOME", os.environ["HOME"], "COLOUR", os.environ.get("COLOUR"), "THREADS", torch.get_num_threads())
    return planted(ctx)


def tells_if_forked(ctx):
    print("FORKED", gc.get_freeze_count() > 10_000)  # The launcher freezes what it has imported.
    return planted(ctx)


def tells_its_kernels(ctx):
    cudnn = torch.backends.cudnn
    print("KERNELS", torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark)
    return planted(ctx)


def tells_what_travels(ctx):
    """With both kinds of normalisation, which are particular about their weights' type."""
    for name in ("all_gather_single", "all_gather_into_tensor", "reduce_scatter_single", "reduce_scatter_tensor"):
        if original := getattr(torch.distributed, name, None):

            def told(*args, name=name[:6], original=original, **kwargs):
                sent = next(each for each in (*args, *kwargs.values()) if torch.is_tensor(each))
                print("SENT", name, sent.dtype, sent.numel())
                return original(*args, **kwargs)

            setattr(torch.distributed, name, told)
    job = planted(ctx)
    model = nn.Sequential(nn.LayerNorm(FEATURES), nn.Linear(FEATURES, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
    return TorchJob(model, job.data, job.loss)


def keeps_the_gpu_busy(ctx):
    """Each step queues 2 * 10**8 cycles, 0.1 s or more, and returns at once."""
    job = planted(ctx)

    def loss(model, batch):
        torch.cuda._sleep(2 * 10**8)
        return job.loss(model, batch)

    return TorchJob(job.model, job.data, loss)


def broken(ctx):
    return TorchJob(nn.Linear(1, 1), {}["no such data"], None)
