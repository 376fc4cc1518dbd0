"""Altair charts as SVG and PNG, drawn on this machine and fetching nothing."""

import math
import re
from collections.abc import Sequence
from html import escape
from typing import Any

from orchestrator.report.renderer import RENDERER

_SIZE = re.compile(r'<svg[^>]*? width="([\d.]+)" height="([\d.]+)"')
_DESCRIBED_MARK = re.compile(r'<path aria-label="([^"]*)"([^>]*?)/>')
_TAG = re.compile(r"<[^>]*>")
_ID = re.compile(r'( id="|="url\(#)')


def to_svg(chart: Any, name: str) -> str:
    """Render an Altair chart as SVG. Its ids are prefixed with `name`, so that charts on one page do not clash."""
    svg = RENDERER.svg(chart.to_dict(validate=False))
    svg = _TAG.sub(lambda tag: _ID.sub(rf"\g<1>{name}-", tag[0]), svg)
    # A title is the browser's own tooltip, so the page needs no script.
    return _DESCRIBED_MARK.sub(lambda mark: f"<path{mark[2]}><title>{mark[1].replace('<', '&lt;')}</title></path>", svg)


def to_png(panels: Sequence[str], footnote: str, columns: int = 2) -> bytes:
    """Draw the SVG panels in a grid, as one picture."""
    sizes = [size for size in map(_SIZE.search, panels) if size]
    width = max(float(size[1]) for size in sizes)
    height = max(float(size[2]) for size in sizes)
    cells = "".join(
        f'<g transform="translate({index % columns * width},{index // columns * height})">{panel}</g>'
        for index, panel in enumerate(panels)
    )
    across = min(columns, len(panels)) * width
    down = math.ceil(len(panels) / columns) * height
    if footnote:
        down += 24
        cells += f'<text x="10" y="{down - 10}" font-size="12" font-family="sans-serif">{escape(footnote)}</text>'
    sheet = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{across}" height="{down}">'
        f'<rect width="100%" height="100%" fill="white"/>{cells}</svg>'
    )
    return RENDERER.png(sheet)
