"""Builds the `orchestrator tune` command that `run` suggests at its end."""

import shlex
from collections.abc import Sequence
from typing import Any

from orchestrator.analysis.answers import Curve, CurvePoint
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
    """Return the command that tunes the least efficient point with a cost that a setting can mend, if there is one.

    `flags` and `arguments` are those that `run` was given.
    """
    candidates = _mendable_points(summary)
    if not candidates:
        return None
    curve, point = min(candidates, key=lambda pair: (pair[1].efficiency or 1, -pair[1].workers))
    count_flag = "--gpus" if curve.key.get("device") == "gpu" else "--workers"
    words = ["orchestrator", "tune", count_flag, str(point.workers), *flags]
    for key, value in _narrowing(sweep, curve, point).items():
        words += ["--set", f"{key}={value}"]
    return redact(shlex.join([*words, *arguments]))


def _mendable_points(summary: Summary) -> list[tuple[Curve, CurvePoint]]:
    """Return the points that have a cost for which `tune` has a remedy without side effects."""
    mendable: set[str] = set()
    for remedy in REMEDIES.values():
        if remedy.routes and not remedy.changes:
            mendable.update(remedy.causes)
    points = []
    for curve in summary.curves:
        points += [(curve, point) for point in curve.measured if mendable.intersection(causes_to_mend(point))]
    return points


def _narrowing(sweep: Sweep, curve: Curve, point: CurvePoint) -> dict[str, Any]:
    """Return the settings that narrow a sweep to one of its points. An empty value takes a key out of the sweep."""
    settings = {key: curve.key[key] for key in _ONE_VALUE if len(getattr(sweep, key)) > 1 and key in curve.key}
    if sweep.nodes:
        settings["nodes"] = point.nodes
    if len(sweep.grad_accumulation) > 1:
        settings["grad_accumulation"] = point.grad_accumulation
    # With both batch keys, a sweep has a weak and a strong curve, unless the two together set the accumulation.
    has_both_scalings = sweep.batch_per_worker and sweep.global_batch and not curve.key.get("auto_accumulation")
    for key, scaling in (("batch_per_worker", "weak"), ("global_batch", "strong")):
        if has_both_scalings and curve.scaling != scaling:
            settings[key] = ""
        elif getattr(sweep, key):
            settings[key] = f"{getattr(point, key):.0f}"
    return settings
