"""A trial as it is stored."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from orchestrator.backends import BACKENDS
from orchestrator.results.peaks import peak_flops
from orchestrator.results.redacting import MESSAGES
from orchestrator.secrets import redact, shown
from orchestrator.spec.placement import Placement
from orchestrator.spec.point import UNDECLARED, Point
from orchestrator.spec.result import TimeResult


def trial_id(point: Point, repeat: int, stage: str | None = None) -> str:
    return f"{point.id}-{stage}-{repeat}" if stage else f"{point.id}-{repeat}"


@dataclass(frozen=True)
class TrialRow:
    """A point's result in one round and, unless it was skipped without running, when and where it ran."""

    point: Point
    repeat: int
    result: TimeResult
    placement: Placement = field(default_factory=Placement)
    started_at: datetime | None = None
    trial_s: float | None = None
    looks: int = 1
    is_script: bool = False
    start_id: str | None = None
    stage: str | None = None
    fix: str | None = None
    fix_of: str | None = None

    @property
    def id(self) -> str:
        return trial_id(self.point, self.repeat, self.stage)

    def columns(self) -> dict[str, Any]:
        """Its row of `trials.parquet`, or of `fixes.parquet`, with no secret in it."""
        point, result, backend = self.point, self.result, BACKENDS[self.point.backend]
        row = {name: shown(name, value) for name, value in point.columns().items()}
        if self.is_script and point.precision == "fp32":
            row["precision"] = None  # unless it is observed
        row |= {"tensor_parallel": None} if self.is_script else {"replicas": point.replicas}
        if point.tensor_parallel > 1:
            row["mesh"] = f"{point.replicas} replica{'s' * (point.replicas > 1)} x {point.tensor_parallel} tensor"
        if result.measured:
            row["mfu"] = self._mfu(row.get("flops_per_step"), result.measured.step_time_s)
            row |= {name: value for name, value in vars(result.measured).items() if value is not None}
        row |= {
            "trial_id": self.id,
            "start_id": self.start_id or self.id,
            "repeat": self.repeat,
            "stage": self.stage,
            "looks": self.looks,
            "status": result.status,
            "error": result.error,
            "disturbance": "\n".join(map(str, result.disturbance)) or None,
            "retakes": result.retakes if result.measured else None,
            "asynchronous": backend.asynchronous and point.workers > 1,
            "servers": backend.servers(point.workers, point.options),
            "threads_per_worker": point.threads,
            "started_at": self.started_at,
            "trial_s": self.trial_s,
            "placement": str(self.placement) or None,
            "hardware": self._hardware() or None,
        }
        if self.fix:
            row |= {"fix": self.fix, "fix_of": self.fix_of}
        if point.batch_per_worker == UNDECLARED:  # It is no setting, so it must not tell curves apart.
            row["batch_per_worker"] = row["global_batch"] = None
        if result.measured:
            row["warnings"] = "\n".join(filter(None, (result.measured.warnings, self._crowded()))) or None
        return row | {name: redact(row[name]) for name in MESSAGES if row.get(name)}

    def _mfu(self, flops: float | None, step_time_s: float) -> float | None:
        point = self.point
        precision = "tf32" if point.precision == "fp32" and point.options.get("tf32") else point.precision
        peak = peak_flops(self._hardware(), precision) if self.placement.gpu else None
        return flops / step_time_s / point.workers / peak if flops and peak else None

    def _hardware(self) -> str:
        kinds: set[str] = set()
        for node in (share.node for share in self.placement.shares):
            kinds.update(
                node.hardware.gpus or [node.accelerator_type or "GPU"] if self.placement.gpu else [node.hardware.cpu]
            )
        return " + ".join(sorted(kinds))

    def _crowded(self) -> str | None:
        for share in self.placement.shares:
            cores, threads = share.node.hardware.cores, share.workers * self.point.threads
            if not (self.placement.gpu or self.point.rehearsal) and threads > cores:
                return (
                    f"{share.workers} workers with {threads} compute threads shared {cores} cores, "
                    "so they took turns: more cores would scale better."
                )
        return None
