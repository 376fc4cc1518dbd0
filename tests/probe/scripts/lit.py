"""Lightning, written for two devices."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 3))
        self.decoder = nn.Linear(3, 16)

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.decoder(self.encoder(batch[0])), batch[0])
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self.decoder(self.encoder(batch[0])), batch[0]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
train = DataLoader(TensorDataset(torch.randn(256, 16)), int(sys.argv[-1]), shuffle=True)
validation = DataLoader(TensorDataset(torch.randn(20, 16)), 5)
lightning.Trainer(devices=2, max_epochs=100_000).fit(Autoencoder(), train, validation)
