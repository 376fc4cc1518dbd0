"""Renders the answer at a glance: one sentence, one table, the main reason, and what to do next."""

from collections.abc import Set
from dataclasses import dataclass

from orchestrator.analysis import labels
from orchestrator.analysis.advice import Goal
from orchestrator.analysis.answers import BreakEven, CurvePoint
from orchestrator.analysis.labels import joined, label, plain
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import counted, duration, placed
from orchestrator.report import gpu_types, phrases, reasons, records
from orchestrator.report.answer import Answer, CurveAnswer
from orchestrator.report.layouts import layouts
from orchestrator.report.recommendation import recommendation
from orchestrator.report.text import Grid, Line, spaced
from orchestrator.report.wording import word
from orchestrator.report.wording.causes import main_cause

MOST_ROWS = 12
_MOST_CURVES_BY_POINT = 3
_MOST_BREAK_EVENS = 4
_MOST_JOBS = 2
_WORTH_A_HEADLINE = 0.1


@dataclass(frozen=True)
class Glance:
    sentence: str
    grid: Grid
    why: tuple[Line, ...]
    next: tuple[Line, ...]
    subject: str = ""
    """What was measured, if the sentence does not name it."""

    @property
    def lines(self) -> list[Line]:
        return [*self.why, *self.next]


def glance(summary: Summary, goal: Goal) -> Glance:
    """Build the short report: one sentence, one table, the main reason and what to do next.

    For a sweep of layouts it names the fastest layout, in place of a worker count.
    """
    answer = Answer(summary)
    if gpu_types.compares_gpus(summary):
        return _of_gpu_types(answer, goal)
    best_layouts = layouts(summary)
    if best_layouts:
        conclusion = _fastest_layout(answer)
        grid = best_layouts.grid
        why = list(best_layouts.lines[-1:])
    else:
        link = _link_to_lead_with(answer)
        conclusion = word(link.text) if link else _conclusion(answer)
        grid = _grid(answer)
        why = _main_reason(answer) + _break_evens(answer)

    if summary.records:
        conclusion = records.headline(summary.records) or conclusion
        why = records.lines(summary.records) + why
    if any(curve.disturbances for curve in answer.curves):
        conclusion += ", though the machine was disturbed"
    elif any(curve.retakes for curve in answer.curves):
        why.append(Line("Disturbed trials were measured again, until the machine was quiet.", "aside"))
    unseen = [note for curve in answer.curves for note in curve.unseen]
    if unseen:
        conclusion += f", {phrases.UNLESS_UNSEEN}"
        why.append(Line(plain(word(unseen[0])), "bad"))
    next_steps = records.next_steps(summary.records or ()) + _advice(summary, goal) + _remedy(answer)
    return Glance(f"Verdict: {conclusion}.", grid, tuple(why), tuple(next_steps or _way_on(answer)), _subject(answer))


def _of_gpu_types(answer: Answer, goal: Goal) -> Glance:
    """Build the short report of a rehearsal on simulated GPUs, which chooses among them."""
    summary = answer.summary
    sentence = f"Verdict: {gpu_types.conclusion(summary, goal)}."
    why = (*gpu_types.scaling_lines(summary), *_break_evens(answer))
    caveats = [line for line in _advice(summary, goal) if line.kind == "aside"]
    if answer.measured() and not goal.price_per_hour:
        caveats.append(Line("For the time and cost of each, give `analyze` --samples and --price-per-hour."))
    return Glance(
        sentence, gpu_types.grid(summary, goal), why, (*caveats, *_way_on(answer)), _subject(answer, {"link"})
    )


def _subject(answer: Answer, left_out: Set[str] = frozenset()) -> str:
    """Name the job by the settings that all its curves share."""
    key = answer.brief_key(answer.curves[0].curve)
    common = {name: value for name, value in key.items() if name not in answer.differing}
    settings = label(common, {"model", *labels.MAIN_SETTINGS} - left_out)
    if "workload" in common or "model" in common:
        return settings
    return joined(plain(answer.summary.name), settings)


def _fastest_layout(answer: Answer) -> str:
    summary = answer.summary
    best = max(summary.best_layouts, key=lambda layout: (layout.workers, layout.samples_per_s))
    name = label(best.key, (answer.differing | {"backend", "batch_per_worker"}) - {"max_batch"})
    ties = ", with ties" if best.ties else ""
    return f"on {counted(best.workers, summary.worker_noun)} the fastest layout is {name}{ties}"


def _link_to_lead_with(answer: Answer) -> BreakEven | None:
    """Return the link-speed break-even for the opening sentence, or None unless the curves differ only in their link.

    It is that of the most workers which pay off on some link, or else that of the most workers.
    """
    if answer.differing != {"link"}:
        return None
    by_link = [entry for entry in answer.summary.break_even if entry.axis == "link"]
    return max(by_link, key=lambda entry: (entry.status in ("crosses", "always"), entry.workers or 0), default=None)


def _conclusion(answer: Answer) -> str:
    """Return the opening sentence's verdict: how many workers to use, or on how many curves more workers pay off."""
    compared = [curve for curve in answer.curves if curve.compared]
    if not answer.measured():
        too_large = all(point.fits is False for one in answer.curves for point in one.curve.points)
        return "it does not fit in memory, so nothing could be measured" if too_large else "nothing could be measured"
    if len(answer.measured()) == 1 and answer.measured()[0][1].phases:
        return _conclusion_of_point(*answer.measured()[0])
    if not compared:
        return "no two worker counts were measured alike, so there is no verdict on scaling"
    if len(answer.curves) == 1:
        return "; ".join(filter(None, [_conclusion_of_curve(compared[0]), _waste_to_lead_with(answer)]))

    paying = sum(one.curve.recommended is not one.curve.baseline for one in compared)
    provisional = sum(one.provisional for one in compared)
    conclusion = (
        f"more {answer.summary.worker_noun}s pay off on {paying or 'none'} of {counted(len(compared), 'curve')}"
    )
    if provisional:
        conclusion += f"; on {provisional:,} the answer is not yet sure"
    return conclusion


def _conclusion_of_curve(answer: CurveAnswer) -> str:
    conclusion = phrases.after_data_loading(answer, f"use {phrases.recommended(answer)}")
    fastest = answer.curve.fastest
    if fastest and fastest is not answer.curve.recommended and fastest.verdict == "faster":
        gain = labels.times(fastest.speedup or 1)
        # It must not be rounded up to the minimum that it misses.
        percent = min(round(100 * (fastest.efficiency or 0)), round(100 * answer.min_efficiency) - 1)
        conclusion += f", since {fastest.workers:,} are {gain} as fast but only {percent}% efficient"
    return conclusion


def _waste_to_lead_with(answer: Answer) -> str | None:
    """Return a clause on the costliest site of the point that the lines below the table explain."""
    telling = answer.most_telling()
    waste = _largest_waste(telling[1]) if telling else None
    if not (telling and waste):
        return None
    curve_answer, point = telling
    if point is curve_answer.curve.recommended:
        return waste
    return f"on {placed(point.workers, point.nodes, curve_answer.noun)}, {waste}"


def _conclusion_of_point(answer: CurveAnswer, point: CurvePoint) -> str:
    step = f"a step takes {duration(point.step_time_s or 0)} on {placed(point.workers, point.nodes)}"
    waste = _largest_waste(point)
    if not waste and any(finding.kind == "repeated_sync" for finding in answer.curve.findings):
        waste = "it syncs gradients on every micro-batch"
    return f"{step}; {waste or 'no one line was seen to waste much of it'}"


def _largest_waste(point: CurvePoint) -> str | None:
    """Return a clause on the site that would save most, if that is much of the run."""
    if not (point.sites and point.whole_run):
        return None
    site = point.sites[0]
    share = min(1.0, site.saves_s / point.whole_run.step_s)
    return plain(f"{site.place or site.code} costs {share:.0%} of the run") if share > _WORTH_A_HEADLINE else None


def _grid(answer: Answer) -> Grid:
    """Return a row for each point if they are few, and otherwise one for each curve."""
    curves = answer.curves
    point_count = sum(len(one.curve.points) for one in curves)
    if len(curves) > 1 and (len(curves) > _MOST_CURVES_BY_POINT or point_count > MOST_ROWS):
        return phrases.overview(answer, MOST_ROWS)
    rows = []
    for curve_answer in curves:
        rows += [_point_row(answer, curve_answer, point) for point in spaced(curve_answer.curve.points, MOST_ROWS)]
    return Grid.of(rows, point_count)


def _point_row(answer: Answer, curve_answer: CurveAnswer, point: CurvePoint) -> dict[str, str | None]:
    curve = curve_answer.curve
    compared = point.verdict != "baseline"
    why = main_cause(point)
    if not why and point.bottleneck == "input":
        why = "waits for data"
    # A lone curve's advice is in the sentence above.
    advised = len(answer.curves) > 1 and curve_answer.compared and point is curve.recommended
    return {
        "curve": label(curve.key, answer.differing) if point is curve.points[0] else None,
        f"{curve_answer.noun}s": phrases.where(curve_answer, point),
        "throughput": labels.rate(point.samples_per_s, curve.unit),
        "speed-up": labels.speedup(point) if compared else None,
        "efficiency": f"{point.efficiency:.0%}" if compared and point.efficiency else None,
        "verdict": point.verdict or phrases.outcome(point),
        "why": why,
        "advice": f"use {phrases.recommended(curve_answer)}" if advised else None,
    }


def _main_reason(answer: Answer) -> list[Line]:
    """Return the lines that give the cause and the costliest source lines of the point that `most_telling` picks."""
    telling = answer.most_telling()
    if telling is None:
        return []
    curve_answer, point = telling
    curve = curve_answer.curve
    site_says_why = bool(point.evidence) and point.evidence[0].code == "evidence.site"
    facts = [] if site_says_why else reasons.why(point)
    facts += reasons.step_phases(point)
    facts += reasons.between_steps(point, curve.unit)
    sites = list(reasons.sites(point, curve_answer.falls_short(point)))
    facts += sites + _unused_parameters(point, sites)
    facts += [Line(plain(word(finding.text)), "aside", 1) for finding in curve_answer.time_holders]
    if not facts:
        return []
    heading = joined(label(curve.key, answer.differing), placed(point.workers, point.nodes, curve_answer.noun))
    return [Line(f"{heading}:"), *facts]


def _unused_parameters(point: CurvePoint, told: list[Line]) -> list[Line]:
    """Return the lines on parameters that are never trained, which are worth knowing of even if they cost little."""
    for site in point.sites:
        lines = list(reasons.site_lines(site)) if site.kind == "unused_parameters" else []
        if lines and lines[0] not in told:
            return lines
    return []


def _break_evens(answer: Answer) -> list[Line]:
    """Return lines for the break-evens that cross or are along link speed, except the one in the opening sentence."""
    lead = _link_to_lead_with(answer)
    entries = [entry for entry in answer.summary.break_even if entry.status == "crosses" or entry.axis == "link"]
    entries = [entry for entry in entries if entry is not lead]
    most = _MOST_BREAK_EVENS - 1 if lead else _MOST_BREAK_EVENS
    return list(phrases.break_evens(entries, answer.differing, most))


def _advice(summary: Summary, goal: Goal) -> list[Line]:
    """Return the best configuration. Its caveats are left out unless the user has given a goal."""
    lines = recommendation(summary, goal, _MOST_JOBS).lines
    return [line for line in lines if line.kind != "aside" or goal != Goal()]


def _remedy(answer: Answer) -> list[Line]:
    """Return lines for the best remedy of the point that `most_telling` picks, and its curve's top finding."""
    telling = answer.most_telling()
    if telling is None:
        return []
    curve_answer, point = telling
    lines = []
    if curve_answer.falls_short(point) or point.causes or curve_answer.data_waits:
        lines += reasons.best_remedy(point)
    if curve_answer.pressing:
        lines.append(Line(plain(word(curve_answer.pressing[0].text)), "bad"))
    return lines


def _way_on(answer: Answer) -> list[Line]:
    """Return a line that suggests what to run next, such as more repeats, for a report with no advice or remedy."""
    measured = answer.measured()
    first = answer.curves[0].curve
    if answer.summary.records and measured and not any(curve.compared for curve in answer.curves):
        return [Line("For a verdict on scaling, record the job at another size too, and give `analyze` both folders.")]
    if any(point.assumes for _, point in measured):
        return [Line("Once you have the machines, `orchestrator run` and `compare` show how close this came.")]
    # Several curves may have a break-even, which does turn on such verdicts.
    in_doubt = [point for curve, point in measured if len(answer.curves) > 1 or not curve.settled]
    if any(point.worth_repeating for point in in_doubt):
        return [Line("More repeats would settle what is inconclusive.")]
    if any(point.verdict == "inconclusive" for point in in_doubt):
        return [Line("The work between steps was timed too few times to settle this. A longer `watch` times it more.")]
    if any(curve.falls_short(point) and not point.point_id for curve, point in measured):
        return [Line("To see where the time goes, measure the job itself: orchestrator run -- YOUR LAUNCH LINE")]
    if len(answer.curves) == 1 and len(measured) > 1 and first.recommended is first.points[-1]:
        return [Line("It has not stopped scaling. `orchestrator rehearse` or `predict` can tell where it would.")]
    return []
