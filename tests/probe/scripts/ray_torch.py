"""Ray Train's TorchTrainer, written for eight workers."""

import sys
import tempfile

import ray
import ray.train.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def train(config):
    torch.manual_seed(0)
    x = torch.randn(4096, 16)
    loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), config["batch_size"], shuffle=True)
    loader = ray.train.torch.prepare_data_loader(loader)
    model = ray.train.torch.prepare_model(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(100_000):
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), f"{folder}/model.pt")
            ray.train.report({"loss": loss.item()}, checkpoint=ray.train.Checkpoint.from_directory(folder))


ray.init(num_cpus=8)
ray.train.torch.TorchTrainer(
    train, train_loop_config={"batch_size": int(sys.argv[-1])}, scaling_config=ray.train.ScalingConfig(num_workers=8)
).fit()
