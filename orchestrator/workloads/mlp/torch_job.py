"""The MLP in PyTorch."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from orchestrator.job import Context, TorchJob
from orchestrator.workloads import settings_for
from orchestrator.workloads.mlp.data import load
from orchestrator.workloads.torch_parts import class_loss, feed, glorot, sgd


class Hidden(nn.Sequential):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(nn.Linear(inputs, width), nn.ReLU())


def number_loss(model: nn.Module, batch: Any) -> Tensor:
    return functional.huber_loss(model(batch[0]), batch[1])


def build(ctx: Context) -> TorchJob:
    settings = settings_for("mlp", ctx)
    task, width = load(settings, ctx), settings.size
    hidden = [Hidden(width if layer else task.features, width) for layer in range(settings.depth)]
    return TorchJob(
        model=nn.Sequential(*hidden, nn.Linear(width, task.outputs)).apply(glorot),
        data=feed(task.batches, settings, ctx),
        loss=class_loss if task.outputs > 1 else number_loss,
        optimizer=sgd,
        shard=[Hidden],
    )
