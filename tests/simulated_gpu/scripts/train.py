"""A user's script for GPUs. Each step keeps the device busy for 40 ms, after 20 ms of loading that nothing hides."""

import os
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

H100_CYCLES_PER_S = 1.98e9


def collate(rows):
    time.sleep(0.02)
    return torch.stack(rows)


device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl", device_id=device)
model = torch.nn.Sequential(torch.nn.Linear(8, 2048), torch.nn.Linear(2048, 2048)).to(device)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(torch.rand(4000, 8), batch_size=16, collate_fn=collate)
for _ in range(100):
    for rows in loader:
        loss = model(rows.to(device)).square().mean()
        torch.cuda._sleep(int(0.04 * H100_CYCLES_PER_S))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
dist.destroy_process_group()
