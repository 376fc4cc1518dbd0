"""A PyTorch job. Put your own model, data and loss here; the sweep adds the parallelism."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from orchestrator import Context, TorchJob


def build(ctx: Context) -> TorchJob:
    """Runs once in every training process. `ctx` holds the values of one point of sweep.yaml."""
    width = ctx.model_size or 256
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))

    # Use your real loader: it is often what keeps a job from scaling. Each process reads its own share.
    random = torch.Generator().manual_seed(ctx.seed * ctx.world_size + ctx.rank)
    samples = 32 * ctx.batch_per_worker
    dataset = TensorDataset(torch.randn(samples, 64, generator=random), torch.randint(10, (samples,), generator=random))

    return TorchJob(
        model=model,
        data=DataLoader(dataset, batch_size=ctx.batch_per_worker, shuffle=True, drop_last=True),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=ctx.params.get("lr", 0.01)),
    )
