"""Lays out the call tree of a step as a flame graph, beside the baseline's and on the same scale of time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import duration, placed
from orchestrator.results.blame import stacks_of
from orchestrator.results.tables import Tables
from orchestrator.spec.call_tree import Frame, Stack

WIDTH = 560
ROW_HEIGHT = 18
COLORS = {
    "data": "#f2c66d",
    "forward": "#9ccbea",
    "backward": "#8fd4bd",
    "sync": "#f0a583",
    "optimizer": "#e0b0cc",
    "generation": "#cfd08a",
    "other": "#c9ced6",
}
_MIXED = "#e6e9ed"
_MOST_CURVES = 4
_MOST_ROWS = 28
_NARROWEST = 2
_CHARACTER_WIDTH = 6.7
_PLUMBING = {"_wrapped_call_impl", "_call_impl", "inner", "wrapper", "decorate_context", "error_handler"}
"""Libraries' functions that only pass a call on. They would be most of a graph's rows."""


class Box(NamedTuple):
    x: float
    y: float
    width: float
    label: str
    tip: str
    color: str
    users: bool


class Flame(NamedTuple):
    title: str
    boxes: list[Box]

    @property
    def height(self) -> float:
        return max(box.y for box in self.boxes) + ROW_HEIGHT


class FlameGraphs(NamedTuple):
    title: str
    flames: list[Flame]


@dataclass
class _Node:
    """A line of the user's, or a library's function, as reached by one path."""

    frame: Frame
    by_phase: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    children: dict[Frame, "_Node"] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(self.by_phase.values())


def flame_graphs(tables: Tables, summary: Summary) -> list[FlameGraphs]:
    """Return the graphs of each curve's baseline and its least efficient point, for the least efficient curves."""
    shown = [(curve, points) for curve in summary.curves if (points := _baseline_and_worst(curve))]
    shown.sort(key=lambda pair: pair[1][-1].efficiency or 1)
    graphs = []
    for curve, points in shown[:_MOST_CURVES]:
        longest_s = max(point.step_time_s or 0 for point in points)
        flames = [_flame(point, stacks_of(tables.stacks, point.point_id), WIDTH / longest_s) for point in points]
        graphs.append(FlameGraphs(labels.plain(curve.label), flames))
    return graphs


def _baseline_and_worst(curve: Curve) -> list[CurvePoint]:
    points = [point for point in curve.measured if point.phases]
    others = sorted(points[1:], key=lambda point: point.efficiency or 1)
    return points[:1] + others[:1]


def _flame(point: CurvePoint, stacks: Sequence[Stack], pixels_per_s: float) -> Flame:
    step_s = point.step_time_s or 0
    root = _tree(stacks, step_s / sum(stack.time_s for stack in stacks))
    title = f"{placed(point.workers, point.nodes)}: {duration(step_s)} a step"
    return Flame(title, list(_boxes(root, 0, 0, pixels_per_s, step_s)))


def _tree(stacks: Sequence[Stack], scale: float) -> _Node:
    root = _Node(Frame("step", "", 0, True))
    for stack in stacks:
        node = root
        node.by_phase[stack.phase] += stack.time_s * scale
        for frame in stack.frames:
            if frame.library and frame.function.rpartition(".")[2] in _PLUMBING:
                continue
            merged = frame._replace(line=0) if frame.library else frame
            node = node.children.setdefault(merged, _Node(merged))
            node.by_phase[stack.phase] += stack.time_s * scale
    return root


def _boxes(node: _Node, x: float, row: int, pixels_per_s: float, step_s: float) -> Iterator[Box]:
    width = node.seconds * pixels_per_s
    if width < _NARROWEST or row >= _MOST_ROWS:
        return
    yield _box(node, x, row, width, step_s)
    # In the order of the source, so that a call has the same place in both graphs.
    for child in sorted(node.children.values(), key=lambda child: (child.frame.file, child.frame.line, child.frame)):
        yield from _boxes(_without_relays(child), x, row + 1, pixels_per_s, step_s)
        x += child.seconds * pixels_per_s


def _without_relays(node: _Node) -> _Node:
    """Skip a library's functions that spend all their time in one other function of the same file."""
    while node.frame.library and len(node.children) == 1:
        [child] = node.children.values()
        if child.frame.file != node.frame.file or child.seconds < 0.999 * node.seconds:
            break
        node = child
    return node


def _box(node: _Node, x: float, row: int, width: float, step_s: float) -> Box:
    frame = node.frame
    place = f"{frame.file}:{frame.line}" if frame.line else frame.file
    name = frame.function.replace(".<locals>", "")
    label = f"{name} {place}" if frame.library else f"{place} {name}"
    tip = f"{label.strip()}: {duration(node.seconds)}, {node.seconds / step_s:.0%}"
    room = int((width - 6) / _CHARACTER_WIDTH)
    if len(label) > room:
        label = f"{label[: room - 1]}…" if room > 3 else ""
    phase = max(node.by_phase, key=node.by_phase.__getitem__)
    color = COLORS[phase] if node.by_phase[phase] > 0.9 * node.seconds else _MIXED
    return Box(round(x, 1), row * ROW_HEIGHT, round(width, 1), label, tip, color, not frame.library)
