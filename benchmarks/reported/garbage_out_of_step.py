"""Ranks collect garbage at different steps. Written anew from the report pytorch/torchtitan 148."""

import gc
import os
import random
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


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(24, 5)

    def forward(self, x):
        time.sleep(0.045)  # stands for the device's work
        return self.body(x)


def walk_heap(phase, info):
    if phase == "start" and info["generation"] == 2:
        time.sleep(0.25)  # stands for a full pass over a heap of millions of objects


data = TensorDataset(torch.randn(896, 24), torch.randint(5, (896,)))
loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data))
model = DistributedDataParallel(Net())
gc.freeze()
gc.disable()
gc.callbacks.append(walk_heap)
litter, chance, step = 0.0, random.Random(rank), 0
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
        step += 1
        litter += chance.expovariate(1.0)  # each rank's batches leave their own amount of garbage
        if (step % 100 == 0) if FIXED else (litter > 10):
            gc.collect()  # guilty
            litter = 0.0
gc.callbacks.remove(walk_heap)
dist.barrier()
if rank == 0:
    print(f"whole_run_samples_per_s={EPOCHS * len(data) / (time.perf_counter() - start):.1f}")
dist.destroy_process_group()
