"""Draws a report's figures, or says why there are none. No failure here may cost the user a verdict."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

from orchestrator.report.renderer import RENDERER, RendererFailed
from orchestrator.report.renderer_process import describe
from orchestrator.results.folder import Folder

if TYPE_CHECKING:
    from orchestrator.report.charts.figure import Figure


@dataclass(frozen=True)
class Pictures:
    figures: Sequence["Figure"] = ()
    """Their panels are drawn already."""
    pngs: dict[str, bytes] = field(default_factory=dict)
    why_none: str = ""
    """A sentence, if drawing failed."""

    def store(self, folder: Folder, names: Iterable[str]) -> None:
        """Write `charts/`, and delete those of `names` that were not drawn now, since they are out of date."""
        for name, png in self.pngs.items():
            folder.write(f"charts/{name}.png", png)
        stored = folder.names("charts")
        for name in names:
            if name not in self.pngs and f"{name}.png" in stored:
                folder.delete(f"charts/{name}.png")


def warm_up() -> None:
    """Import Altair and start the renderer now, so that this second neither disturbs a trial nor delays the verdict."""
    with contextlib.suppress(Exception):  # `draw` meets the same failure, and tells of it.
        importlib.import_module("orchestrator.report.charts.figure")
    RENDERER.wait_until_started()


def draw(make_figures: Callable[[], Sequence["Figure"]], as_png: bool = False) -> Pictures:
    """Call `make_figures` and render its figures as SVG, and with `as_png` as PNG too.

    If anything fails, even the import of Altair, print a warning and return no figures, with the reason.
    """
    RENDERER.start()
    try:
        figures = [figure for figure in make_figures() if figure.panels]
        return Pictures(figures, {figure.name: figure.png() for figure in figures if as_png})
    except Exception as error:
        cause = str(error) if isinstance(error, RendererFailed) else describe(error)
        why = f"No charts were drawn, because {cause}."
        _warn_once(why)
        return Pictures(why_none=why)


@cache
def _warn_once(warning: str) -> None:
    """Print a warning on standard error, only once for each text, since one command may write several pages."""
    print(f"warning: {warning}", file=sys.stderr)
