"""Renders the answer in full, for `--verbose` and the page: every point's figure, reason, evidence and remedies."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.analysis import labels
from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.labels import label, plain
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import duration, placed
from orchestrator.report import phrases, reasons
from orchestrator.report.answer import Answer, CurveAnswer
from orchestrator.report.text import Block, Grid, Line, spaced
from orchestrator.report.wording import word

IN_FULL = 6
"""With more curves than this, each gets a row of a table, and only examples are told in full."""
_EXAMPLES = 3
_POINTS_TOLD = 16
_UNSEEN_TOLD = 3
_BREAK_EVENS_TOLD = 16


@dataclass(frozen=True)
class FullAnswer:
    title: str
    overview: Grid | None
    curves: tuple[Block, ...]
    break_even: tuple[Line, ...]
    """The break-evens along batch, model size and link. Those along workers are in `curves`."""

    @property
    def lines(self) -> list[Line]:
        return [line for block in self.curves for line in block.lines]


def verdict(summary: Summary, most_rows: int) -> FullAnswer:
    """Build the full report: a block of lines for each curve, and the break-evens.

    With more than `IN_FULL` curves, it has a table of at most `most_rows` of them, and blocks for a few examples.
    """
    answer = Answer(summary)
    # Along workers, the table and the blocks already show where the gain ends.
    entries = [entry for entry in summary.break_even if entry.axis != "workers"]
    break_even = tuple(phrases.break_evens(entries, answer.differing, _BREAK_EVENS_TOLD))
    if len(answer.curves) <= IN_FULL:
        blocks = _blocks(answer, answer.curves, answer.differing | set(labels.MAIN_SETTINGS))
        return FullAnswer("", None, blocks, break_even)
    blocks = _blocks(answer, answer.examples()[:_EXAMPLES], answer.differing)
    return FullAnswer(_title(answer), phrases.overview(answer, most_rows), blocks, break_even)


def _title(answer: Answer) -> str:
    """Return the heading of a table of many curves, with the troubles that they share."""
    curves = answer.curves
    title = f"{plain(answer.summary.name)}: {len(curves):,} curves"
    common = label(curves[0].curve.key, set(labels.MAIN_SETTINGS) - answer.differing)
    waiting = sum(bool(curve.data_waits) for curve in curves)
    disturbed = sum(bool(curve.disturbances) for curve in curves)
    retaken = sum(bool(curve.retakes) for curve in curves)
    if common:
        title += f" ({common})"
    if waiting:
        title += f". {waiting:,} mostly wait for data: speed up data loading first"
    if disturbed:
        title += f". The machine was disturbed in {disturbed:,} of them"
    if retaken:
        title += f". Disturbed trials were measured again in {retaken:,}"
    return title


def _blocks(whole: Answer, curves: list[CurveAnswer], shown: set[str]) -> tuple[Block, ...]:
    summary = whole.summary
    said: set[str] = set()  # What one curve has told need not be told again for the next.
    if summary.records:  # They hold whole runs, and no watch.
        said.add("profile_length")
    blocks = []
    for answer in curves:
        subject = label(whole.brief_key(answer.curve), shown) or plain(summary.name)
        lines = (*_curve_lines(answer, said), *_break_even_along_workers(summary, answer.curve))
        blocks.append(Block(subject, phrases.after_data_loading(answer, _advice(answer)), lines))
    return tuple(blocks)


def _advice(answer: CurveAnswer) -> str:
    if answer.unseen:
        return f"use {phrases.recommended(answer)}, {phrases.UNLESS_UNSEEN}"
    if answer.compared:
        return f"use {phrases.recommended(answer)}"
    if answer.curve.baseline:
        return f"only {phrases.where(answer, answer.curve.baseline)} measured, so no verdict on scaling"
    return "nothing could be measured"


def _curve_lines(answer: CurveAnswer, said: set[str]) -> Iterator[Line]:
    curve = answer.curve
    for note in [finding.text for finding in answer.data_waits] + answer.disturbances + answer.unseen:
        yield Line(plain(word(note)), "bad")
    points = _points_told(curve)
    for point in points:
        yield from _point_lines(answer, point, said)
    yield from _profile_length(points, said)
    for note in answer.retakes:
        yield Line(word(note), "aside")
    if len(points) < len(curve.points):
        yield Line(f"and {len(curve.points) - len(points):,} more points, which --json lists", "aside")
    for finding in curve.findings:
        if finding not in answer.data_waits and finding.kind not in said:
            said.add(finding.kind)
            yield Line(plain(word(finding.text)))


def _points_told(curve: Curve) -> list[CurvePoint]:
    """Choose the points to list: up to 16 evenly spaced, and the baseline, the recommended and the fastest."""
    kept = [curve.baseline, curve.recommended, curve.fastest, *spaced(curve.points, _POINTS_TOLD)]
    scales = {point.scale for point in kept if point}
    return [point for point in curve.points if point.scale in scales]


def _profile_length(points: list[CurvePoint], said: set[str]) -> Iterator[Line]:
    steps = [point.whole_run.profiled_steps for point in points if point.whole_run]
    if steps and "profile_length" not in said:
        said.add("profile_length")
        yield Line(f"Each point was watched for {min(steps):,} steps or more. `watch` looks for longer.", "aside")


def _break_even_along_workers(summary: Summary, curve: Curve) -> Iterator[Line]:
    for entry in summary.break_even:
        if entry.axis == "workers" and entry.status == "crosses" and entry.key == curve.key:
            yield Line(plain(word(entry.text)))


def _point_lines(answer: CurveAnswer, point: CurvePoint, said: set[str]) -> Iterator[Line]:
    falls_short = answer.falls_short(point)
    yield _figures(answer, point)
    yield from reasons.step_phases(point)
    yield from reasons.between_steps(point, answer.curve.unit)
    for note in point.whole_run.unseen[:_UNSEEN_TOLD] if point.whole_run else ():
        yield Line(f"not priced: {plain(word(note))}", "aside", 1)
    if _gets_all_evidence(answer, point):
        yield from reasons.evidence(point, said)
    elif falls_short:
        yield from reasons.why(point)
    yield from reasons.sites(point, falls_short)
    yield from reasons.remedies(point, said, suggest=falls_short or bool(answer.data_waits))


def _gets_all_evidence(answer: CurveAnswer, point: CurvePoint) -> bool:
    """Return whether this is a curve's only point, or the first or last that falls short and has evidence."""
    if not answer.compared:
        return True
    explained = [other.scale for other in answer.curve.measured if other.evidence and answer.falls_short(other)]
    return point.scale in explained[:1] + explained[-1:]


def _figures(answer: CurveAnswer, point: CurvePoint) -> Line:
    """Return a point's first line: its verdict, speed-up and throughput."""
    who = phrases.where(answer, point)
    if point.status != "ok":
        return Line(f"{who}: {phrases.outcome(point)}", "bad")
    rate = labels.rate(point.samples_per_s, answer.curve.unit)
    if point.tokens_per_s and answer.curve.unit != "tokens":
        rate += f" ({labels.rate(point.tokens_per_s, 'tokens')})"
    if point.verdict == "baseline":
        return Line(f"{who}: {rate}{_baseline_step(point)}")

    verdict_words = "no faster" if point.verdict == "same" else point.verdict
    text = f"{who} are {verdict_words}: {labels.speedup(point)}, {rate}"
    text += _efficiency(answer, point) + _against_previous(answer, point)
    if point.verdict == "slower":
        return Line(text, "bad")
    if point.verdict == "faster" and not answer.falls_short(point):
        return Line(text, "good")
    return Line(text)


def _baseline_step(point: CurvePoint) -> str:
    step_s = point.step_time_s
    if not step_s:
        return ""
    step = f", {duration(step_s)} a step"
    if point.data_wait_s is None:
        return step
    # Data loading can slow a step without being waited for, and the causes go by all that it costs.
    loading_s = (point.step_breakdown_s or {}).get("input", 0)
    if loading_s > point.data_wait_s + step_s / 10:
        return f"{step}, {loading_s / step_s:.0%} of it data loading"
    return f"{step}, {point.data_wait_s / step_s:.0%} of it waiting for data"


def _efficiency(answer: CurveAnswer, point: CurvePoint) -> str:
    if point.verdict != "faster":
        return ""
    efficient = f", {point.efficiency:.0%} efficient"
    if answer.is_borderline(point):
        return f"{efficient} (within noise of the {answer.min_efficiency:.0%} asked for)"
    if answer.falls_short(point):
        return f"{efficient} (under {answer.min_efficiency:.0%})"
    return efficient


def _against_previous(answer: CurveAnswer, point: CurvePoint) -> str:
    """Return a clause like `; 0.90x against 4 workers` if the point is slower than the previous worker count.

    It is empty otherwise, and if that count is the baseline's.
    """
    if not point.marginal_speedup or point.marginal_speedup >= 1:
        return ""
    previous = max(other.workers for other in answer.curve.measured if other.workers < point.workers)
    if previous == answer.curve.baseline_workers:
        return ""
    return f"; {labels.times(point.marginal_speedup)} against {placed(previous, None, answer.noun)}"
