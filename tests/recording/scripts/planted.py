"""DDP with sleeps for the device's work. Its flags plant faults on the last rank."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=120)
parser.add_argument("--slow", action="store_true")
parser.add_argument("--slow-from", type=int)
parser.add_argument("--hang-at", type=int)
args = parser.parse_args()

if "SLURM_PROCID" in os.environ:
    os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
dist.init_process_group("gloo")
is_last = dist.get_rank() == dist.get_world_size() - 1
data = TensorDataset(torch.randn(8 * args.steps * dist.get_world_size(), 4))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, (x,) in enumerate(DataLoader(data, batch_size=8, sampler=DistributedSampler(data))):
    time.sleep(0.02)
    if is_last and args.slow:
        time.sleep(0.04)  # slow
    if is_last and args.slow_from and step >= args.slow_from:
        time.sleep(0.1)  # slows down
    if is_last and step == args.hang_at:
        time.sleep(3600)  # hangs
    model(x).mean().backward()  # waits
    optimizer.step()
dist.destroy_process_group()
