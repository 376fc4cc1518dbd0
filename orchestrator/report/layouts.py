"""The best layout of each worker count, as a table and its reasons."""

from dataclasses import dataclass

from orchestrator.analysis import labels
from orchestrator.analysis.answers import LayoutPoint
from orchestrator.analysis.layouts import candidates, job_of
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import counted, figure, size
from orchestrator.report.text import Grid, Line
from orchestrator.report.wording import word

_LAYOUT_KEYS = {"tensor_parallel", "max_batch", "options.shard_size", "options.activation_checkpointing"}
_MOST_ROWS = 40
_MOST_TIES = 3
_MOST_REASONS = 3


@dataclass(frozen=True)
class Layouts:
    grid: Grid
    lines: tuple[Line, ...]


def asks_about_layouts(summary: Summary) -> bool:
    """Return whether the report should show best layouts, as it does for large models.

    These are sweeps of an `hf:` workload, or with tensor parallelism, sharding, checkpointing or the largest batch.
    """
    keys = [curve.key for curve in summary.curves]
    return bool(summary.best_layouts) and any(
        _LAYOUT_KEYS & key.keys() or str(key.get("workload")).startswith("hf:") for key in keys
    )


def layouts(summary: Summary) -> Layouts | None:
    """Return the table of best layouts and why others are slower, or None if the sweep is not about layouts."""
    if not asks_about_layouts(summary):
        return None
    return Layouts(_grid(summary), _reasons(summary))


def _grid(summary: Summary) -> Grid:
    """Tabulate each best layout, followed by those that tie with it."""
    workers = f"{summary.worker_noun}s"
    differing = labels.varying(curve.key for curve in summary.curves)
    shown = (differing | {"backend", "batch_per_worker"}) - {"max_batch"}
    rows = []
    for best, group in zip(summary.best_layouts, candidates(summary.curves), strict=True):
        unit = group[0].curve.unit
        rows.append({workers: best.workers, **_cells(best, shown, unit), "best of": len(group)})
        for tie in best.ties[:_MOST_TIES]:
            rows.append({workers: "tie", **_cells(tie, shown, unit), "best of": None})
    total = sum(1 + len(best.ties) for best in summary.best_layouts)
    return Grid.of(rows[:_MOST_ROWS], total)


def _cells(layout: LayoutPoint, shown: set[str], unit: str) -> dict[str, object]:
    return {
        "layout": labels.label(layout.key, shown),
        "throughput": labels.rate(layout.samples_per_s, unit),
        "tokens/s": figure(layout.tokens_per_s, 3) if layout.tokens_per_s and unit != "tokens" else None,
        "MFU": f"{layout.mfu:.0%}" if layout.mfu else None,
        "memory": size(layout.peak_memory_bytes) if layout.peak_memory_bytes else None,
    }


def _reasons(summary: Summary) -> tuple[Line, ...]:
    """Say why the slower layouts lose, for the last few worker counts."""
    differing = labels.varying(job_of(curve.key) for curve in summary.curves)
    lines = []
    for best in summary.best_layouts:
        if best.why:
            where = labels.joined(labels.label(best.key, differing), counted(best.workers, summary.worker_noun))
            why = word(best.why)
            lines.append(Line(f"{where}: {why[0].lower()}{why[1:]}"))
    return tuple(lines[-_MOST_REASONS:])
