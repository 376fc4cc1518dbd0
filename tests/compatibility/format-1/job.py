import time

import torch

from orchestrator import TorchJob


def build(ctx):
    def loss(model, batch):
        time.sleep(ctx.params["step_ms"] / 1000)
        return model(batch).square().mean()

    return TorchJob(torch.nn.Linear(4, 1), [torch.rand(ctx.batch_per_worker, 4) + ctx.rank], loss)
