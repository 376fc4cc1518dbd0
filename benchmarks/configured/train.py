"""A small job under one of four trainers, with the settings that healthy jobs have, and optionally a costly one.

    train.py TRAINER VARIANT

A sleep stands for the device's work. The line of each costly setting ends in a comment that names its variant.
"""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

TRAINER, VARIANT = sys.argv[1:3]
DATA = TensorDataset(torch.randn(2048, 32), torch.randint(4, (2048,)))
LOADING = {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 4} if VARIANT == "workers" else {}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*[nn.Linear(32, 32) for _ in range(12)], nn.Dropout(0.1), nn.Linear(32, 4))

    def forward(self, x, labels):
        time.sleep(0.03)
        return {"loss": nn.functional.cross_entropy(self.layers(x), labels)}


def optimizer_of(model):
    if VARIANT == "nesterov":
        return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, nesterov=True, weight_decay=1e-4)
    return torch.optim.AdamW(model.parameters(), amsgrad=VARIANT == "amsgrad")


def ddp():
    torch.distributed.init_process_group("gloo")
    torch.autograd.set_detect_anomaly(VARIANT == "anomaly")  # anomaly
    bucket_mb = 0.0001 if VARIANT == "buckets" else 25
    model = nn.parallel.DistributedDataParallel(Net(), bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True)  # buckets
    optimizer = optimizer_of(model)
    loader = DataLoader(DATA, 16, sampler=DistributedSampler(DATA), drop_last=True, **LOADING)
    for _ in range(1000):
        for batch in loader:
            optimizer.zero_grad()
            model(*batch)["loss"].backward()
            optimizer.step()


def lightning():
    import lightning
    from lightning.pytorch.callbacks import LearningRateMonitor

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(*batch)["loss"]

        def configure_optimizers(self):
            return optimizer_of(self)

    trainer = lightning.Trainer(
        max_epochs=1000,
        gradient_clip_val=1,
        callbacks=[LearningRateMonitor()],
        log_every_n_steps=20,
        enable_checkpointing=False,
        profiler="advanced" if VARIANT == "profiler" else None,  # profiler
    )
    trainer.fit(Module(), DataLoader(DATA, 16, shuffle=True, **LOADING))


def transformers():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out",
        num_train_epochs=1000,
        per_device_train_batch_size=16,
        warmup_steps=100,
        logging_steps=50,
        save_strategy="no",
        ddp_find_unused_parameters=False,
        dataloader_num_workers=LOADING.get("num_workers", 0),
        debug="underflow_overflow" if VARIANT == "overflow" else "",  # overflow
    )
    Trainer(Net(), arguments, train_dataset=[{"x": x, "labels": label} for x, label in DATA]).train()


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(step_scheduler_with_optimizer=False)
    model = Net()
    loader = DataLoader(DATA, 16, shuffle=True, **LOADING)
    model, optimizer, loader = accelerator.prepare(model, optimizer_of(model), loader)
    for _ in range(1000):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(*batch)["loss"])
            optimizer.step()


{"ddp": ddp, "lightning": lightning, "transformers": transformers, "accelerate": accelerate}[TRAINER]()
