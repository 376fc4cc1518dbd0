"""A small CNN, in one process or under DDP."""

import os

import torch
from clock import Clock
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

workers = int(os.environ.get("WORLD_SIZE", 1))
model = nn.Sequential(
    *(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(32 * 6 * 6, 10)),
)
if workers > 1:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
loader = DataLoader(TensorDataset(torch.randn(2048, 3, 32, 32), torch.randint(10, (2048,))), 32, shuffle=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
clock = Clock()
while True:
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if clock.tick(len(labels) * workers):
            os._exit(0)
