"""The answer at a glance: one sentence, one table, and what to do next."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from orchestrator.analysis import labels
from orchestrator.analysis.advice import Goal
from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.cautions import DISTURBED, RETAKEN
from orchestrator.analysis.labels import label, plain
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import counted, placed
from orchestrator.report import reasons
from orchestrator.report import verdict as told
from orchestrator.report.layouts import layouts
from orchestrator.report.recommendation import recommendation
from orchestrator.report.text import Grid, Line, spaced

MOST_ROWS = 12
_MOST_BREAK_EVENS = 4
_MOST_JOBS = 2
_LONGEST_NAME = 40
_PRESSING = ("waits_for_data", "same_samples", "slow_input")


@dataclass(frozen=True)
class Glance:
    sentence: str
    grid: Grid
    why: tuple[Line, ...]
    next: tuple[Line, ...]


def glance(steady: Summary, goal: Goal) -> Glance:
    summary = steady.overall
    curves, differing = summary.curves, labels.varying(curve.key for curve in summary.curves)
    best = layouts(steady)
    if best:
        grid = best.grid
    elif (len(curves) <= 3 and sum(len(curve.points) for curve in curves) <= MOST_ROWS) or len(curves) == 1:
        grid = _by_point(summary, differing)
    else:
        grid = told.overview(summary, differing, MOST_ROWS)
    entries = [entry for entry in summary.break_even if entry.status == "crosses" or entry.axis == "link"]
    why = [*best.lines[-1:]] if best else [*told.break_even(entries, differing, _MOST_BREAK_EVENS)]
    steps: list[Line] = []
    if subject := _most_telling(summary):
        curve, point = subject
        where = ", ".join(
            filter(None, [label(curve.key, differing), placed(point.workers, point.nodes, summary.worker_noun)])
        )
        before = next(
            p
            for c in steady.curves
            for p in c.points
            if c.key == curve.key and (p.workers, p.nodes) == (point.workers, point.nodes)
        )
        short = told.falls_short(point, summary.min_efficiency)
        facts = [*reasons.why(point), *reasons.between_steps(point, before, curve.unit), *reasons.sites(point, short)]
        if point.sites and point.evidence[:1] and point.sites[0].what in point.evidence[0]:  # The site says it.
            facts = facts[len(reasons.why(point)) :]
        why = [Line(f"{where}:"), *facts, *why] if facts and not best else why
        steps += (
            [replace(line, depth=line.depth - 1) for line in reasons.best_remedy(point)]
            if short or point.causes or told.waits(curve)
            else []
        )
        steps += [Line(plain(finding.text), "bad") for finding in curve.findings if finding.kind in _PRESSING][:1]
    if any(getattr(note, "code", None) == RETAKEN for curve in curves for note in curve.notes):
        why.append(Line("Disturbed trials were measured again, until the machine was quiet.", "aside"))
    advice = recommendation(steady, goal, _MOST_JOBS)
    said = [line for line in advice.lines if line.kind != "aside" or goal != Goal()]
    steps = [*said, *steps]
    sentence = _sentence(summary, differing, bool(best))
    why = [line for line in why if not sentence.endswith(f"{line.text}.")]
    return Glance(sentence, grid, tuple(why), tuple(steps or _plainly(summary)))


def _sentence(summary: Summary, differing: set[str], about_layouts: bool) -> str:
    curves, noun = summary.curves, summary.worker_noun
    common = {name: value for name, value in curves[0].key.items() if name not in differing}
    if len(line := str(common.get("workload", ""))) > _LONGEST_NAME:  # A launch line goes by its script.
        common["workload"] = next((word for word in line.split() if word.endswith((".py", ".sh"))), line)
    subject = plain(summary.name) if {"workload", "model"}.isdisjoint(common) else ""
    subject = ", ".join(filter(None, [subject, label(common, {"model", *labels.MAIN_SETTINGS})]))
    compared = [curve for curve in curves if len(curve.measured) > 1]
    by_link = [entry for entry in summary.break_even if entry.axis == "link"]
    if not any(curve.measured for curve in curves):
        said = "nothing could be measured"
    elif about_layouts:
        best = max(summary.best_layouts, key=lambda each: (each.workers, each.samples_per_s))
        name = label(best.key, (differing | {"backend", "batch_per_worker"}) - {"max_batch"})
        said = f"on {counted(best.workers, noun)} the fastest layout is {name}" + ", with ties" * bool(best.ties)
    elif by_link and differing == {"link"}:
        said = max(by_link, key=lambda entry: (entry.status in ("crosses", "always"), entry.workers or 0)).text
    elif not compared:
        said = "no two worker counts were measured alike, so there is no verdict on scaling"
    elif len(curves) == 1:
        said = "speed up data loading first; " * told.waits(curves[0]) + told.use(curves[0], summary)
        if (most := curves[0].fastest) is not curves[0].recommended and most and most.verdict == "faster":
            gain = labels.times(most.speedup or 1)
            said += (
                f", since {most.workers:,} are {gain} as fast but only {int(100 * (most.efficiency or 0))}% efficient"
            )
    else:
        paying = sum(curve.recommended is not curve.baseline for curve in compared)
        unsure = sum(told.use(curve, summary).endswith("for now") for curve in compared)
        said = f"more {noun}s pay off on {paying or 'none'} of {counted(len(compared), 'curve')}"
        said += f"; on {unsure:,} the answer is not yet sure" * bool(unsure)
    disturbed = any(getattr(note, "code", None) == DISTURBED for curve in curves for note in curve.notes)
    return f"{subject}: {said}{', though the machine was disturbed' * disturbed}."


def _by_point(summary: Summary, differing: set[str]) -> Grid:
    rows = []
    for curve in summary.curves:
        several = len(summary.curves) > 1 and len(curve.measured) > 1
        for point in spaced(curve.points, MOST_ROWS):
            compared, cause = point.verdict != "baseline", labels.cause(point.cause or "", point)
            rows.append(
                {
                    "curve": label(curve.key, differing) if point is curve.points[0] else None,
                    f"{summary.worker_noun}s": told.where(curve, point, summary.worker_noun),
                    "throughput": labels.rate(point.samples_per_s, curve.unit),
                    "speed-up": labels.speedup(point) if compared else None,
                    "efficiency": f"{point.efficiency:.0%}" if compared and point.efficiency else None,
                    "verdict": point.verdict or told.OUTCOMES.get(point.status, point.status),
                    "why": cause or "waits for data" * (point.bottleneck == "input"),
                    "advice": told.use(curve, summary) if several and point is curve.recommended else None,
                }
            )
    return Grid.of(rows, sum(len(curve.points) for curve in summary.curves))


def _most_telling(summary: Summary) -> tuple[Curve, CurvePoint] | None:
    """The least efficient point whose cause is known, or else one that wastes its time."""
    known = [(curve, point) for curve in summary.curves for point in curve.measured]
    return min(
        known,
        key=lambda pair: (not pair[1].causes, not (pair[1].sites or pair[0].findings), pair[1].efficiency or 1),
        default=None,
    )


def _plainly(summary: Summary) -> Iterator[Line]:
    points = [point for curve in summary.curves for point in curve.measured]
    if any(point.assumes for point in points):
        yield Line("Once you have the machines, `orchestrator run` and `compare` show how close this came.")
    elif any(point.verdict == "inconclusive" for point in points):
        yield Line("More repeats would settle what is inconclusive.")
    elif any(told.falls_short(point, summary.min_efficiency) and not point.point_id for point in points):
        yield Line("To see where the time goes, measure the job itself: orchestrator run -- YOUR LAUNCH LINE")
    elif points[1:] and len(summary.curves) == 1 and summary.curves[0].recommended is summary.curves[0].points[-1]:
        yield Line("It has not stopped scaling. `orchestrator rehearse` or `predict` can tell where it would.")
