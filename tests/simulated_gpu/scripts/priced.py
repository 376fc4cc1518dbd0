"""A training loop whose argument names what is special about it."""

import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

case = sys.argv[1]
WIDTH, BATCH = 8192, 8192


class Routed(nn.Linear):
    def forward(self, tokens):
        chosen = super().forward(tokens).argmax(1)
        return super().forward(tokens[chosen == 0])


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.04)
        return index


layers = {"huge": 200, "too_large": 400}.get(case, 2)  # Each holds 134 MB.
kind = Routed if case == "routed" else nn.Linear
model = nn.Sequential(*(kind(WIDTH, WIDTH, bias=False, dtype=torch.bfloat16) for _ in range(layers))).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
if case == "compiled":
    model = torch.compile(model.append(nn.GELU()))
inputs = torch.randn(8 if case == "huge" else BATCH, WIDTH, device="cuda", dtype=torch.bfloat16)
loader = torch.utils.data.DataLoader(Slow(), num_workers=1) if case == "loader" else range(10_000)

for _ in loader:
    output = model(inputs)
    loss = F.mse_loss(output, torch.zeros_like(output))
    if case == "sorted":
        output.detach().sort()
    if case == "stops" and loss.item() < 0.1:
        break
    if case == "checked" and not (torch.isfinite(output).all() and torch.isfinite(loss)):
        continue
    loss.backward()
    if case == "checked":
        print(loss.item(), (output.argmax(1) == 0).sum().item())
    optimizer.step()
    optimizer.zero_grad()
