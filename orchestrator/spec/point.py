"""One combination of the swept values."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from orchestrator.secrets import redact_evident

UNDECLARED = 0  # A script's batch, where the sweep gives none.
GROUPS = ("params", "options", "env")
"""The keys that hold named values of their own."""


@dataclass(frozen=True)
class Point:
    """The fields are the settings columns of `trials.parquet`."""

    workload: str
    backend: str
    device: Literal["cpu", "gpu"]
    scaling: Literal["weak", "strong"]
    workers: int
    nodes: int
    batch_per_worker: int
    global_batch: int
    grad_accumulation: int = 1
    auto_accumulation: bool = False
    model_size: Any = None
    precision: str = "fp32"
    accelerator_type: str | None = None
    cpus_per_worker: float = 1.0
    params: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    """Only those that this backend has."""
    env: dict[str, str] = field(default_factory=dict)
    obstacle: str | None = None
    """Why it cannot run, if that is known from the sweep alone."""
    remedies: dict[str, Any] = field(default_factory=dict)
    """Those that `tune` or `try_fixes` has switched on."""

    @cached_property
    def id(self) -> str:
        return self._digest()

    @cached_property
    def curve_id(self) -> str:
        """The same for points that differ only in `workers` and `nodes`, and in what follows from those."""
        follows = "global_batch" if self.scaling == "weak" else "batch_per_worker"
        return self._digest("workers", "nodes", "grad_accumulation" if self.auto_accumulation else follows)

    @property
    def threads(self) -> int:
        """Compute threads of each worker."""
        given = self.env.get("OMP_NUM_THREADS", "")
        return max(1, int(given if given.isdigit() else self.cpus_per_worker))

    def changed(self, **settings: Any) -> "Point":
        """With the batch key that its curve does not hold worked out again."""
        point = replace(self, **settings)
        if point.scaling == "weak":
            return replace(point, global_batch=point.batch_per_worker * point.workers * point.grad_accumulation)
        held = point.batch_per_worker if point.auto_accumulation else point.grad_accumulation
        follows, rest = divmod(point.global_batch, point.workers * held)
        if point.auto_accumulation:
            point, times = replace(point, grad_accumulation=max(1, follows)), f" with {held} each"
        else:
            point = replace(point, batch_per_worker=max(1, follows))
            times = f" and {held} accumulated batches" * (held > 1)
        uneven = f"A global batch of {point.global_batch} does not divide among {point.workers} workers{times}."
        return replace(point, obstacle=uneven if rest else None)

    def _digest(self, *ignored: str) -> str:
        ignored += ("obstacle",) if self.remedies else ("obstacle", "remedies")
        settings = {name: value for name, value in asdict(self).items() if name not in ignored}
        # The other settings are stored beside the id, so a weak secret could be guessed from a fast hash of it.
        return hashlib.sha256(redact_evident(json.dumps(settings, sort_keys=True)).encode()).hexdigest()[:12]

    def columns(self) -> dict[str, Any]:
        """Its part of a row of `trials.parquet`."""
        row = asdict(self)
        del row["obstacle"]
        for group in (*GROUPS, "remedies"):
            row |= {f"{group}.{name}": value for name, value in row.pop(group).items()}
        return row | {"point_id": self.id}
