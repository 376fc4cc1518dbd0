"""The answer in words: what to do, the figure, the reason, the evidence. The terminal and the page both show this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.analysis.answers import BreakEven, Curve, CurvePoint, Fix
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import duration, placed
from orchestrator.report import labels
from orchestrator.report.labels import label, plain

IN_FULL = 6
"""With more curves than this, each gets a row of a table, and only examples are told in full."""
_EXAMPLES = 3
_POINTS_TOLD = 16
_UNTRIED_TOLD = 3
_OUTCOMES = {"oom": "out of memory", "timeout": "timed out"}


@dataclass(frozen=True)
class Line:
    text: str
    kind: Literal["plain", "good", "bad", "aside", "code"] = "plain"
    depth: int = 0


@dataclass(frozen=True)
class Block:
    subject: str
    answer: str
    lines: tuple[Line, ...] = ()


@dataclass(frozen=True)
class Grid:
    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    left_out: int = 0


@dataclass(frozen=True)
class Verdict:
    title: str
    overview: Grid | None
    curves: tuple[Block, ...]
    break_even: tuple[Line, ...]
    """Those that no block tells."""


def verdict(summary: Summary, most_rows: int) -> Verdict:
    curves = summary.curves
    differing = labels.varying(curve.key for curve in curves)
    if len(curves) <= IN_FULL:
        shown = differing | set(labels.MAIN_SETTINGS)
        told, title, overview = curves, "", None
    else:
        shown, told = differing, _examples(curves)
        common = label(curves[0].key, set(labels.MAIN_SETTINGS) - differing)
        title = f"{plain(summary.name)}: {len(curves):,} curves" + (f" ({common})" if common else "")
        overview = _overview(summary, shown, most_rows)
    blocks = tuple(_block(curve, label(curve.key, shown) or plain(summary.name), summary) for curve in told)
    # Along workers, the table and the blocks already show where the gain ends.
    entries = [entry for entry in summary.break_even if entry.axis != "workers"]
    return Verdict(title, overview, blocks, tuple(_break_even(entries, differing, most_rows // 3)))


def _examples(curves: Sequence[Curve]) -> tuple[Curve, ...]:
    """For each thing that goes wrong, the curve that shows it best."""
    chosen: dict[str, Curve] = {}
    for curve in sorted(curves, key=_telling):
        troubles = [finding.kind for finding in curve.findings if finding.kind in ("waits_for_data", "same_samples")]
        troubles += [point.cause for point in curve.measured if point.cause not in (None, "none")]
        if new := [trouble for trouble in troubles if trouble not in chosen]:
            chosen |= dict.fromkeys(new, curve)
    return tuple({id(curve): curve for curve in chosen.values()}.values())[:_EXAMPLES]


def _telling(curve: Curve) -> tuple[float, float]:
    gain = max((fix.gain or 0 for point in curve.points for fix in point.fixes), default=0)
    return -gain, min((point.efficiency or 1 for point in curve.measured), default=1)


def _overview(summary: Summary, shown: set[str], most_rows: int) -> Grid:
    noun, rows = summary.worker_noun, []
    for curve in summary.curves[:most_rows]:
        chosen, last = curve.recommended, curve.measured[-1] if len(curve.measured) > 1 else None
        why = [labels.CAUSES.get(last.cause or "", "")] if last else []
        if any(finding.kind == "waits_for_data" for finding in curve.findings):
            why = ["mostly waits for data"]
        why += dict.fromkeys(_OUTCOMES.get(p.status, p.status) for p in curve.points if p.status != "ok")
        rows.append(
            (
                label(curve.key, shown),
                _use(curve, noun).removeprefix("use ") if last else "-",
                labels.rate(chosen.samples_per_s, curve.unit) if chosen else "",
                f"{last.workers:,}: {labels.speedup(last)} {last.verdict}" if last else "",
                ", ".join(filter(None, why)),
            )
        )
    header = ("curve", "use", "throughput", f"with the most {noun}s", "why")
    kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return Grid(
        tuple(header[index] for index in kept),
        tuple(tuple(row[index] for index in kept) for row in rows),
        len(summary.curves) - len(rows),
    )


def _use(curve: Curve, noun: str) -> str:
    assert curve.recommended
    open_ = curve.recommended is curve.baseline and any(
        point.verdict == "inconclusive" and (point.speedup or 0) > 1 for point in curve.measured
    )
    return f"use {_where(curve, curve.recommended, noun)}" + (" for now" if open_ else "")


def _where(curve: Curve, point: CurvePoint, noun: str) -> str:
    """A count that was placed in several ways says which, even for one node."""
    if point.nodes == 1 and sum(other.workers == point.workers for other in curve.points) > 1:
        return f"{placed(point.workers, None, noun)} on 1 node"
    return placed(point.workers, point.nodes, noun)


def _block(curve: Curve, subject: str, summary: Summary) -> Block:
    noun = summary.worker_noun
    waiting = [finding for finding in curve.findings if finding.kind == "waits_for_data"]
    if not curve.measured:
        answer = "nothing could be measured"
    elif len(curve.measured) == 1:
        answer = f"only {_where(curve, curve.measured[0], noun)} measured, so no verdict on scaling"
    else:
        answer = _use(curve, noun)
    lines = [Line(plain(finding.text), "bad") for finding in waiting]
    points = curve.points
    if len(points) > _POINTS_TOLD:
        marked = (curve.baseline, curve.recommended, curve.fastest)
        every = -(-len(points) // _POINTS_TOLD)
        points = tuple(p for i, p in enumerate(points) if i % every == 0 or p is points[-1] or p in marked)
    told: set[str] = set()
    for point in points:
        lines += _point(curve, point, summary)
        lines += _reasons(point, told)
    if len(points) < len(curve.points):
        lines.append(Line(f"and {len(curve.points) - len(points):,} more points, which --json lists", "aside"))
    lines += [Line(plain(finding.text)) for finding in curve.findings if finding.kind != "waits_for_data"]
    lines += [
        Line(plain(entry.text))
        for entry in summary.break_even
        if entry.axis == "workers" and entry.status == "crosses" and entry.key == curve.key
    ]
    return Block(subject, f"speed up the input first; {answer}" if waiting else answer, tuple(lines))


def _point(curve: Curve, point: CurvePoint, summary: Summary) -> Iterator[Line]:
    where = _where(curve, point, summary.worker_noun)
    if point.status != "ok":
        yield Line(f"{where}: {_OUTCOMES.get(point.status, point.status)}", "bad")
        return
    rate = labels.rate(point.samples_per_s, curve.unit)
    if point.verdict == "baseline":
        step = f", {duration(point.step_time_s)} a step" if point.step_time_s else ""
        if point.step_time_s and point.data_wait_s is not None:
            step += f", {point.data_wait_s / point.step_time_s:.0%} of it waiting for data"
        yield Line(f"{where}: {rate}{step}")
        return
    said = {"same": "are no faster", "inconclusive": "are inconclusive"}.get(
        point.verdict or "", f"are {point.verdict}"
    )
    text = f"{where} {said}: {labels.speedup(point)}, {rate}"
    efficient = (point.efficiency or 0) >= summary.min_efficiency - 1e-9
    if point.verdict == "faster":
        text += f", {point.efficiency:.0%} efficient" + ("" if efficient else f" (under {summary.min_efficiency:.0%})")
    previous = max((other.workers for other in curve.measured if other.workers < point.workers), default=None)
    if previous != curve.baseline_workers and point.marginal_speedup and point.marginal_speedup < 1:
        text += f"; {labels.times(point.marginal_speedup)} of {previous:,}"
    yield Line(
        text, "bad" if point.verdict == "slower" else "good" if point.verdict == "faster" and efficient else "plain"
    )


def _reasons(point: CurvePoint, told: set[str]) -> Iterator[Line]:
    """`told` holds the untried remedies already given for this curve."""
    for index, sentence in enumerate(point.evidence):
        explains = index == 0 and point.cause not in (None, "none")
        yield Line(plain(f"why: {sentence}" if explains else sentence), "plain" if explains else "aside", 1)
    tried = [fix for fix in point.fixes if fix.gain is not None or fix.error]
    untried = [fix for fix in point.fixes if fix not in tried and fix.name not in told][:_UNTRIED_TOLD]
    told.update(fix.name for fix in point.fixes)
    for fix in sorted(tried, key=lambda fix: -(fix.gain or 0)) + untried:
        yield from _fix(fix)


def _fix(fix: Fix) -> Iterator[Line]:
    advice = plain(fix.advice).rstrip(".") + (" (changes the optimisation)" if fix.changes_optimisation else "")
    if fix.error:
        yield Line(f"could not be tried: {advice}: {plain(fix.error).strip().splitlines()[-1]}", "aside", 1)
        return
    if fix.gain is None:
        yield Line(f"try (not measured): {advice}", depth=1)
    else:
        gain = labels.with_interval(fix.gain, fix.gain_low, fix.gain_high)
        if fix.verdict != "faster":
            yield Line(f"measured, {fix.verdict or 'inconclusive'} at {gain}: {advice}", "aside", 1)
            return
        yield Line(f"fix, measured at {gain}: {advice}", "good", 1)
    if fix.sweep_lines:
        yield Line("in the sweep file" + (f", or with {plain(fix.flags)}" if fix.flags else ":"), "aside", 2)
        yield from (Line(plain(line), "code", 3) for line in fix.sweep_lines)
    if fix.code_lines:
        yield Line("in your code:", "aside", 2)
        yield from (Line(plain(line), "code", 3) for line in fix.code_lines)


def _break_even(entries: list[BreakEven], shown: set[str], most: int) -> Iterator[Line]:
    crossings_first = sorted(entries, key=lambda entry: (entry.status != "crosses", entry.status == "inconclusive"))
    for entry in crossings_first[:most]:
        yield Line(": ".join(filter(None, [label(entry.key, shown), plain(entry.text)])))
    if len(entries) > most:
        yield Line(f"and {len(entries) - most:,} more, which --json lists", "aside")
