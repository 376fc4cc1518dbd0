"""A model of 24 layers behind a loader, whose step a sleep brings to about 20 ms. It prints its own times as JSON."""

import json
import statistics
import sys
import time
from itertools import pairwise

import torch

steps = int(sys.argv[1])
model = torch.nn.Sequential(*(layer for _ in range(12) for layer in (torch.nn.Linear(16, 16), torch.nn.ReLU())))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
ends = []
for x in torch.utils.data.DataLoader(torch.randn(8 * steps, 16), batch_size=8):
    optimizer.zero_grad()
    model(x).mean().backward()
    time.sleep(0.018)
    optimizer.step()
    ends.append(time.time())
    if len(ends) == 10:
        began_cpu_s = time.process_time()
cpu_s = (time.process_time() - began_cpu_s) / (steps - 10)
times_s = [after - before for before, after in pairwise(ends[9:])]
print(json.dumps({"first_step_at": ends[0], "step_s": statistics.fmean(times_s), "cpu_s": cpu_s}))
