"""All ranks' loader workers queue on one lock. Written anew from the report rwth-i6/returnn 1548."""

import fcntl
import os
import shutil
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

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
        time.sleep(0.05)  # stands for the device's work
        return self.body(x)


class Recordings(Dataset):
    def __init__(self, cache, n):
        self.cache, self.x, self.y = cache, torch.randn(n, 24), torch.randint(5, (n,))

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        with open(os.path.join(self.cache, f"{i}.lock" if FIXED else "cache.lock"), "a") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)  # guilty
            time.sleep(0.011)  # stands for copying one file into the cache
            return self.x[i], self.y[i]


cache = [tempfile.mkdtemp(prefix="recordings-") if rank == 0 else None]
dist.broadcast_object_list(cache)
data = Recordings(cache[0], 192)
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data), num_workers=1, persistent_workers=True)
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
if rank == 0:
    shutil.rmtree(cache[0])
