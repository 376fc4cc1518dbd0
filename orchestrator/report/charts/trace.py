"""The ranks of a trace on one timeline."""

from collections.abc import Iterator, Sequence
from typing import Any

import altair as alt
import numpy as np

from orchestrator.report.charts.figure import COLORS, GREY, Figure, colors, marks, panel
from orchestrator.traces.answer import TraceAnswer
from orchestrator.traces.intervals import Intervals
from orchestrator.traces.ranks import Rank

_WIDTH = 900
_SLICES = 300
_MOST_RANKS = 16
_MOST_STEPS = 8
_LANE = 0.84
_BANDS = {
    "compute": ("compute", "#bcd9ec"),
    "communication": ("communication", COLORS[0]),
    "straggler": ("waiting for a rank", COLORS[5]),
    "copy": ("copies", COLORS[2]),
    "input": ("idle: data", COLORS[1]),
    "host_sync": ("idle: host sync", COLORS[3]),
    "launch": ("idle: launches", COLORS[6]),
    "pause": ("idle: host busy", COLORS[7]),
    "": ("idle: other", GREY),
}
"""The name and colour of each cause."""


def timeline(answer: TraceAnswer) -> Figure:
    ranks = sorted(answer.timelines, key=lambda rank: rank.number != answer.straggler)[:_MOST_RANKS]
    ranks.sort(key=lambda rank: rank.number)
    caption = (
        "Each lane is one rank, and each thin slice of it is divided by what the device did meanwhile. Communication "
        "and copies show only where nothing computes."
    )
    if len(ranks) > 1 and all(rank.waiting.offset_s is not None for rank in ranks):
        caption += " The ranks' clocks are aligned on the ends of their collectives."
    return Figure("timeline", "The ranks on one timeline", caption, [ranks], lambda shown: _draw(answer, shown))


def _draw(answer: TraceAnswer, ranks: Sequence[Rank]) -> Any:
    start = min(rank.timeline.start + rank.offset_s for rank in ranks)
    end = max(rank.timeline.end + rank.offset_s for rank in ranks)
    cuts = []
    if (answer.steps or 0) > _MOST_STEPS:
        start = max(start, end - _MOST_STEPS * answer.step_s)
        cuts.append(f"the last {_MOST_STEPS} steps")
    if len(ranks) < len(answer.ranks):
        cuts.append(f"{len(ranks)} of {len(answer.ranks)} ranks")
    edges = np.linspace(start, end, _SLICES + 1)
    rows = [row for lane, rank in enumerate(ranks) for row in _bands(rank, lane, edges)]

    drawn = {row["band"] for row in rows}
    names, palette = zip(*(band for band in _BANDS.values() if band[0] in drawn), strict=True)
    numbers = [rank.number for rank in ranks]
    lanes = alt.Axis(
        values=[lane + _LANE / 2 for lane in range(len(ranks))],
        labelExpr=f"'rank ' + {numbers}[floor(datum.value)]",
        grid=False,
        ticks=False,
        domain=False,
        labelPadding=6,
    )
    x = alt.X("ms:Q", title="milliseconds", scale=alt.Scale(nice=False), axis=alt.Axis(grid=False, tickCount=10))
    y = alt.Y("low:Q", title=None, scale=alt.Scale(domain=[len(ranks), 0], nice=False), axis=lanes)
    channels = (x, y, alt.Y2("high:Q"), colors("band", names, palette, characters=130), alt.Detail("lane:N"))
    layer = marks("area", rows, *channels, interpolate="step-after", opacity=1)
    return panel([layer], "The ranks on one timeline", ", ".join(cuts), max(70, 34 * len(ranks)), _WIDTH)


def _bands(rank: Rank, lane: int, edges: np.ndarray) -> Iterator[dict[str, Any]]:
    """Yield the outline of each cause's band, stacked from the bottom of the rank's lane."""
    own_edges = edges - rank.offset_s
    times = {"compute": rank.timeline.span - Intervals.of(rank.pieces)}
    times |= {cause: Intervals.of(pieces) for cause, pieces in rank.pieces.groupby("cause")}
    low = np.full(len(edges), lane + _LANE)
    for cause, (name, _) in _BANDS.items():
        shares = np.diff(times[cause].seconds_before(own_edges)) / np.diff(edges) if cause in times else np.zeros(1)
        if shares.max() < 0.02:
            continue
        high = low - _LANE * np.append(shares, shares[-1])
        for edge, bottom, top in zip(edges, low.round(3), high.round(3), strict=True):
            yield {"lane": lane, "band": name, "ms": round((edge - edges[0]) * 1e3, 4), "low": bottom, "high": top}
        low = high
