"""The points of a sweep that has not run, and how long it should take."""

from typing import Any

from rich.table import Column, Table
from rich.text import Text

from orchestrator.analysis import words
from orchestrator.engine.estimate import Estimate
from orchestrator.report import labels
from orchestrator.report.terminal import standard_output
from orchestrator.secrets import shown

_MOST_ROWS = 200
_ALWAYS = ("backend", "workers", "batch_per_worker")


def document(estimate: Estimate) -> dict[str, Any]:
    return {
        "points": [shown("", point.columns()) | {"skipped": why} for point, why in estimate.points],
        "trials": estimate.trials,
        "seconds": estimate.seconds,
        "gpu_hours": [estimate.gpus * seconds / 3600 for seconds in estimate.seconds],
    }


def show(estimate: Estimate) -> None:
    console, found = standard_output(), document(estimate)
    rows = found["points"]
    names = dict.fromkeys(name for row in rows for name in row if name not in ("point_id", "skipped"))
    varied = [name for name in names if name in _ALWAYS or len({str(row.get(name)) for row in rows}) > 1]
    varied += ["skipped"] if any(row["skipped"] for row in rows) else []
    table = Table(*(Column(Text(name)) for name in varied), box=None, pad_edge=False)
    for row in rows[:_MOST_ROWS]:
        table.add_row(*(Text("" if row.get(name) is None else labels.plain(str(row[name]))) for name in varied))
    console.print(table)
    if len(rows) > _MOST_ROWS:
        console.print(f"and {len(rows) - _MOST_ROWS:,} more, which --json lists")
    skipped = sum(bool(row["skipped"]) for row in rows)
    console.print(
        f"\n{words.counted(len(rows), 'point')}{f' ({skipped} skipped)' if skipped else ''}, "
        f"{_range(*(f'{count:,}' for count in estimate.trials))} trials: about "
        f"{_range(*map(words.duration, estimate.seconds))}, and more if the job is slow to build or to step."
    )
    if estimate.gpus:
        hours = _range(*map(words.figure, found["gpu_hours"]))
        console.print(f"It holds {words.counted(estimate.gpus, 'GPU')} throughout: {hours} GPU-hours.")


def _range(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"
