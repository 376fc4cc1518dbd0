"""Plain DDP, as it would be started by torchrun. The flags plant known costs."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--samples", type=int, default=4096)
parser.add_argument("--epochs", type=int, default=100_000)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--loaders", type=int, default=0)
parser.add_argument("--step-s", type=float, default=0)
parser.add_argument("--batch-s", type=float, default=0)
parser.add_argument("--last-rank-s", type=float, default=0)
parser.add_argument("--validation-s", type=float, default=0)
parser.add_argument("--ballast", type=int, default=1)
args = parser.parse_args()


class Points(Dataset):
    def __init__(self, size):
        self.x = torch.randn(size, 16)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.x[index].sum(0, keepdim=True)


def collate(samples):
    time.sleep(args.batch_s)
    x, y = zip(*samples, strict=True)
    return {"x": torch.stack(x), "y": torch.stack(y)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
        self.ballast = nn.Parameter(torch.zeros(args.ballast))

    def forward(self, x):
        return self.layers(x) + self.ballast[0]


dist.init_process_group("gloo")
rank = int(os.environ["RANK"])
torch.manual_seed(0)
data = Points(args.samples)
sampler = DistributedSampler(data)
loader = DataLoader(data, args.batch_size, sampler=sampler, collate_fn=collate, num_workers=args.loaders)
validation = DataLoader(Points(14), 7, collate_fn=collate)
model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    model.train()
    for number, batch in enumerate(loader, 1):
        target = batch.pop("y")
        loss = nn.functional.mse_loss(model(batch["x"]), target)
        time.sleep(args.step_s + (args.last_rank_s if rank == 1 else 0))
        loss.backward()
        if number % args.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
            if number % 10 == 0:
                dist.all_reduce(loss.detach())
    if rank == 0:
        model.eval()
        with torch.no_grad():
            for batch in validation:
                model.module(batch["x"])
                time.sleep(args.validation_s / 2)
    dist.barrier()
dist.destroy_process_group()
