"""A script chooses its own backend and batch, so its curve's settings are put right from what its trials counted."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from orchestrator.spec.point import UNDECLARED, Point

SAME_BATCH = 1.05  # 64 divided among 3 workers makes 63.


def relabel(rows: Sequence[tuple[Point, dict[str, Any]]]) -> None:
    """The rows of one curve, each with its point, are changed in place. They remain one curve."""
    asked = rows[0][0]
    backend = next((row["backend"] for _, row in rows if row["backend"] != asked.backend), asked.backend)
    counted = _counted(rows)
    _reconcile([row for _, row in rows if row["status"] == "ok"])
    for point, row in rows:
        if counted:
            nearest = counted.get(point.workers) or next(iter(counted.values())).changed(workers=point.workers)
        else:
            nearest = point
        row |= {name: getattr(nearest, name) for name in ("scaling", "grad_accumulation", "auto_accumulation")}
        known = nearest.batch_per_worker != UNDECLARED
        row |= {name: getattr(nearest, name) if known else None for name in ("batch_per_worker", "global_batch")}
        row["backend"] = backend


def _reconcile(rows: Sequence[dict[str, Any]]) -> None:
    """Rows with no `replicas` are from a release that missed mixed precision, and summed ranks that share a batch."""
    old, new = ([row for row in rows if bool(row.get("replicas")) == known] for known in (False, True))
    for row in old if new else ():
        row["precision"] = new[0]["precision"]
        again = [each["samples_per_step"] for each in new if each["workers"] == row["workers"]]
        shared = row["workers"] > 1 and any(each["replicas"] < each["workers"] for each in new)
        if shared or (again and not 1 / 1.2 < row["samples_per_step"] / again[0] < 1.2):
            row |= {
                "status": "skipped",
                "error": "An earlier release miscounted its samples. Run again to measure it anew.",
            }


def _counted(rows: Sequence[tuple[Point, dict[str, Any]]]) -> dict[int, Point]:
    """By worker count. Empty unless every trial was counted, and they hold one of the batch keys."""
    found: dict[int, tuple[int, int, int]] = {}
    for point, row in sorted(rows, key=lambda pair: pair[0].workers):
        if row["status"] == "ok":
            if not row.get("counted_batch"):
                return {}
            batch, steps = row["counted_batch"], row["counted_accumulation"]
            found[point.workers] = max(
                found.get(point.workers, (0, 0, 0)), (batch * steps * row["replicas"], batch, steps)
            )
    if not found:
        return {}
    totals, batches, accumulations = (set(values) for values in zip(*found.values(), strict=True))
    asked = rows[0][0]
    held = max(totals) <= SAME_BATCH * min(totals) and (len(found) > 1 or asked.scaling == "strong")
    if held and 1 in (len(batches), len(accumulations)):
        auto = len(accumulations) > 1 or (asked.auto_accumulation and len(batches) == 1)
        kind: dict[str, Any] = {"scaling": "strong", "auto_accumulation": auto, "global_batch": found[min(found)][0]}
    elif len(batches) == len(accumulations) == 1:
        kind = {"scaling": "weak", "auto_accumulation": False}
    else:
        return {}
    counted = {}
    for workers, (total, batch, steps) in found.items():
        point = replace(asked, workers=workers, batch_per_worker=batch, grad_accumulation=steps, global_batch=total)
        counted[workers] = replace(point, **kind)
    return counted
