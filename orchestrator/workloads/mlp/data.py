"""The MLP's batches, and the sizes of its first and last layers."""

from dataclasses import dataclass

from orchestrator.job import Context
from orchestrator.workloads.batches import Pool, synthetic_classes
from orchestrator.workloads.params import Settings


@dataclass(frozen=True)
class Task:
    batches: Pool
    features: int
    outputs: int
    """The classes, or 1 where a number is predicted."""


def load(settings: Settings, ctx: Context) -> Task:
    return Task(synthetic_classes(ctx, (settings.features,), settings.classes), settings.features, settings.classes)
