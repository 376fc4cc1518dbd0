"""The answer in words: what to do, the figure, the reason, the evidence. The terminal and the page both show this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from orchestrator.analysis import labels
from orchestrator.analysis.answers import BreakEven, Curve, CurvePoint, is_efficient
from orchestrator.analysis.cautions import DISTURBED, RETAKEN
from orchestrator.analysis.labels import label, plain
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import duration, placed
from orchestrator.report import reasons
from orchestrator.report.text import Block, Grid, Line, spaced
from orchestrator.report.wording import word

IN_FULL = 6
"""With more curves than this, each gets a row of a table, and only examples are told in full."""
_EXAMPLES = 3
_POINTS_TOLD = 16
_BREAK_EVENS_TOLD = 16
OUTCOMES = {"oom": "out of memory", "timeout": "timed out"}


@dataclass(frozen=True)
class Verdict:
    title: str
    overview: Grid | None
    curves: tuple[Block, ...]
    break_even: tuple[Line, ...]
    """Those that no block tells."""


def verdict(summary: Summary, most_rows: int) -> Verdict:
    steady = {point.point_id: point for curve in summary.curves for point in curve.points if point.whole_run}
    summary = summary.overall
    curves = summary.curves
    differing = labels.varying(curve.key for curve in curves)
    if len(curves) <= IN_FULL:
        shown = differing | set(labels.MAIN_SETTINGS)
        told, title, rows = curves, "", None
    else:
        shown, told = differing, _examples(curves, summary.min_efficiency)
        common = label(curves[0].key, set(labels.MAIN_SETTINGS) - differing)
        title = f"{plain(summary.name)}: {len(curves):,} curves" + (f" ({common})" if common else "")
        if waiting := sum(map(waits, curves)):
            title += f". {waiting:,} mostly wait for data: speed up data loading first"
        if disturbed := sum(bool(_noted(curve, DISTURBED)) for curve in curves):
            title += f". The machine was disturbed in {disturbed:,} of them"
        if retaken := sum(bool(_noted(curve, RETAKEN)) for curve in curves):
            title += f". Disturbed trials were measured again in {retaken:,}"
        rows = overview(summary, shown, most_rows)
    said: set[str] = set()
    blocks = tuple(
        _block(curve, label(curve.key, shown) or plain(summary.name), summary, said, steady) for curve in told
    )
    # Along workers, the table and the blocks already show where the gain ends.
    entries = [entry for entry in summary.break_even if entry.axis != "workers"]
    return Verdict(title, rows, blocks, tuple(break_even(entries, differing, _BREAK_EVENS_TOLD)))


def _examples(curves: Sequence[Curve], min_efficiency: float) -> tuple[Curve, ...]:
    """For each thing that goes wrong, the curve that shows it best."""
    chosen: dict[str, Curve] = {}
    for curve in sorted(curves, key=_telling):
        troubles: list[str] = [one.kind for one in curve.findings if one.kind in ("waits_for_data", "same_samples")]
        troubles += [
            p.cause for p in curve.measured if p.cause not in (None, "none") and falls_short(p, min_efficiency)
        ]
        if new := [trouble for trouble in troubles if trouble not in chosen]:
            chosen |= dict.fromkeys(new, curve)
    return tuple({id(curve): curve for curve in chosen.values()}.values())[:_EXAMPLES]


def waits(curve: Curve) -> bool:
    return any(finding.kind == "waits_for_data" for finding in curve.findings)


def _noted(curve: Curve, code: str) -> list[str]:
    return [word(note) for note in curve.notes if getattr(note, "code", None) == code]


def _telling(curve: Curve) -> tuple[float, float]:
    gain = max((fix.gain or 0 for point in curve.points for fix in point.fixes), default=0)
    return -gain, min((point.efficiency or 1 for point in curve.measured), default=1)


def overview(summary: Summary, shown: set[str], most_rows: int) -> Grid:
    noun, rows = summary.worker_noun, []
    by_job = sorted(summary.curves, key=lambda curve: [str(curve.key.get(name)) for name in ("workload", "model")])
    for curve in spaced(by_job, most_rows):
        chosen, last = curve.recommended, curve.measured[-1] if len(curve.measured) > 1 else None
        why = [labels.cause(last.cause or "", last)] if last else []
        if waits(curve):
            why = ["mostly waits for data"]
        why += dict.fromkeys(OUTCOMES.get(p.status, p.status) for p in curve.points if p.status != "ok")
        why += ["disturbed machine"] if _noted(curve, DISTURBED) else []
        fixes = [fix for point in curve.points for fix in point.fixes if fix.verdict == "faster"]
        gains = [(fix.gain, f"{fix.name}: {labels.times(fix.gain)}") for fix in fixes if fix.gain]
        rows.append(
            {
                "curve": label(curve.key, shown),
                "use": use(curve, summary).removeprefix("use ") if last else None,
                "throughput": chosen and labels.rate(chosen.samples_per_s, curve.unit),
                f"most {noun}s": last and _briefly(curve, last),
                "why": ", ".join(filter(None, why)),
                "best fix measured": max(gains)[1] if gains else None,
            }
        )
    return Grid.of(rows, len(summary.curves))


def _briefly(curve: Curve, point: CurvePoint) -> str:
    against = "" if curve.baseline_workers == 1 else f" against {curve.baseline_workers:,}"
    efficiency = f", {point.efficiency:.0%} efficient" if point.verdict == "faster" else ""
    return f"{point.workers:,}{against} at {labels.speedup(point)}, {point.verdict}{efficiency}"


def use(curve: Curve, summary: Summary) -> str:
    assert curve.recommended
    open_ = curve.recommended is curve.baseline and any(
        point.verdict == "inconclusive" and (point.speedup or 0) > 1 for point in curve.measured
    )
    quicker = [point for point in curve.measured if (point.speedup or 0) > (curve.recommended.speedup or 0)]
    open_ |= any(point.verdict == "faster" and _borderline(point, summary.min_efficiency) for point in quicker)
    return f"use {where(curve, curve.recommended, summary.worker_noun)}" + (" for now" if open_ else "")


def _borderline(point: CurvePoint, min_efficiency: float) -> bool:
    """Whether another run could well put its efficiency on the other side."""
    if not (point.efficiency and point.speedup and point.speedup_low and point.speedup_high):
        return False
    return point.speedup_low < min_efficiency * point.speedup / point.efficiency < point.speedup_high


def where(curve: Curve, point: CurvePoint, noun: str) -> str:
    """A count that was placed in several ways says which, even for one node."""
    if point.nodes == 1 and sum(other.workers == point.workers for other in curve.points) > 1:
        return f"{placed(point.workers, None, noun)} on 1 node"
    return placed(point.workers, point.nodes, noun)


def _block(curve: Curve, subject: str, summary: Summary, said: set[str], steady: dict[str | None, CurvePoint]) -> Block:
    """`said` gathers what need not be said again for the next curve. `steady` has the points' steady figures."""
    noun = summary.worker_noun
    waiting = [finding for finding in curve.findings if finding.kind == "waits_for_data"]
    if not curve.measured:
        answer = "nothing could be measured"
    elif len(curve.measured) == 1:
        answer = f"only {where(curve, curve.measured[0], noun)} measured, so no verdict on scaling"
    else:
        answer = use(curve, summary)
    lines = [Line(plain(finding.text), "bad") for finding in waiting]
    lines += [Line(plain(note), "bad") for note in _noted(curve, DISTURBED)]
    points = curve.points
    if len(points) > _POINTS_TOLD:
        kept = [curve.baseline, curve.recommended, curve.fastest, *spaced(points, _POINTS_TOLD)]
        points = tuple(point for point in points if point in kept)
    short = [point for point in curve.measured if falls_short(point, summary.min_efficiency)]
    explained = [point for point in short if point.evidence]
    for point in points:
        lines += _point(curve, point, summary)
        lines += reasons.between_steps(point, steady.get(point.point_id), curve.unit)
        in_full = point in explained[:1] + explained[-1:] or len(curve.measured) == 1
        lines += reasons.evidence(point, said) if in_full else reasons.why(point) if point in short else []
        lines += reasons.sites(point, point in short)
        lines += reasons.remedies(point, said, suggest=point in short or bool(waiting))
    if (watched := [point.whole_run.watched_steps for point in points if point.whole_run]) and "watched" not in said:
        lines.append(
            Line(f"Each point was watched for {min(watched):,} steps or more. `watch` finds rarer pauses.", "aside")
        )
        said.add("watched")
    lines += [Line(note, "aside") for note in _noted(curve, RETAKEN)]
    if len(points) < len(curve.points):
        lines.append(Line(f"and {len(curve.points) - len(points):,} more points, which --json lists", "aside"))
    for finding in curve.findings:
        if finding not in waiting and finding.kind not in said:
            lines.append(Line(plain(finding.text)))
            said.add(finding.kind)
    lines += [
        Line(plain(entry.text))
        for entry in summary.break_even
        if entry.axis == "workers" and entry.status == "crosses" and entry.key == curve.key
    ]
    return Block(subject, f"speed up data loading first; {answer}" if waiting else answer, tuple(lines))


def falls_short(point: CurvePoint, min_efficiency: float) -> bool:
    return point.verdict != "baseline" and not is_efficient(point.efficiency, min_efficiency)


def _point(curve: Curve, point: CurvePoint, summary: Summary) -> Iterator[Line]:
    who = where(curve, point, summary.worker_noun)
    if point.status != "ok":
        yield Line(f"{who}: {OUTCOMES.get(point.status, point.status)}", "bad")
        return
    rate = labels.rate(point.samples_per_s, curve.unit)
    if point.tokens_per_s and curve.unit != "tokens":
        rate += f" ({labels.rate(point.tokens_per_s, 'tokens')})"
    if point.verdict == "baseline":
        step = f", {duration(point.step_time_s)} a step" if point.step_time_s else ""
        if point.step_time_s and point.data_wait_s is not None:
            # Data loading can slow a step without being waited for, and the causes go by all that it costs.
            loading_s = (point.step_breakdown_s or {}).get("input", 0)
            if loading_s > point.data_wait_s + point.step_time_s / 10:
                step += f", {loading_s / point.step_time_s:.0%} of it data loading"
            else:
                step += f", {point.data_wait_s / point.step_time_s:.0%} of it waiting for data"
        yield Line(f"{who}: {rate}{step}")
        return
    said = {"same": "are no faster", "inconclusive": "are inconclusive"}.get(
        point.verdict or "", f"are {point.verdict}"
    )
    text = f"{who} {said}: {labels.speedup(point)}, {rate}"
    efficient = not falls_short(point, summary.min_efficiency)
    if point.verdict == "faster":
        bar = f"{summary.min_efficiency:.0%}"
        remark = f" (within noise of the {bar} asked for)" if _borderline(point, summary.min_efficiency) else ""
        text += f", {point.efficiency:.0%} efficient" + (remark or ("" if efficient else f" (under {bar})"))
    previous = max((other.workers for other in curve.measured if other.workers < point.workers), default=None)
    if previous != curve.baseline_workers and point.marginal_speedup and point.marginal_speedup < 1:
        text += f"; {labels.times(point.marginal_speedup)} against {placed(previous or 0, None, summary.worker_noun)}"
    yield Line(
        text, "bad" if point.verdict == "slower" else "good" if point.verdict == "faster" and efficient else "plain"
    )


def break_even(entries: list[BreakEven], shown: set[str], most: int) -> Iterator[Line]:
    crossings = [entry for entry in entries if entry.status == "crosses"]
    others = [entry for entry in entries if entry.status != "crosses"]
    told = [*spaced(crossings, most), *others][:most]
    for entry in told:
        yield Line(": ".join(filter(None, [label(entry.key, shown), plain(entry.text)])))
    if len(entries) > len(told):
        yield Line(f"and {len(entries) - len(told):,} more, which --json lists", "aside")
