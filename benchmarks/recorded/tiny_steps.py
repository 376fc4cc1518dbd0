"""Takes very many tiny steps, and prints its resident megabytes after each tenth of them."""

import sys
from pathlib import Path

import torch

steps = int(sys.argv[1])
model = torch.nn.Linear(2, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0, foreach=False)
loader = torch.utils.data.DataLoader([torch.ones(4, 2)] * (steps // 100), batch_size=None)
for epoch in range(1, 101):
    for x in loader:
        model(x).sum().backward()
        optimizer.step()
    if epoch % 10 == 0:
        print(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6, flush=True)
