"""Rank 0 draws previews while the others wait. Written anew from the report kohya-ss/sd-scripts 1061."""

import os
import sys
import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = os.environ.get("FIXED") == "1"
EPOCHS = int(sys.argv[1]) if len(sys.argv) > 1 else 3
WORLD = int(os.environ.get("WORLD_SIZE", "1"))
BATCH, PREVIEW_EVERY_SAMPLES = 16, 448
torch.manual_seed(0)


class Painter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(24, 24)
        self.prompts = torch.randn(6, 24)

    def training_step(self, batch, index):
        time.sleep(0.035)  # stands for the device's work
        return nn.functional.mse_loss(self.body(batch[0]), batch[0])

    @torch.no_grad()
    def draw(self, prompt):
        time.sleep(0.12)  # stands for the device's work on one picture
        return self.body(prompt)

    def on_train_batch_end(self, outputs, batch, index):
        if self.global_step * BATCH * WORLD % PREVIEW_EVERY_SAMPLES:
            return
        if FIXED:
            mine = self.prompts[self.global_rank :: WORLD]
        else:
            mine = self.prompts if self.trainer.is_global_zero else []
        self.previews = [self.draw(prompt) for prompt in mine]  # guilty

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Clock(L.Callback):
    def on_train_start(self, trainer, module):
        trainer.strategy.barrier()
        self.start = time.perf_counter()

    def on_train_end(self, trainer, module):
        trainer.strategy.barrier()
        if trainer.is_global_zero:
            print(f"whole_run_samples_per_s={EPOCHS * len(data) / (time.perf_counter() - self.start):.1f}")


data = TensorDataset(torch.randn(896, 24))
trainer = L.Trainer(
    accelerator="cpu",
    devices=WORLD,
    strategy="ddp",
    max_epochs=EPOCHS,
    callbacks=[Clock()],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Painter(), DataLoader(data, batch_size=BATCH, shuffle=True))
