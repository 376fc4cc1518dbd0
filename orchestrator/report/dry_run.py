"""The points of a sweep that has not run, and how long it should take."""

from typing import Any

from orchestrator.analysis import words
from orchestrator.report.terminal import show_grid, standard_output
from orchestrator.report.text import Grid
from orchestrator.results.schema import FORMAT_VERSION
from orchestrator.runner.estimate import Estimate
from orchestrator.secrets import shown
from orchestrator.spec.footprint import PARTS
from orchestrator.spec.point import Point

_MOST_ROWS = 200
_ALWAYS = ("backend", "workers", "batch_per_worker")


def document(estimate: Estimate) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "points": [
            shown("", point.columns()) | {"fits": _fits(point, estimate), "skipped": why}
            for point, why in estimate.points
        ],
        "trials": estimate.trials,
        "seconds": estimate.seconds,
        "gpu_hours": [estimate.gpus * seconds / 3600 for seconds in estimate.seconds],
    }


def show(estimate: Estimate) -> None:
    console, found = standard_output(), document(estimate)
    rows = found["points"]
    derived = ("point_id", "skipped", "fits", "flops_per_step", "link_bits", "estimated_")
    names = dict.fromkeys(name for row in rows for name in row if not name.startswith(derived))
    varied = [name for name in names if name in _ALWAYS or len({str(row.get(name)) for row in rows}) > 1]
    cells = [
        {name.removeprefix("options."): row.get(name) for name in varied} | _memory(row) for row in rows[:_MOST_ROWS]
    ]
    show_grid(console, Grid.of(cells, len(rows)))
    skipped = sum(bool(row["skipped"]) for row in rows)
    console.print(
        f"\n{words.counted(len(rows), 'point')}{f' ({skipped} skipped)' if skipped else ''}, "
        f"{_range(*(f'{count:,}' for count in estimate.trials))} trials: about "
        f"{_range(*map(words.duration, estimate.seconds))}, and more if the job is slow to build or to step."
    )
    if not estimate.bounded:
        console.print("On a noisy job the search takes more trials than that; `budget` sets a limit.")
    if estimate.gpus:
        hours = _range(*map(words.figure, found["gpu_hours"]))
        console.print(f"It holds {words.counted(estimate.gpus, 'GPU')} throughout: {hours} GPU-hours.")


def _range(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def _fits(point: Point, estimate: Estimate) -> bool | None:
    limit = estimate.memory_bytes.get(point.id)
    return point.footprint.peak_bytes <= limit if limit and point.footprint else None


def _memory(row: dict[str, Any]) -> dict[str, Any]:
    sizes = {part: row.get(f"estimated_{part}_bytes") for part in (*PARTS, "memory")}
    cells = {part.replace("memory", "peak"): None if size is None else words.size(size) for part, size in sizes.items()}
    fits = {True: "yes", False: "no" if row["skipped"] else "hardly"}.get(row["fits"])
    return cells | {"fits": fits, "skipped": None if fits == "no" else row["skipped"]}
