"""A DDP script whose speed-up is 1: its step sleeps for as long again with each further worker.

Starts differ by about 5%, as on a shared machine. With no noise, three rounds would show `same`.
"""

import random
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
luck = torch.tensor(random.SystemRandom().lognormvariate(0, 0.05))
dist.broadcast(luck, 0)
step_s = 0.05 * dist.get_world_size() * luck.item()

data = TensorDataset(torch.randn(65536, 8))
loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data))
model = DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(100):
    for (inputs,) in loader:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        time.sleep(step_s)
        optimizer.step()
