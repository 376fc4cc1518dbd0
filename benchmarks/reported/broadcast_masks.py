"""DDP broadcasts constant masks before every forward pass. Written anew from the report karpathy/nanoGPT 151."""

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
        for layer in range(10):
            self.register_buffer(f"mask_{layer}", torch.ones(1024, 1024).tril())

    def forward(self, x):
        time.sleep(0.04)  # stands for the device's work
        return self.body(x @ self.mask_0[:24, :24])


data = TensorDataset(torch.randn(960, 24), torch.randint(5, (960,)))
loader = DataLoader(data, batch_size=16, sampler=DistributedSampler(data))
model = DistributedDataParallel(Net(), broadcast_buffers=not FIXED)  # guilty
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
