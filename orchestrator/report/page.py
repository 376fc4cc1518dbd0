"""The report as one HTML page. Its charts are SVG, so it holds no script and fetches nothing."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import jinja2

from orchestrator import __version__
from orchestrator.analysis.advice import Goal
from orchestrator.analysis.answers import Prediction
from orchestrator.analysis.labels import plain
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import counted
from orchestrator.report import details, flames
from orchestrator.report.charts import figures
from orchestrator.report.glance import glance
from orchestrator.report.gpu_types import compares_gpus
from orchestrator.report.pictures import Pictures, draw
from orchestrator.report.recommendation import recommendation
from orchestrator.report.source import listings
from orchestrator.report.verdict import verdict
from orchestrator.report.wording import distinct, sorted_out
from orchestrator.results.tables import Tables

if TYPE_CHECKING:
    from orchestrator.report.charts.figure import Figure

_MOST_CURVES = 300
_MOST_JOBS = 12
_MOST_WARNINGS = 50
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("orchestrator.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def page(tables: Tables, summary: Summary, goal: Goal, drawn: Pictures, predictions: Sequence[Prediction] = ()) -> str:
    """Return the HTML of the whole report, with the figures in `drawn`."""
    points = sum(len(curve.points) for curve in summary.curves)
    extent = {"trial": len(tables.trials), "point": points, "curve": len(summary.curves)}
    assumed = chain.from_iterable(prediction.warnings + prediction.notes for prediction in predictions)
    return _render(
        "report.html",
        summary,
        goal,
        drawn,
        version=__version__,
        min_efficiency=f"{summary.min_efficiency:.0%}",
        extent=", ".join(counted(count, noun) for noun, count in extent.items()),
        predictions=details.predictions(predictions, goal, summary.worker_noun),
        assumed=distinct(assumed)[:_MOST_WARNINGS],
        listings=listings(tables, summary),
        flame_graphs=flames.flame_graphs(tables, summary),
        flames=flames,
        points=details.points(summary),
        failures=details.failures(tables),
        nodes=details.nodes(tables),
        peer_to_peer=details.peer_to_peer(tables),
        links=details.links(tables),
    )


def notebook_view(tables: Tables, summary: Summary, goal: Goal) -> str:
    """Return the HTML that a notebook shows: the answer at a glance, and one figure."""
    return _render("notebook.html", summary, goal, draw(lambda: _lead_alone(tables, summary, goal)))


def _render(template: str, summary: Summary, goal: Goal, drawn: Pictures, **more: Any) -> str:
    warnings, remarks = sorted_out(summary.warnings)
    html = TEMPLATES.get_template(template).render(
        name=summary.name,
        glance=glance(summary, goal) if summary.curves else None,
        lead=_lead(summary, drawn.figures),
        verdict=verdict(summary, _MOST_CURVES),
        advice=recommendation(summary, goal, _MOST_JOBS),
        warnings=warnings[:_MOST_WARNINGS],
        more_warnings=len(warnings[_MOST_WARNINGS:]),
        notes=remarks[:_MOST_WARNINGS],
        figures=drawn.figures,
        why_no_charts=drawn.why_none,
        **more,
    )
    return plain(html)


def _lead_alone(tables: Tables, summary: Summary, goal: Goal) -> list["Figure"]:
    lead = _lead(summary, figures(tables, summary, goal))
    return [lead] if lead else []


def _lead(summary: Summary, drawn: Sequence["Figure"]) -> "Figure | None":
    """Choose the figure for the top of the page, or None if none was drawn.

    The order is: predictions, a record's timeline, layouts, the whole run if steps are under 90% of some run, the
    break-even map if speed-up crosses 1 on it, and then the first figure.
    """
    shares = [point.whole_run.share["steps"] for curve in summary.curves for point in curve.points if point.whole_run]
    crosses = any(entry.status == "crosses" and entry.axis not in ("workers", "link") for entry in summary.break_even)
    preferred = ["time-and-cost"] if compares_gpus(summary) else ["predictions", "timeline", "layouts"]
    if min(shares, default=1) < 0.9:
        preferred.append("whole-run")
    if crosses:
        preferred.append("break-even")
    by_name = {figure.name: figure for figure in drawn}
    for name in preferred:
        if name in by_name:
            return by_name[name]
    return drawn[0] if drawn else None
