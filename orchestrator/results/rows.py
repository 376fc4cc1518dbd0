"""Turns a trial's point, placement and result into its row of `trials.parquet`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from orchestrator.backends import BACKENDS
from orchestrator.results.redacting import MESSAGES
from orchestrator.secrets import redact, shown
from orchestrator.simulated_gpu.gpus import GPUS
from orchestrator.spec.note import Note, Word
from orchestrator.spec.peaks import peak_flops
from orchestrator.spec.placement import Placement
from orchestrator.spec.point import UNDECLARED, Point
from orchestrator.spec.result import TimeResult


def trial_id(point: Point, repeat: int, stage: str | None = None) -> str:
    return f"{point.id}-{stage}-{repeat}" if stage else f"{point.id}-{repeat}"


@dataclass(frozen=True)
class TrialRow:
    """Holds a point's result in one round and, unless it was skipped without running, when and where it ran."""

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

    @property
    def shown_error(self) -> str:
        """The trial's error, with no secret in it."""
        return redact(self.result.error or "")

    def columns(self, word: Word) -> dict[str, Any]:
        """Return the row of `trials.parquet`, or of `fixes.parquet`, with no secret in it."""
        # What a trial observed, such as a script's precision, outranks what the sweep asked for.
        row = self._settings()
        row |= self._measurements(row.get("flops_per_step"), word)
        row |= self._circumstances()
        if self.point.gpu_type:  # A trial's warnings reach the terminal, the JSON and the report, of `tune` too.
            unpriced = Note("trial.simulated", gpu_type=self.point.gpu_type)
            simulated = word(Note("simulation.not_measured") if self.point.priced_gpu else unpriced)
            row["warnings"] = "\n".join(filter(None, (simulated, row.get("warnings"))))
        if self.fix:
            row["fix"] = self.fix
            row["fix_of"] = self.fix_of
        if self.point.batch_per_worker == UNDECLARED:  # It is no setting, so it must not tell curves apart.
            row["batch_per_worker"] = None
            row["global_batch"] = None
        for name in MESSAGES:
            if row.get(name):
                row[name] = redact(row[name])
        return row

    def _settings(self) -> dict[str, Any]:
        """Return the columns for the point's settings. What a script decides for itself is null until observed."""
        point = self.point
        row = {name: shown(name, value) for name, value in point.columns().items()}
        row["threads_per_worker"] = None if point.launcher_threads else point.threads
        if self.is_script:
            row["tensor_parallel"] = None
            if point.precision == "fp32":
                row["precision"] = None
        else:
            row["replicas"] = point.replicas
        if point.tensor_parallel > 1:
            noun = "replica" if point.replicas == 1 else "replicas"
            row["mesh"] = f"{point.replicas} {noun} x {point.tensor_parallel} tensor"
        return row

    def _measurements(self, flops_per_step: float | None, word: Word) -> dict[str, Any]:
        """Return the columns for what was measured, with notes worded, or nothing if the trial measured nothing."""
        measured = self.result.measured
        if not measured:
            return {}
        row = {name: value for name, value in vars(measured).items() if value is not None}
        row.setdefault("mfu", self._mfu(flops_per_step, measured.step_time_s, measured.notes))
        row["warnings"] = _lines([*measured.warnings, *self._crowding_warnings()], word)
        row["notes"] = _lines(measured.notes, word)
        row["assumes"] = _lines(measured.assumes, word)
        return row

    def _circumstances(self) -> dict[str, Any]:
        """Return which trial this was, how it ended, and when and where it ran."""
        point = self.point
        result = self.result
        backend = BACKENDS[point.backend]
        return {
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
            "started_at": self.started_at,
            "trial_s": self.trial_s,
            "placement": str(self.placement) or None,
            "hardware": self._hardware() or None,
        }

    def _mfu(self, flops_per_step: float | None, step_time_s: float, notes: Sequence[Note]) -> float | None:
        """Return the model FLOPs utilisation: the share of the GPUs' peak that the step's arithmetic used."""
        if not flops_per_step or not self.placement.gpu:
            return None
        precision = self.point.precision
        if Note("trial.tf32") in notes:
            precision = "tf32"
        peak = peak_flops(self._hardware(), precision)
        if not peak:
            return None
        return flops_per_step / step_time_s / self.point.workers / peak

    def _hardware(self) -> str:
        """Name the kinds of GPU that the trial ran on, or else its kinds of processor."""
        if self.point.priced_gpu:
            return GPUS[self.point.priced_gpu].name
        kinds: set[str] = set()
        for share in self.placement.shares:
            node = share.node
            if self.placement.gpu:
                kinds.update(node.hardware.gpus or [node.accelerator_type or "GPU"])
            else:
                kinds.add(node.hardware.cpu)
        return " + ".join(sorted(kinds))

    def _crowding_warnings(self) -> list[Note]:
        """Warn if, on some node, workers that compute on the CPU had more threads than it has cores."""
        if self.placement.gpu or self.point.rehearsal:
            return []
        for share in self.placement.shares:
            cores = share.node.hardware.cores
            measured = self.result.measured
            each = measured and measured.threads_per_worker if self.point.launcher_threads else self.point.threads
            threads = share.workers * (each or 1)
            if threads > cores:
                return [Note("trial.crowded", workers=share.workers, threads=threads, cores=cores)]
        return []


def _lines(notes: Sequence[Note], word: Word) -> str | None:
    """Return the distinct notes as sentences, one a line, or None if there are none."""
    return "\n".join(dict.fromkeys(map(word, notes))) or None
