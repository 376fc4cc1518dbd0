"""A large dict of metrics is gathered in every step. Written anew from the report facebookresearch/detectron2 4785."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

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
        time.sleep(0.04)  # stands for the device's work
        return self.body(x)


def collect(stats):
    if world == 1:
        return [stats]
    everyone = [None] * world
    dist.all_gather_object(everyone, stats)  # guilty
    return everyone


data, labels = torch.randn(960, 24), torch.randint(5, (960,))
stats = {f"block{i // 500}/expert{i % 500}/load": float(i) for i in range(40_000)}
step, history = 0, []
model = DistributedDataParallel(Net())
opt = torch.optim.SGD(model.parameters(), lr=0.01)
dist.barrier()
start = time.perf_counter()
for epoch in range(EPOCHS):
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(epoch))
    for picks in order[rank::world].split(16):
        x, y = data[picks], labels[picks]
        opt.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        step += 1
        stats["loss"] = loss.item()
        if not FIXED or step % 40 == 0:
            history.append(sum(s["loss"] for s in collect(stats)) / world)
dist.barrier()
if rank == 0:
    print(f"whole_run_samples_per_s={EPOCHS * len(data) / (time.perf_counter() - start):.1f}")
dist.destroy_process_group()
