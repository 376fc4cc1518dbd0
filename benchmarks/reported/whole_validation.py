"""Every rank scores the whole validation set. Written anew from the report pytorch/examples 461."""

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


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(24, 5)

    def forward(self, x):
        time.sleep(0.04)  # stands for the device's work
        return self.body(x)


def accuracy(module, batches):
    tally = torch.zeros(2)
    module.eval()
    with torch.no_grad():
        for x, y in batches:
            tally += torch.tensor([(module(x).argmax(1) == y).sum(), len(y)])
    module.train()
    dist.all_reduce(tally)
    return (tally[0] / tally[1]).item()


data = TensorDataset(torch.randn(768, 24), torch.randint(5, (768,)))
loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data))
held = TensorDataset(torch.randn(1024, 24), torch.randint(5, (1024,)))
held_loader = DataLoader(held, batch_size=32, sampler=DistributedSampler(held, shuffle=False) if FIXED else None)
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
    score = accuracy(model.module, held_loader)  # guilty
dist.barrier()
if rank == 0:
    print(f"whole_run_samples_per_s={EPOCHS * len(data) / (time.perf_counter() - start):.1f}")
dist.destroy_process_group()
