"""The points of a sweep that has not run, and how long it should take."""

from itertools import chain
from typing import Any

from orchestrator import quantities as words
from orchestrator.report.terminal import show_grid, standard_output
from orchestrator.report.text import Grid
from orchestrator.results.schema import FORMAT_VERSION
from orchestrator.runner.estimate import Estimate
from orchestrator.secrets import shown
from orchestrator.spec.footprint import PARTS
from orchestrator.spec.point import Point

_MOST_ROWS = 200
_ALWAYS = ("backend", "workers", "batch_per_worker")
_NOT_SETTINGS = ("point_id", "skipped", "fits", "flops_per_step", "link_bits", "estimated_")
"""How the names of the columns begin that follow from the settings."""


def document(estimate: Estimate) -> dict[str, Any]:
    """Return the JSON of a dry run: the points, and the ranges of trials, seconds and GPU-hours."""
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
    """Print the points that a sweep would run, and how many trials and how much time they should take."""
    console = standard_output()
    content = document(estimate)
    show_grid(console, _grid(content["points"]))
    console.print(f"\n{_extent(content['points'], estimate)}")
    if not estimate.bounded:
        console.print("On a noisy job the search takes more trials than that; `budget` sets a limit.")
    if estimate.gpus:
        hours = _range(*map(words.figure, content["gpu_hours"]))
        console.print(f"It holds {words.counted(estimate.gpus, 'GPU')} throughout: {hours} GPU-hours.")


def _grid(points: list[dict[str, Any]]) -> Grid:
    """Tabulate the settings that tell the points apart, and their estimated memory."""
    columns = []
    for name in dict.fromkeys(chain.from_iterable(points)):
        varies = len({str(point.get(name)) for point in points}) > 1
        if name in _ALWAYS or (varies and not name.startswith(_NOT_SETTINGS)):
            columns.append(name)
    rows = []
    for point in points[:_MOST_ROWS]:
        settings = {name.removeprefix("options."): point.get(name) for name in columns}
        rows.append(settings | _memory(point))
    return Grid.of(rows, len(points))


def _extent(points: list[dict[str, Any]], estimate: Estimate) -> str:
    counted = words.counted(len(points), "point")
    skipped = sum(bool(point["skipped"]) for point in points)
    if skipped:
        counted += f" ({skipped} skipped)"
    trials = _range(*(f"{count:,}" for count in estimate.trials))
    time = _range(*map(words.duration, estimate.seconds))
    return f"{counted}, {trials} trials: about {time}, and more if the job is slow to build or to step."


def _range(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def _fits(point: Point, estimate: Estimate) -> bool | None:
    limit = estimate.memory_bytes.get(point.id)
    return point.footprint.peak_bytes <= limit if limit and point.footprint else None


def _memory(point: dict[str, Any]) -> dict[str, Any]:
    """Return the cells of a point's estimated memory, and of whether it will run."""
    cells = {part: _size(point.get(f"estimated_{part}_bytes")) for part in PARTS}
    cells["peak"] = _size(point.get("estimated_memory_bytes"))
    if point["fits"] is None:
        fits = None
    elif point["fits"]:
        fits = "yes"
    elif point["skipped"]:
        fits = "no"
    else:
        fits = "hardly"  # It is over the limit by less than the estimate's error, so it is tried.
    return cells | {"fits": fits, "skipped": None if fits == "no" else point["skipped"]}


def _size(count_bytes: int | None) -> str | None:
    return None if count_bytes is None else words.size(count_bytes)
