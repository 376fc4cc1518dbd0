"""The `tune` line that `run` ends with."""

import shlex
from collections.abc import Sequence

from orchestrator.analysis.summary import Summary
from orchestrator.diagnosis.fixes import causes_to_mend
from orchestrator.remedies.table import REMEDIES
from orchestrator.secrets import redact
from orchestrator.sweep.model import Sweep

_ONE_VALUE = (
    "workload",
    "backend",
    "device",
    "accelerator_type",
    "model_size",
    "precision",
    "cpus_per_worker",
    "tensor_parallel",
)


def tune_line(summary: Summary, sweep: Sweep, flags: Sequence[str], arguments: Sequence[str]) -> str | None:
    """For the least efficient point with a cost that a setting can mend. `flags` and `arguments` are those of `run`."""
    mendable = {cause for each in REMEDIES.values() if each.routes and not each.changes for cause in each.causes}
    points = [
        (curve, point) for curve in summary.curves for point in curve.measured if mendable & {*causes_to_mend(point)}
    ]
    if not points:
        return None
    curve, point = min(points, key=lambda pair: (pair[1].efficiency or 1, -pair[1].workers))
    chosen = {key: curve.key[key] for key in _ONE_VALUE if getattr(sweep, key)[1:] and key in curve.key}
    chosen |= {"nodes": point.nodes} if sweep.nodes else {}
    chosen |= {"grad_accumulation": point.grad_accumulation} if sweep.grad_accumulation[1:] else {}
    for key, scaling in (("batch_per_worker", "weak"), ("global_batch", "strong")):
        if getattr(sweep, key):
            held = (
                curve.scaling == scaling
                or curve.key.get("auto_accumulation")
                or not (sweep.batch_per_worker and sweep.global_batch)
            )
            chosen[key] = f"{getattr(point, key):.0f}" if held else ""
    count = ["--gpus" if curve.key.get("device") == "gpu" else "--workers", str(point.workers)]
    settings = [word for key, value in chosen.items() for word in ("--set", f"{key}={value}")]
    return redact(shlex.join(["orchestrator", "tune", *count, *flags, *settings, *arguments]))
