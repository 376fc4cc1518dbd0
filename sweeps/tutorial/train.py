"""Learns to guess the next character of Python's own source. Start it with torchrun."""

import argparse
import inspect

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--accumulate", type=int, default=8)
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
windows = torch.tensor(list(inspect.getsource(argparse).encode())).unfold(0, 18, 1)
data = TensorDataset(256 * windows[:, :-2] + windows[:, 1:-1], windows[:, -1])  # pairs of characters, and the next
loader = DataLoader(data, args.batch_size, sampler=DistributedSampler(data), drop_last=True)

layers = [nn.Embedding(256 * 256, 32), nn.Flatten(), nn.Linear(16 * 32, 256), nn.ReLU(), nn.Linear(256, 256)]
model = DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for epoch in range(args.epochs):
    loader.sampler.set_epoch(epoch)
    for step, (context, following) in enumerate(loader):
        loss = nn.functional.cross_entropy(model(context), following) / args.accumulate
        loss.backward()
        if (step + 1) % args.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item() * args.accumulate:.2f}")
dist.destroy_process_group()
