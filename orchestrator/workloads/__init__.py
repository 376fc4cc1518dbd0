"""The built-in jobs, each written in both frameworks against the public contract."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Workload:
    """What the driver knows of a built-in without importing a framework."""

    size_meaning: str
    model_size: int
    batch_per_worker: int
    params: dict[str, Any] = field(default_factory=dict)
    """Every param that it takes, with its default."""


WORKLOADS = {
    "mlp": Workload("width of the hidden layers", model_size=256, batch_per_worker=32),
}


def reference(name: str, framework: str) -> str:
    """`module:function` of a built-in, for `torch` or `tensorflow`."""
    return f"orchestrator.workloads.{name}.{'torch' if framework == 'torch' else 'keras'}_job:build"
