"""Single-process PyTorch."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--width", type=int, default=32)
    args = parser.parse_args()

    x = torch.randn(4096, 16)
    loader = DataLoader(TensorDataset(x, (x.sum(1) > 0).long()), args.batch_size, shuffle=True)
    model = nn.Sequential(nn.Linear(16, args.width), nn.ReLU(), nn.Linear(args.width, 2))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(100_000):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()


if __name__ == "__main__":
    main()
