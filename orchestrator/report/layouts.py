"""The best layout of each worker count, as a table and its reasons."""

from dataclasses import dataclass

from orchestrator.analysis import labels
from orchestrator.analysis.layouts import candidates, job_of
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import counted, figure, size
from orchestrator.report.text import Grid, Line

_LAYOUT_KEYS = {"tensor_parallel", "max_batch", "options.shard_size", "options.activation_checkpointing"}
_MOST_ROWS = 40
_MOST_TIES = 3


@dataclass(frozen=True)
class Layouts:
    grid: Grid
    lines: tuple[Line, ...]


def asks_about_layouts(summary: Summary) -> bool:
    """In any other sweep the advice names the best configuration."""
    keys = [curve.key for curve in summary.curves]
    return bool(summary.best_layouts) and any(
        _LAYOUT_KEYS & key.keys() or str(key.get("workload")).startswith("hf:") for key in keys
    )


def layouts(summary: Summary) -> Layouts | None:
    if not asks_about_layouts(summary):
        return None
    groups, noun = candidates(summary.curves), summary.worker_noun
    differing = labels.varying(curve.key for curve in summary.curves)
    jobs = labels.varying(job_of(curve.key) for curve in summary.curves)
    shown = (differing | {"backend", "batch_per_worker"}) - {"max_batch"}
    rows, lines = [], []
    for best, ((curve, _), *others) in zip(summary.best_layouts, groups, strict=True):
        for one in (best, *best.ties[:_MOST_TIES]):
            rows.append(
                {
                    f"{noun}s": one.workers if one is best else "tie",
                    "layout": labels.label(one.key, shown),
                    "throughput": labels.rate(one.samples_per_s, curve.unit),
                    "tokens/s": (one.tokens_per_s and curve.unit != "tokens" and figure(one.tokens_per_s, 3)) or None,
                    "MFU": one.mfu and f"{one.mfu:.0%}",
                    "memory": one.peak_memory_bytes and size(one.peak_memory_bytes),
                    "best of": len(others) + 1 if one is best else None,
                }
            )
        if best.why:
            where = ", ".join(filter(None, [labels.label(best.key, jobs), counted(best.workers, noun)]))
            lines.append(Line(f"{where}: {best.why[0].lower()}{best.why[1:]}"))
    total = sum(1 + len(best.ties) for best in summary.best_layouts)
    return Layouts(Grid.of(rows[:_MOST_ROWS], total), tuple(lines[-_MOST_TIES:]))
