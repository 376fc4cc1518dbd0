import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler


def open_index(_):
    time.sleep(0.2)


dist.init_process_group("gloo")
data = torch.randn(320, 4)
loader = DataLoader(data, 8, sampler=DistributedSampler(data), num_workers=1, worker_init_fn=open_index)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=True)
for epoch in range(1000):
    loader.sampler.set_epoch(epoch)
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        time.sleep(0.02)
        optimizer.step()
