"""Accelerate, with accumulation, and with rank 0 loading for all."""

import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(
    gradient_accumulation_steps=2, dataloader_config=DataLoaderConfiguration(dispatch_batches=True)
)
x = torch.randn(1024, 16)
loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), int(sys.argv[-1]), shuffle=True)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for _ in range(100_000):
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
