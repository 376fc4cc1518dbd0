"""The map of batch by model size, and the frontier between faster and not."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import placed
from orchestrator.report.charts.figure import BLUE, INK, ORANGE, Figure, marks, panel
from orchestrator.report.charts.grouping import group, scaling_of, subject
from orchestrator.report.text import spaced

Cells = list[tuple[Curve, CurvePoint]]
CellsByPosition = dict[tuple[int, int], tuple[Curve, CurvePoint]]
"""The cells that are drawn, by column and row."""

_MOST_COLUMNS = 8
_MOST_ROWS = 10
_MARKS = {"oom": "OOM", "failed": "failed", "timeout": "time", "skipped": "-"}
_CAPTION = (
    "Speed-up for each batch and model size: blue is faster than the baseline, orange slower. The black line is the "
    "break-even frontier: it parts the cells above 1x from those below. A ? marks an inconclusive cell."
)


def break_even(summary: Summary) -> Figure:
    differing = labels.varying(curve.key for curve in summary.curves)
    maps: list[Cells] = []
    for curves in group(summary.curves, {"model_size", *labels.BATCHES}):
        maps += _maps(curves)
    if len(maps) > Figure.most:  # Keep those that have a frontier, and of these the fullest.
        maps.sort(key=lambda cells: (not _has_frontier(cells), -len(cells)))
    draw = partial(_draw, differing=differing, noun=summary.worker_noun)
    return Figure("break-even", "Break-even", _CAPTION, maps, draw)


def _maps(curves: list[Curve]) -> list[Cells]:
    """Group the points into heat maps, one for each workers, nodes and baseline, keeping those with several cells.

    A map with no speed-up in any cell is dropped too.
    """
    by_placement: dict[tuple[int, int | None, int | None], Cells] = defaultdict(list)
    for curve in curves:
        baseline = curve.baseline
        for point in curve.points:
            if baseline and point is not baseline:
                by_placement[point.workers, point.nodes, curve.baseline_workers].append((curve, point))
    return [cells for cells in by_placement.values() if len(cells) > 1 and _speedups(cells)]


def _speedups(cells: Cells) -> list[float]:
    return [point.speedup for _, point in cells if point.speedup]


def _has_frontier(cells: Cells) -> bool:
    return min(_speedups(cells)) <= 1 < max(_speedups(cells))


def _draw(cells: Cells, differing: set[str], noun: str) -> Any:
    first, place = cells[0]
    batch_name = "global_batch" if first.scaling == "strong" else "batch_per_worker"
    batches = spaced(_in_order(curve.key.get(batch_name) for curve, _ in cells), _MOST_COLUMNS)
    sizes = spaced(_in_order(curve.key.get("model_size") for curve, _ in cells), _MOST_ROWS)
    grid = _grid(cells, batch_name, batches, sizes)
    x = _axis(alt.X, "x", batch_name.replace("_", " "), batches)
    y = _axis(alt.Y, "y", "model size", sizes)
    layers = _layers(grid, x, y, _shade(first, place), font_size=14 if len(batches) < 6 else 11)

    title = f"{placed(place.workers, place.nodes, noun)} against {first.baseline_workers:,}{scaling_of(first)}"
    subtitle = subject([curve for curve, _ in cells], differing)
    if len(grid) < len(cells):
        subtitle += f" ({len(grid)} of {len(cells):,} cells)"
    return panel(layers, title, subtitle, height=min(230, 80 * len(sizes)))


def _grid(cells: Cells, batch_name: str, batches: list[Any], sizes: list[Any]) -> CellsByPosition:
    grid = {}
    for curve, point in cells:
        batch = curve.key.get(batch_name)
        size = curve.key.get("model_size")
        if batch in batches and size in sizes:
            grid[batches.index(batch), sizes.index(size)] = (curve, point)
    return grid


def _shade(curve: Curve, point: CurvePoint) -> Any:
    """Colour by the logarithm of speed-up: white at 1x, and nearly full blue at perfect scaling."""
    perfect = max(1, math.log2(point.workers / (curve.baseline_workers or 1)))
    scale = alt.Scale(domain=[-1.5, 0, perfect * 1.5], range=[ORANGE, "#f7f7f7", BLUE], clamp=True, interpolate="rgb")
    return alt.Color("shade:Q", scale=scale, legend=None)


def _layers(grid: CellsByPosition, x: Any, y: Any, shade: Any, font_size: int) -> list[Any]:
    centres = [_cell(*position, *cell) for position, cell in grid.items()]
    corners = [centre | {"x": centre["x"] - 0.5, "y": centre["y"] - 0.5} for centre in centres]
    frontier = _frontier({position: point.speedup for position, (_, point) in grid.items() if point.speedup})
    span = (x, y, alt.X2("x2:Q"), alt.Y2("y2:Q"))
    return [
        marks("rect", corners, *span, shade, tips=True, stroke="white"),
        marks("text", centres, x, y, alt.Text("text:N"), color=INK, fontSize=font_size),
        marks("rule", frontier, *span, color=INK, strokeWidth=3, strokeCap="square"),
    ]


def _in_order(values: Iterator[Any]) -> list[Any]:
    distinct = list(dict.fromkeys(values))
    return sorted(distinct) if all(isinstance(value, int | float) for value in distinct) else distinct


def _axis(channel: Any, field: str, title: str, values: list[Any]) -> Any:
    names = json.dumps(["" if value is None else labels.plain(value) for value in values])
    axis = alt.Axis(
        values=list(range(len(values))), labelExpr=f"{names}[datum.value]", grid=False, domain=False, labelFlush=False
    )
    scale = alt.Scale(domain=[-0.5, len(values) - 0.5], nice=False, zero=False)
    return channel(f"{field}:Q", title=title, scale=scale, axis=None if values == [None] else axis)


def _cell(x: int, y: int, curve: Curve, point: CurvePoint) -> dict[str, Any]:
    text = labels.times(point.speedup) if point.speedup else _MARKS.get(point.status, point.status)
    where = labels.label(curve.key, {"model_size", *labels.BATCHES})
    return {
        "x": x,
        "y": y,
        "x2": x + 0.5,
        "y2": y + 0.5,
        "shade": math.log2(point.speedup or 1),
        "text": text + ("?" if point.verdict == "inconclusive" else ""),
        "tip": f"{where}: {labels.speedup(point)} {point.verdict or point.status}",
    }


def _frontier(speedups: dict[tuple[int, int], float]) -> Iterator[dict[str, float]]:
    """Yield the edge between any two neighbouring cells of which only one is above 1x."""
    for (x, y), speedup in speedups.items():
        if (speedup > 1) != (speedups.get((x + 1, y), speedup) > 1):
            yield {"x": x + 0.5, "x2": x + 0.5, "y": y - 0.5, "y2": y + 0.5}
        if (speedup > 1) != (speedups.get((x, y + 1), speedup) > 1):
            yield {"x": x - 0.5, "x2": x + 0.5, "y": y + 0.5, "y2": y + 0.5}
