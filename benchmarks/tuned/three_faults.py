"""Loader workers that restart, a sync on every micro-batch, and more threads than there are cores."""

import contextlib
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
rank = dist.get_rank()
torch.manual_seed(0)
torch.set_num_threads(1 if FIXED else 2 * len(os.sched_getaffinity(0)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(24, 5)
        self.table = nn.Parameter(torch.zeros(4_000_000))
        self.register_buffer("mask", torch.ones(24, 24).tril())

    def forward(self, x):
        time.sleep(0.02)  # stands for the device's work
        return self.body(x @ self.mask) + self.table[:5]


def open_index(_):
    time.sleep(0.5)


data = TensorDataset(torch.randn(1024, 24), torch.randint(5, (1024,)))
sampler = DistributedSampler(data)
loader = DataLoader(data, 16, sampler=sampler, num_workers=1, worker_init_fn=open_index, persistent_workers=FIXED)
model = DistributedDataParallel(Net())
opt = torch.optim.SGD(model.parameters(), lr=0.01)
dist.barrier()
start = time.perf_counter()
for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for i, (x, y) in enumerate(loader):
        with model.no_sync() if FIXED and i % 4 < 3 else contextlib.nullcontext():
            nn.functional.cross_entropy(model(x), y).backward()
        if i % 4 == 3:
            opt.step()
            opt.zero_grad()
dist.barrier()
if rank == 0:
    print(f"whole_run_samples_per_s={EPOCHS * len(data) / (time.perf_counter() - start):.1f}")
dist.destroy_process_group()
