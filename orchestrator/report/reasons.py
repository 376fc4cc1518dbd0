"""What is said under a point: its cause, the evidence, and the remedies."""

from collections.abc import Iterator, Sequence

from orchestrator.analysis.answers import CurvePoint, Fix
from orchestrator.analysis.labels import CAUSES, plain, rate, speedup, with_interval
from orchestrator.analysis.words import duration
from orchestrator.report.text import Line

_MOST_UNTRIED = 3


def why(point: CurvePoint) -> list[Line]:
    if point.cause in (None, "none") or not point.evidence:
        return []
    return [Line(f"why: {_clause(point.evidence[0])}", depth=1)]


def evidence(point: CurvePoint, said: set[str]) -> list[Line]:
    """The cause, then those sentences that are not yet in `said`."""
    cause = why(point)
    new = [sentence for sentence in point.evidence[len(cause) :] if sentence not in said]
    said.update(new)
    return [*cause, *([Line(plain(" ".join(new)), "aside", 1)] if new else [])]


def between_steps(point: CurvePoint, steady: CurvePoint | None, unit: str) -> Iterator[Line]:
    """The steady figure, where the whole run's is not the same."""
    if not (point.whole_run and steady) or abs((point.samples_per_s or 0) / (steady.samples_per_s or 1) - 1) < 0.05:
        return
    shares = {name: share for name, share in point.whole_run.share.items() if name != "steps" and share >= 0.02}
    parts = ", ".join(f"{CAUSES.get(name, 'pauses')} {share:.0%}" for name, share in shares.items())
    alone = ", ".join([*[speedup(steady)] * (steady.verdict != "baseline"), rate(steady.samples_per_s, unit)])
    yield Line(f"steady steps alone: {alone}" + (f"; of the whole run, {parts}" if parts else ""), "aside", 1)


def sites(point: CurvePoint, falls_short: bool) -> Iterator[Line]:
    """The top two lines where scaling is lost, or the one in which the baseline wastes most."""
    for site in point.sites[: 2 if falls_short or point.causes else 1 if point.verdict == "baseline" else 0]:
        if site.lost_s >= point.sites[0].lost_s / 4:
            cost = f" (loses {duration(site.lost_s)} a step)" if site.lost_s else ""
            yield Line(plain(f"{site.file}:{site.line} {site.what}{cost}"), depth=1)
            yield from _code([site.code], depth=2)


def remedies(point: CurvePoint, said: set[str], suggest: bool) -> Iterator[Line]:
    """All that were tried, the best first. With `suggest`, a few that were not, unless they are in `said`."""
    tried = [fix for fix in point.fixes if fix.gain is not None or fix.error]
    untried = [fix for fix in point.fixes if fix not in tried][: _MOST_UNTRIED if suggest else 0]
    for fix in sorted(tried, key=lambda fix: -(fix.gain or 0)):
        yield from _tried(fix)
    for fix in untried:
        if fix.name not in said:
            advice, _, caveat = fix.advice.partition(". ")
            advice = advice if caveat in said else fix.advice
            said.add(caveat)
            yield Line(f"try ({_marks(fix, 'not measured')}): {_clause(advice)}", depth=1)
            yield from _code([fix.flags] if fix.flags else fix.code_lines, depth=2)
    said.update(fix.name for fix in tried + untried)


def best_remedy(point: CurvePoint) -> Iterator[Line]:
    """The one that gained most, or else the first that was not tried."""
    for fix in point.fixes:
        if fix.verdict == "faster" or (fix.gain is None and not fix.error):
            gain = (
                "not measured"
                if fix.gain is None
                else f"measured: {with_interval(fix.gain, fix.gain_low, fix.gain_high)}"
            )
            yield Line(
                f"{'fix' if fix.gain else 'try'} ({_marks(fix, gain)}): {_clause(fix.advice.partition('. ')[0])}",
                depth=1,
            )
            yield from _code([fix.flags] if fix.flags else fix.code_lines, depth=2)
            return


def _tried(fix: Fix) -> Iterator[Line]:
    if fix.gain is None:
        yield Line(plain(f"{fix.name} could not be measured: {fix.error}"), "aside", 1)
        return
    gain = with_interval(fix.gain, fix.gain_low, fix.gain_high)
    if fix.verdict != "faster":
        outcome = {"same": "made no difference", "slower": "was slower"}.get(fix.verdict or "", "was inconclusive")
        yield Line(plain(f"{fix.name} {outcome}: {gain}"), "aside", 1)
        return
    yield Line(f"fix, {gain} ({_marks(fix, 'measured')}): {_clause(fix.advice)}", "good", 1)
    for place, lines in (
        ("in the sweep file:", fix.sweep_lines),
        ("or on the command line:", (fix.flags,) if fix.flags else ()),
        ("in your code:", fix.code_lines),
    ):
        if lines:
            yield Line(place, "aside", 2)
            yield from _code(lines, depth=3)


def _code(lines: Sequence[str], depth: int) -> list[Line]:
    return [Line(plain(line), "code", depth) for line in lines]


def _marks(fix: Fix, first: str) -> str:
    return f"{first}; changes the optimisation" if fix.changes_optimisation else first


def _clause(sentence: str) -> str:
    """A sentence, to follow a colon. `GPU` keeps its capital."""
    text = plain(sentence).rstrip(".")
    return text if text[1:2].isupper() else text[:1].lower() + text[1:]
