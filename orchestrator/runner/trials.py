"""From a point to its trial, and from the trial's outcome to its row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from orchestrator.backends import BACKENDS
from orchestrator.node.combine import Outcome
from orchestrator.node.hardware import Hardware
from orchestrator.results.store import trial_id
from orchestrator.secrets import redact, shown
from orchestrator.spec.point import Point
from orchestrator.spec.trial import SCRIPT_TASK, Trial
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import Placement
from orchestrator.sweep.points import UNDECLARED
from orchestrator.sweep.script_kind import detect
from orchestrator.sweep.script_line import script_argv


@dataclass(frozen=True)
class Attempt:
    """A trial's outcome and, unless it was skipped without running, when and where it ran."""

    outcome: Outcome
    placement: Placement | None = None
    started_at: datetime | None = None
    seconds: float | None = None


def threads(point: Point) -> int:
    given = point.env.get("OMP_NUM_THREADS", "")
    return max(1, int(given) if given.isdigit() else math.floor(point.cpus_per_worker))


def trial_of(sweep: Sweep, point: Point, repeat: int = 0) -> Trial:
    trial = Trial(
        workload=point.workload,
        backend=point.backend,
        device=point.device,
        workers=point.workers,
        batch_per_worker=point.batch_per_worker,
        grad_accumulation=point.grad_accumulation,
        model_size=point.model_size,
        precision=point.precision,
        params=point.params,
        options=point.options,
        env=point.env,
        threads=threads(point),
        seed=(sweep.seed + repeat) % 2**32,
        seconds=sweep.seconds,
        timeout_s=sweep.timeout,
        explain=sweep.explain,
    )
    if sweep.script:
        kind = detect(sweep.script, sweep.base_dir)
        trial = replace(trial, task=SCRIPT_TASK, script=tuple(script_argv(sweep.script, point)), count=sweep.count)
        pins_gpu = kind.pins_gpu and point.device == "gpu"
        return replace(trial, folder=str(sweep.base_dir), pins_gpu=pins_gpu, env=kind.env | point.env)
    return trial


def row_of(point: Point, repeat: int, looks: int, attempt: Attempt, hardware: Mapping[str, Hardware]) -> dict[str, Any]:
    outcome, backend = attempt.outcome, BACKENDS[point.backend]
    row = {name: shown(name, value) for name, value in point.columns().items()} | outcome.measured
    row |= {
        "trial_id": trial_id(point, repeat),
        "repeat": repeat,
        "looks": looks,
        "status": outcome.status,
        "error": outcome.error,
        "asynchronous": backend.asynchronous and point.workers > 1,
        "servers": backend.servers(point.workers, point.options),
        "threads_per_worker": threads(point),
        "started_at": attempt.started_at,
        "trial_s": attempt.seconds,
    }
    if point.batch_per_worker == UNDECLARED:  # It is no setting, so it must not tell curves apart.
        row["batch_per_worker"] = row["global_batch"] = None
    if attempt.placement:
        row |= {"placement": str(attempt.placement), "hardware": _kinds(attempt.placement, hardware)}
        if outcome.status == "ok" and (crowded := _crowded(point, attempt.placement, hardware)):
            row["warnings"] = "\n".join(filter(None, (row.get("warnings"), crowded)))
    return row | {name: redact(row[name]) for name in ("error", "warnings", "notes") if row.get(name)}


def _kinds(placement: Placement, hardware: Mapping[str, Hardware]) -> str:
    kinds: set[str] = set()
    for share in placement.shares:
        machine = hardware[share.node.id]
        kinds |= set(machine.gpus or [share.node.accelerator_type or "GPU"]) if placement.gpu else {machine.cpu}
    return " + ".join(sorted(kinds))


def _crowded(point: Point, placement: Placement, hardware: Mapping[str, Hardware]) -> str | None:
    for share in placement.shares:
        cores = hardware[share.node.id].cores
        if not placement.gpu and share.workers * threads(point) > cores:
            return (
                f"{share.workers} workers with {share.workers * threads(point)} compute threads shared {cores} cores, "
                "so they took turns: more cores would scale better."
            )
    return None
