"""An epoch of a million 20 ms steps, then validation and a checkpoint. With an argument, it clocks a part of each."""

import io
import sys
import time

import torch
from torch.utils.data import DataLoader

STEPS, VALIDATION_STEPS, PART = 1_000_000, 400_000, 200


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = PART if sys.argv[1:] else count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.rand(4)


class SlowDisk(io.BytesIO):
    def flush(self):
        time.sleep(2)


net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 1e-6)
for _ in range(10):
    began = time.perf_counter()
    for batch in DataLoader(Rows(STEPS)):
        net(batch).sum().backward()
        time.sleep(0.02)
        optimizer.step()
    trained = time.perf_counter()
    with torch.no_grad():
        for batch in DataLoader(Rows(VALIDATION_STEPS)):
            net(batch)
            time.sleep(0.02)
    validated = time.perf_counter()
    torch.save(net.state_dict(), SlowDisk())
    if sys.argv[1:]:
        looping_s = ((trained - began) * STEPS + (validated - trained) * VALIDATION_STEPS) / PART
        sys.exit(print(looping_s + time.perf_counter() - validated))
