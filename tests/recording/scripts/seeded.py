"""Trains with the library that its argument names, and prints a hash of the weights. All that can be is random."""

import hashlib
import os
import random
import sys

import numpy as np

KIND = sys.argv[1]
random.seed(0)
np.random.seed(0)


def keras_weights():
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    tf.config.experimental.enable_op_determinism()
    layers = [keras.Input((8,)), keras.layers.Dense(16), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("adam", "mse")
    x = np.random.rand(128, 8).astype("float32")
    model.fit(x, x.sum(1), batch_size=8, epochs=2, validation_data=(x[:16], x[:16].sum(1)), verbose=0)
    return model.get_weights()


def torch_weights():
    import torch
    from torch import nn

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 128

        def __getitem__(self, index):
            return {"x": torch.randn(8) + random.random() + np.float32(np.random.rand())}

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.3), nn.Linear(16, 1))

        def forward(self, x):
            return {"loss": self.body(x).square().mean()}

    torch.manual_seed(0)
    model = Net()
    loader = torch.utils.data.DataLoader(Noisy(), batch_size=8, shuffle=True, num_workers=1)
    {"hf": with_hugging_face, "lightning": with_lightning}.get(KIND, by_hand)(model, loader)
    weights = [weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters()]
    return [weight.detach().numpy() for weight in weights]


def by_hand(model, loader):
    import torch

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(torch.distributed.get_rank())
    if KIND == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()


def with_hugging_face(model, loader):
    from transformers import Trainer, TrainingArguments

    settings = {"per_device_train_batch_size": 8, "num_train_epochs": 2, "save_steps": 10, "use_cpu": True}
    Trainer(model, TrainingArguments("out", disable_tqdm=True, **settings), train_dataset=loader.dataset).train()


def with_lightning(model, loader):
    import lightning
    import torch

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    lightning.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_progress_bar=False).fit(Lit(), loader)


weights = keras_weights() if KIND == "keras" else torch_weights()
if os.environ.get("RANK", "0") == "0":
    print("weights", hashlib.sha256(b"".join(weight.tobytes() for weight in weights)).hexdigest())
