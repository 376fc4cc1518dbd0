"""A script for one GPU whose times are known: planted.py DEVICE_S LOADER_S MODE.

Each step keeps the device busy for DEVICE_S. A batch is ready LOADER_S after a moment that MODE names:

    asked     The loop asked for it.
    previous  The one before was ready, as with a loader's worker.
    sync      The host read the last step's loss.
"""

import sys
import time

import torch
from torch.utils.data import DataLoader

LAST_WAIT_S = 0.0003  # A sleep overshoots by less than this, and the rest is waited out awake.
spin = torch.cuda._sleep  # noqa: SLF001 (It keeps the GPU busy for so many cycles.)


def cycles_per_s():
    """Time the kernel that spins. The first rounds bring the GPU's clock up to speed."""
    cycles = 10**8
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(3):
        spin(cycles // 4)  # The host queues the rest meanwhile.
        start.record()
        spin(cycles)
        end.record()
        end.synchronize()
    return cycles / start.elapsed_time(end) * 1000


def load(_):
    global loading_since
    if mode == "asked":
        loading_since = time.perf_counter()
    ready_at = loading_since + loader_s
    time.sleep(max(0, ready_at - time.perf_counter() - LAST_WAIT_S))
    while time.perf_counter() < ready_at:
        pass
    loading_since = time.perf_counter()


def step():
    spin(step_cycles)
    loss = model(rows).sum()
    loss.backward()
    optimizer.step()
    return loss.detach()


device_s, loader_s = map(float, sys.argv[1:3])
mode = sys.argv[3]
step_cycles = int(device_s * cycles_per_s())
model = torch.nn.Linear(8, 1, bias=False).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
rows = torch.rand(4, 8).cuda()
graph = torch.cuda.CUDAGraph()  # Launching each kernel from Python would add time that is not planted.
with torch.cuda.stream(torch.cuda.Stream()):
    torch.cuda.synchronize()
    step()
with torch.cuda.graph(graph):
    loss = step()
loading_since = time.perf_counter()
for _ in range(1000):
    for _ in DataLoader(range(10**6), collate_fn=load):
        graph.replay()
        if mode == "sync":
            loss.item()
            loading_since = time.perf_counter()
