"""The map of batch by model size, and the frontier between faster and not."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import altair as alt

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import placed
from orchestrator.report.charts.figure import BLUE, INK, ORANGE, Figure, marks, panel
from orchestrator.report.charts.grouping import group, scaling_of, subject
from orchestrator.report.text import spaced

Cells = list[tuple[Curve, CurvePoint]]

_MOST_COLUMNS, _MOST_ROWS = 8, 10
_MARKS = {"oom": "OOM", "failed": "failed", "timeout": "time", "skipped": "-"}
_CAPTION = (
    "Speed-up for each batch and model size: blue is faster than the baseline, orange slower. The black line is the "
    "break-even frontier: it parts the cells above 1x from those below. A ? marks an inconclusive cell."
)


def break_even(summary: Summary) -> Figure:
    differing = labels.varying(curve.key for curve in summary.curves)
    maps: list[Cells] = []
    for curves in group(summary.curves, {"model_size", *labels.BATCHES}):
        places: dict[tuple[int, int | None, int | None], Cells] = defaultdict(list)
        for curve in curves:
            baseline = curve.baseline
            for point in curve.points:
                if baseline and point is not baseline:
                    places[point.workers, point.nodes, curve.baseline_workers].append((curve, point))
        maps += [cells for cells in places.values() if len(cells) > 1 and any(point.speedup for _, point in cells)]
    if len(maps) > Figure.most:  # Keep those that have a frontier, and of these the fullest.
        maps.sort(key=lambda cells: (len({p.speedup > 1 for _, p in cells if p.speedup}) < 2, -len(cells)))
    return Figure(
        "break-even", "Break-even", _CAPTION, maps, lambda cells: _draw(cells, differing, summary.worker_noun)
    )


def _draw(cells: Cells, differing: set[str], noun: str) -> Any:
    first, place = cells[0]
    batch = "global_batch" if first.scaling == "strong" else "batch_per_worker"
    batches = spaced(_in_order(curve.key.get(batch) for curve, _ in cells), _MOST_COLUMNS)
    sizes = spaced(_in_order(curve.key.get("model_size") for curve, _ in cells), _MOST_ROWS)
    grid = {
        (batches.index(curve.key.get(batch)), sizes.index(curve.key.get("model_size"))): (curve, point)
        for curve, point in cells
        if curve.key.get(batch) in batches and curve.key.get("model_size") in sizes
    }
    x = _axis(alt.X, "x", "global batch" if batch == "global_batch" else "batch per worker", batches)
    y = _axis(alt.Y, "y", "model size", sizes)
    values = [_cell(column, row, *cell) for (column, row), cell in grid.items()]
    reach = max(1, math.log2(place.workers / (first.baseline_workers or 1)))
    shade = alt.Scale(domain=[-1.5, 0, reach * 1.5], range=[ORANGE, "#f7f7f7", BLUE], clamp=True, interpolate="rgb")
    corners = [value | {"x": value["x"] - 0.5, "y": value["y"] - 0.5} for value in values]
    frontier = _frontier({at: point.speedup for at, (_, point) in grid.items() if point.speedup})
    span = (x, y, alt.X2("x2:Q"), alt.Y2("y2:Q"))
    layers = [
        marks("rect", corners, *span, alt.Color("shade:Q", scale=shade, legend=None), tips=True, stroke="white"),
        marks("text", values, x, y, alt.Text("text:N"), color=INK, fontSize=14 if len(batches) < 6 else 11),
        marks("rule", frontier, *span, color=INK, strokeWidth=3, strokeCap="square"),
    ]
    title = f"{placed(place.workers, place.nodes, noun)} against {first.baseline_workers:,}{scaling_of(first)}"
    about = subject([curve for curve, _ in cells], differing)
    about += f" ({len(grid)} of {len(cells):,} cells)" if len(grid) < len(cells) else ""
    return panel(layers, title, about, height=min(230, 80 * len(sizes)))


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
    for (x, y), speedup in speedups.items():
        if (speedup > 1) != (speedups.get((x + 1, y), speedup) > 1):
            yield {"x": x + 0.5, "x2": x + 0.5, "y": y - 0.5, "y2": y + 0.5}
        if (speedup > 1) != (speedups.get((x, y + 1), speedup) > 1):
            yield {"x": x - 0.5, "x2": x + 0.5, "y": y + 0.5, "y2": y + 0.5}
