"""Normalisation layers all-reduce their statistics. Written anew from the report horovod/horovod 2450."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = os.environ.get("FIXED") == "1"
EPOCHS = int(sys.argv[1]) if len(sys.argv) > 1 else 3
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


def mean_over_ranks(t):
    t = t.clone()
    dist.all_reduce(t)  # guilty
    return t / world


class Pooled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        return mean_over_ranks(t)

    @staticmethod
    def backward(ctx, grad):
        return mean_over_ranks(grad)


class Norm(nn.Module):
    def forward(self, x):
        moments = torch.stack([x.mean(0), x.square().mean(0)])
        if world > 1 and not FIXED:
            moments = Pooled.apply(moments)
        mean, square = moments
        return (x - mean) * torch.rsqrt(square - mean.square() + 1e-3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(24, 24), nn.Linear(24, 5)
        self.norms = nn.ModuleList(Norm() for _ in range(18))

    def forward(self, x):
        time.sleep(0.045)  # stands for the device's work
        x = self.stem(x)
        for norm in self.norms:
            x = norm(x).tanh()
        return self.head(x)


data = TensorDataset(torch.randn(768, 24), torch.randint(5, (768,)))
loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data))
model = DistributedDataParallel(Net())
opt = torch.optim.SGD(model.parameters(), lr=0.01)
dist.barrier()
start = time.perf_counter()
for epoch in range(EPOCHS):
    loader.sampler.set_epoch(epoch)
    for x, y in loader:
        opt.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
dist.barrier()
if rank == 0:
    print(f"whole_run_samples_per_s={EPOCHS * len(data) / (time.perf_counter() - start):.1f}")
dist.destroy_process_group()
