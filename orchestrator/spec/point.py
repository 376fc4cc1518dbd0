"""One combination of the swept values."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from orchestrator.secrets import redact_evident
from orchestrator.spec.footprint import Footprint
from orchestrator.spec.link import Rehearsal

UNDECLARED = 0  # A script's batch, where the sweep gives none.
GROUPS = ("params", "options", "env")
"""The keys that hold named values of their own."""
_UNSET = {"remedies": {}, "tensor_parallel": 1, "max_batch": False, "rehearsal": None}
"""At these values they are no part of an id, which stored trials must keep."""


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
    tensor_parallel: int = 1
    max_batch: bool = False
    """Its batch is the largest that fits, and so no part of its id."""
    footprint: Footprint | None = None
    rehearsal: Rehearsal | None = None

    @cached_property
    def id(self) -> str:
        return self._digest()

    @cached_property
    def curve_id(self) -> str:
        """The same for points that differ only in `workers` and `nodes`, and in what follows from those."""
        follows = "global_batch" if self.scaling == "weak" else "batch_per_worker"
        return self._digest("workers", "nodes", "grad_accumulation" if self.auto_accumulation else follows)

    @property
    def replicas(self) -> int:
        return max(1, self.workers // self.tensor_parallel)

    @property
    def threads(self) -> int:
        """Compute threads of each worker."""
        given = self.env.get("OMP_NUM_THREADS", "")
        return max(1, int(given if given.isdigit() else self.cpus_per_worker))

    def changed(self, **settings: Any) -> "Point":
        """With the batch key that its curve does not hold worked out again."""
        point = replace(self, footprint=None, **settings)
        if point.scaling == "weak":
            return replace(point, global_batch=point.batch_per_worker * point.replicas * point.grad_accumulation)
        held = point.batch_per_worker if point.auto_accumulation else point.grad_accumulation
        follows, rest = divmod(point.global_batch, point.replicas * held)
        if point.auto_accumulation:
            point, times = replace(point, grad_accumulation=max(1, follows)), f" with {held} each"
        else:
            point = replace(point, batch_per_worker=max(1, follows))
            times = f" and {held} accumulated batches" * (held > 1)
        among = f"{point.replicas} {'workers' if point.tensor_parallel == 1 else 'replicas'}"
        uneven = f"A global batch of {point.global_batch} does not divide among {among}{times}."
        return replace(point, obstacle=uneven if rest else None)

    def _digest(self, *ignored: str) -> str:
        ignored += ("obstacle", "footprint", *(name for name, unset in _UNSET.items() if getattr(self, name) == unset))
        ignored += ("batch_per_worker", "global_batch") * self.max_batch
        settings = {name: value for name, value in asdict(self).items() if name not in ignored}
        # The other settings are stored beside the id, so a weak secret could be guessed from a fast hash of it.
        return hashlib.sha256(redact_evident(json.dumps(settings, sort_keys=True)).encode()).hexdigest()[:12]

    def columns(self) -> dict[str, Any]:
        """Its part of a row of `trials.parquet`."""
        row = asdict(self)
        del row["obstacle"], row["footprint"], row["rehearsal"]
        row["basis"] = "rehearsed" if self.rehearsal else "measured"
        if links := self.rehearsal:
            row |= {
                "link": links.between.name,
                "node_link": links.inside.name,
                "link_bits_per_s": links.between.bits_per_s,
            }
        row["max_batch"] = self.max_batch or None
        if found := self.footprint:
            row["flops_per_step"] = found.flops_per_sample * self.global_batch
            sizes = {"memory": found.peak_bytes} | found.parts
            row |= {f"estimated_{part}_bytes": size for part, size in sizes.items()}
        for group in (*GROUPS, "remedies"):
            row |= {f"{group}.{name}": value for name, value in row.pop(group).items()}
        return row | {"point_id": self.id}
