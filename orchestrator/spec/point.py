"""A point: one combination of the swept values."""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from orchestrator.secrets import redact_evident
from orchestrator.spec.footprint import Footprint
from orchestrator.spec.link import PricedRehearsal, Rehearsal

UNDECLARED = 0
"""The batch size of a script whose sweep gives none."""
GROUPS = ("params", "options", "env")
"""The keys that hold named values of their own."""
_UNSET = {
    "remedies": {},
    "tensor_parallel": 1,
    "max_batch": False,
    "rehearsal": None,
    "gpu_type": None,
    "launcher_threads": False,
}
"""At these values a field is left out of the id, so that trials stored without the field can be resumed."""


@dataclass(frozen=True)
class Point:
    """Every setting that decides what a trial measures. Trials are pooled exactly when their points have one id.

    The fields are the settings columns of `trials.parquet`.
    """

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
    """The options that this backend has, whether the sweep gives them or implies them."""
    env: dict[str, str] = field(default_factory=dict)
    obstacle: str | None = None
    """Why it cannot run, if that is known from the sweep alone."""
    remedies: dict[str, Any] = field(default_factory=dict)
    """The remedies that `tune` or `try_fixes` has switched on."""
    tensor_parallel: int = 1
    max_batch: bool = False
    """Its batch is the largest that fits, and so no part of its id."""
    footprint: Footprint | None = None
    rehearsal: Rehearsal | None = None
    gpu_type: str | None = None
    """The type of the simulated GPU that it runs on. It is None on real devices."""
    launcher_threads: bool = False
    """Its workers have the threads that the script's launcher would give them, and not one for each of their CPUs."""
    large: bool = False
    """It is a PyTorch job in a sweep about layouts and memory, where `compile` compiles each block apart. That is
    all that it changes in training, so the id and the row hold it only then, as `options.compile_blocks`."""

    @cached_property
    def id(self) -> str:
        return self._digest()

    @cached_property
    def curve_id(self) -> str:
        """An id shared by the points that differ only in `workers` and `nodes`, and in what follows from those."""
        if self.auto_accumulation:
            derived = "grad_accumulation"
        elif self.scaling == "weak":
            derived = "global_batch"
        else:
            derived = "batch_per_worker"
        return self._digest("workers", "nodes", derived)

    @property
    def basis(self) -> str:
        """Where its figures come from."""
        if self.gpu_type:
            return "simulated"
        return "rehearsed" if self.rehearsal else "measured"

    @property
    def replicas(self) -> int:
        """The number of copies of the model, each of which has a batch of its own."""
        return max(1, self.workers // self.tensor_parallel)

    @property
    def threads(self) -> int:
        """The number of compute threads in each worker, unless they are left to the script's launcher."""
        given = self.env.get("OMP_NUM_THREADS", "")
        if given.isdigit():
            return max(1, int(given))
        return max(1, int(self.cpus_per_worker))

    @property
    def priced_gpu(self) -> str | None:
        """The type of its simulated GPU, if that prices its operators."""
        return self.rehearsal.gpu_type if isinstance(self.rehearsal, PricedRehearsal) else None

    def rehearsed(self, rehearsal: Rehearsal | None) -> "Point":
        """Return a copy that is rehearsed so, or with None really run."""
        point = replace(self, rehearsal=rehearsal)
        return replace(point, gpu_type=point.priced_gpu or point.gpu_type)

    def changed(self, **settings: Any) -> "Point":
        """Return a copy with these settings, and with whichever batch setting follows from the others recomputed.

        global_batch = batch_per_worker x replicas x grad_accumulation. Weak scaling solves that for the global batch.
        Strong scaling solves it for the worker's batch, or under `auto_accumulation` for the accumulation, and gives
        the copy an obstacle if the division leaves a remainder.
        """
        point = replace(self, footprint=None, **settings)
        if point.cpus_per_worker != self.cpus_per_worker:  # as when the sweep sets them
            point = replace(point, launcher_threads=False)
        if point.scaling == "weak":
            global_batch = point.batch_per_worker * point.replicas * point.grad_accumulation
            return replace(point, global_batch=global_batch)

        if point.auto_accumulation:
            accumulation, remainder = divmod(point.global_batch, point.replicas * point.batch_per_worker)
            point = replace(point, grad_accumulation=max(1, accumulation))
        else:
            batch, remainder = divmod(point.global_batch, point.replicas * point.grad_accumulation)
            point = replace(point, batch_per_worker=max(1, batch))
        return replace(point, obstacle=_describe_uneven_batch(point) if remainder else None)

    def columns(self) -> dict[str, Any]:
        """Return the point's part of a row of `trials.parquet`."""
        row = self._settings()
        del row["rehearsal"], row["launcher_threads"]
        row["basis"] = self.basis
        if self.rehearsal:
            row["link"] = self.rehearsal.between.name
            row["node_link"] = self.rehearsal.inside.name
            row["link_bits_per_s"] = self.rehearsal.between.bits_per_s
        row["max_batch"] = self.max_batch or None
        if self.footprint:
            if self.footprint.flops_per_sample is not None:
                row["flops_per_step"] = self.footprint.flops_per_sample * self.global_batch
            row["estimated_memory_bytes"] = self.footprint.peak_bytes
            for part, size in self.footprint.parts.items():
                row[f"estimated_{part}_bytes"] = size
        for group in (*GROUPS, "remedies"):
            for name, value in row.pop(group).items():
                row[f"{group}.{name}"] = value
        row["point_id"] = self.id
        return row

    def _settings(self) -> dict[str, Any]:
        """Return what both the id and the row are made from."""
        settings = asdict(self)
        del settings["obstacle"], settings["footprint"], settings["large"]
        if self.large and self.options.get("compile"):
            settings["options"]["compile_blocks"] = True
        return settings

    def _digest(self, *ignored: str) -> str:
        """Hash the settings, apart from those named."""
        settings = self._settings()
        for name, unset in _UNSET.items():
            if settings[name] == unset:
                del settings[name]
        if self.max_batch:
            ignored += ("batch_per_worker", "global_batch")
        for name in ignored:
            settings.pop(name, None)
        # The other settings are stored beside the id, so a weak secret could be guessed from a fast hash of it.
        text = redact_evident(json.dumps(settings, sort_keys=True))
        return hashlib.sha256(text.encode()).hexdigest()[:12]


def _describe_uneven_batch(point: Point) -> str:
    noun = "workers" if point.tensor_parallel == 1 else "replicas"
    among = f"{point.replicas} {noun}"
    if point.auto_accumulation:
        among += f" with {point.batch_per_worker} each"
    elif point.grad_accumulation > 1:
        among += f" and {point.grad_accumulation} accumulated batches"
    return f"A global batch of {point.global_batch} does not divide among {among}."
