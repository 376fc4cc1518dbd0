"""Gives the MLP its batches: synthetic ones, or the rows of a user's table."""

from pathlib import Path

from orchestrator.job import Context
from orchestrator.workloads.batches import Pool, shard, synthetic_classes
from orchestrator.workloads.params import Settings


def load(settings: Settings, ctx: Context) -> tuple[Pool, int]:
    """Return this rank's batches, and the number of outputs that the last layer needs."""
    if settings.data is None:
        return synthetic_classes(ctx, (settings.features,), settings.classes), settings.classes
    from orchestrator.workloads.training_table import read_table  # pandas would slow every other trial's start.

    table = read_table(Path(settings.data).expanduser(), settings.label)
    rows = shard(ctx, len(table.inputs), settings.data)
    return Pool(table.inputs[rows], table.targets[rows]), table.outputs
