"""A training loop for one GPU with one planted fault: faults.py FAULT [TRACE].

With TRACE, it writes a profiler's trace of a few steps there, and ends. The guilty line ends in a comment that names
its fault. `none` reads its loss in every step too, but only to wait for honest work.
"""

import sys
import time

import torch
from torch.utils.data import DataLoader

BUSY_S = 0.02
fault = sys.argv[1]


def cycles_per_s():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(3):
        start.record()
        torch.cuda._sleep(10**8)
        end.record()
        end.synchronize()
    return 10**8 / start.elapsed_time(end) * 1000


def load(_):
    time.sleep(3 * BUSY_S if fault == "slow_loader" else 0)


def train(steps, after_step):
    for _ in DataLoader(range(steps), collate_fn=load):  # slow_loader
        torch.cuda._sleep(cycles)  # none
        loss = model(rows).sum()
        loss.backward()
        optimizer.step()
        if fault == "tiny_kernels":
            for _ in range(1000):
                values.add_(1)  # tiny_kernels
        elif fault == "sync_in_a_loop":
            for _ in range(500):
                values.sum().item()  # sync_in_a_loop
        elif fault == "pageable_copies":
            pageable.cuda()  # pageable_copies
        elif fault == "empty_cache":
            blocks = [torch.zeros(2**25, device="cuda") for _ in range(50)]
            del blocks
            torch.cuda.empty_cache()  # empty_cache
        else:
            loss.item()
        after_step()


busy_s = {"none": 5 * BUSY_S, "tiny_kernels": 0}.get(fault, BUSY_S / 4)
cycles = int(busy_s * cycles_per_s())
model = torch.nn.Linear(8, 1, bias=False).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
rows = torch.rand(1, 8).cuda()
values = torch.zeros(8, device="cuda")
pageable = torch.ones(2**26 if fault == "pageable_copies" else 1)

if len(sys.argv) > 2:
    schedule = torch.profiler.schedule(wait=3, warmup=2, active=5, repeat=1)
    with torch.profiler.profile(schedule=schedule, with_stack=True) as profiler:
        train(10, profiler.step)
    profiler.export_chrome_trace(sys.argv[2])
else:
    train(10**6, lambda: None)
