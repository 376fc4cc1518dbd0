"""A figure is a few panels of one size, which a page can wrap to its width. Their common look is set here."""

import json
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import altair as alt
from altair.utils.schemapi import debug_mode

from orchestrator.analysis.labels import plain
from orchestrator.report import svg

WIDTH, HEIGHT = 360, 230
MOST_PANELS = 6
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999933"]
BLUE, ORANGE, GREY, INK = COLORS[0], COLORS[1], "#8a919c", "#1f2933"

_MOST_TICKS = 7
_ROUND_MANTISSAS = ((1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8, 9), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))
_CONFIG = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "padding": 10,
    "view": {"stroke": None},
    "title": {"anchor": "start", "fontSize": 13, "color": INK, "subtitleFontSize": 12, "subtitleColor": "#52606d"},
    "axis": {"labelFontSize": 12, "titleFontSize": 12, "titleFontWeight": "normal", "gridColor": "#eceff3"},
    "legend": {"orient": "bottom", "labelFontSize": 12, "labelLimit": WIDTH, "symbolOpacity": 1},
    "text": {"fontSize": 12},
}


@dataclass(frozen=True)
class Figure:
    """A titled set of panels. `draw` makes an Altair chart of each of the first `most` of `subjects`."""

    name: str
    title: str
    caption: str
    subjects: Sequence[Any]
    """What there is to draw: one panel's worth each."""
    draw: Callable[[Any], Any]
    most: int = MOST_PANELS

    @property
    def left_out(self) -> str:
        if len(self.subjects) <= self.most:
            return ""
        return f"{self.most} of {len(self.subjects):,} panels are drawn."

    @cached_property
    def panels(self) -> list[str]:
        """Each panel as SVG."""
        return [svg.to_svg(panel.configure(**_CONFIG), f"{self.name}{i}") for i, panel in enumerate(self._charts())]

    def png(self) -> bytes:
        return svg.to_png(self.panels, self.left_out)

    def chart(self) -> Any:
        joined = alt.concat(*self._charts(), columns=2).resolve_scale(color="independent", shape="independent")
        return joined.configure(**_CONFIG)

    def _charts(self) -> list[Any]:
        with debug_mode(False):  # Altair would check each part against the schema, which the tests do once.
            return [self.draw(subject) for subject in self.subjects[: self.most]]


def marks(kind: str, rows: Iterable[dict[str, Any]], *channels: Any, tips: bool = False, **style: Any) -> Any:
    """Make an Altair layer that draws `rows` as marks of this `kind`, such as `bar`.

    With `tips`, each row's `tip` is its tooltip. Without, screen readers skip the layer. Rows must not have the user's
    names as fields, since Vega reads a dot in one as a path.
    """
    # As text, since Altair copies a chart's rows one by one at every call.
    data = {"values": json.dumps(list(rows)), "format": {"type": "json"}}
    layer = alt.Chart(data, mark=alt.MarkDef(kind, **style, **({} if tips else {"aria": False}))).encode(*channels)
    return layer.encode(description="tip:N") if tips else layer


def panel(layers: Sequence[Any], title: str, subtitle: str, height: int = HEIGHT, width: int = WIDTH) -> Any:
    heading = alt.Title(title, subtitle=textwrap.wrap(plain(subtitle), 66, max_lines=4, placeholder=" ..."))
    return alt.layer(*layers).properties(width=width, height=height, title=heading)


def colors(field: str, names: Sequence[str], palette: Sequence[str] = COLORS, characters: int = 48) -> Any:
    """Return a colour channel that maps `names`, the values of `field`, to `palette`.

    The legend gets as many columns as fit in a width of about `characters`.
    """
    columns = min(len(names), max(1, characters // (max(map(len, names)) + 4)))
    legend = alt.Legend(title=None, direction="horizontal", columns=columns) if any(names) else None
    return alt.Color(f"{field}:N", scale=alt.Scale(domain=list(names), range=list(palette)), legend=legend)


def log_axis(channel: Any, field: str, title: str, values: Iterable[float], suffix: str = "") -> Any:
    """Make a logarithmic axis with round ticks, however narrow or wide the range of values."""
    values = list(values)
    low = min(values) / 1.15
    high = max(values) * 1.15
    ticks = _round_ticks(low, high)
    axis = alt.Axis(values=ticks, labelExpr=f"format(datum.value, ',~r') + {json.dumps(suffix)}", labelOverlap=True)
    return channel(
        f"{field}:Q", title=plain(title), scale=alt.Scale(type="log", domain=[low, high], nice=False), axis=axis
    )


def _round_ticks(low: float, high: float) -> list[float]:
    """Return the finest set of round numbers in the range that is not too crowded."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for mantissas in _ROUND_MANTISSAS:
        numbers = [mantissa * 10.0**power for power, mantissa in product(powers, mantissas)]
        ticks = [number for number in numbers if low <= number <= high]
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks


def workers_axis(counts: Iterable[int], noun: str) -> Any:
    counts = sorted(set(counts))
    doublings = [count for count in counts if count.bit_count() == 1]
    ticks = doublings if len(counts) > 8 and len(doublings) > 2 else counts
    scale = alt.Scale(type="log", base=2, domain=[counts[0] / 1.15, counts[-1] * 1.15], nice=False)
    axis = alt.Axis(values=ticks, labelExpr="format(datum.value, ',d')", labelOverlap="greedy")
    return alt.X("workers:Q", title=f"{noun}s", scale=scale, axis=axis)
