"""The MLP's batches, and the sizes of its first and last layers."""

from dataclasses import dataclass
from pathlib import Path

from orchestrator.job import Context
from orchestrator.workloads.batches import Pool, shard, synthetic_classes
from orchestrator.workloads.mlp.table import read_table
from orchestrator.workloads.params import Settings


@dataclass(frozen=True)
class Task:
    batches: Pool
    features: int
    outputs: int
    """The classes, or 1 where a number is predicted."""


def load(settings: Settings, ctx: Context) -> Task:
    if settings.data is None:
        return Task(synthetic_classes(ctx, (settings.features,), settings.classes), settings.features, settings.classes)
    table = read_table(Path(settings.data).expanduser(), settings.label)
    rows = shard(ctx, len(table.inputs), settings.data)
    return Task(Pool(table.inputs[rows], table.targets[rows]), table.inputs.shape[1], table.outputs)
