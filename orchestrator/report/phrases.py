"""The parts of the answer that read the same at a glance and in full."""

from collections.abc import Iterator
from itertools import chain

from orchestrator.analysis import labels
from orchestrator.analysis.answers import BreakEven, Curve, CurvePoint
from orchestrator.analysis.labels import joined, label, plain
from orchestrator.quantities import placed
from orchestrator.report.answer import Answer, CurveAnswer
from orchestrator.report.text import Grid, Line, spaced
from orchestrator.report.wording import word
from orchestrator.report.wording.causes import main_cause

UNLESS_UNSEEN = "unless work that could not be priced changes that"
_OUTCOMES = {"oom": "out of memory", "timeout": "timed out"}


def outcome(point: CurvePoint) -> str:
    """Say how a point that has no timing ended."""
    return _OUTCOMES.get(point.status, point.status)


def where(answer: CurveAnswer, point: CurvePoint) -> str:
    """Name a point, as in `4 workers on 2 nodes`. `on 1 node` is said only if that count has several placements."""
    placements = sum(other.workers == point.workers for other in answer.curve.points)
    if point.nodes == 1 and placements > 1:
        return f"{placed(point.workers, None, answer.noun)} on 1 node"
    return placed(point.workers, point.nodes, answer.noun)


def recommended(answer: CurveAnswer) -> str:
    """Name the point to use, as in `2 workers for now`."""
    assert answer.curve.recommended
    workers = where(answer, answer.curve.recommended)
    return f"{workers} for now" if answer.provisional else workers


def after_data_loading(answer: CurveAnswer, advice: str) -> str:
    """Return `advice`, prefixed with `speed up data loading first` if the job mostly waits for data."""
    return f"speed up data loading first; {advice}" if answer.data_waits else advice


def overview(answer: Answer, most_rows: int) -> Grid:
    """Return a table with one row a curve."""

    def job(curve_answer: CurveAnswer) -> list[str]:
        return [str(curve_answer.curve.key.get(name)) for name in ("workload", "model")]

    shown = spaced(sorted(answer.curves, key=job), most_rows)
    return Grid.of([_overview_row(curve_answer, answer.differing) for curve_answer in shown], len(answer.curves))


def _overview_row(answer: CurveAnswer, differing: set[str]) -> dict[str, str | None]:
    curve = answer.curve
    chosen = curve.recommended
    return {
        "curve": label(curve.key, differing),
        "use": recommended(answer) if answer.compared else None,
        "throughput": labels.rate(chosen.samples_per_s, curve.unit) if chosen else None,
        f"most {answer.noun}s": _largest_point(curve) if answer.compared else None,
        "why": _why_briefly(answer),
        "best fix measured": _best_fix(curve),
    }


def _largest_point(curve: Curve) -> str:
    point = curve.measured[-1]
    against = "" if curve.baseline_workers == 1 else f" against {curve.baseline_workers:,}"
    efficiency = f", {point.efficiency:.0%} efficient" if point.verdict == "faster" else ""
    return f"{point.workers:,}{against} at {labels.speedup(point)}, {point.verdict}{efficiency}"


def _why_briefly(answer: CurveAnswer) -> str:
    reasons = []
    if answer.data_waits:
        reasons.append("mostly waits for data")
    elif answer.compared:
        reasons.append(main_cause(answer.curve.measured[-1]))
    reasons += dict.fromkeys(outcome(point) for point in answer.curve.points if point.status != "ok")
    if answer.unseen:
        reasons.append("some work not priced")
    if answer.disturbances:
        reasons.append("disturbed machine")
    return joined(*reasons)


def _best_fix(curve: Curve) -> str | None:
    fixes = chain.from_iterable(point.fixes for point in curve.points)
    gains = [(fix.gain, fix.name) for fix in fixes if fix.gain and fix.verdict == "faster"]
    if not gains:
        return None
    gain, name = max(gains)
    return f"{name}: {labels.times(gain)}"


def break_evens(entries: list[BreakEven], differing: set[str], most: int) -> Iterator[Line]:
    """Yield a line for each of at most `most` break-evens, the crossings first."""
    crossings = [entry for entry in entries if entry.status == "crosses"]
    others = [entry for entry in entries if entry.status != "crosses"]
    told = [*spaced(crossings, most), *others][:most]
    for entry in told:
        yield Line(joined(label(entry.key, differing), plain(word(entry.text)), by=": "))
    if len(entries) > len(told):
        yield Line(f"and {len(entries) - len(told):,} more, which --json lists", "aside")
