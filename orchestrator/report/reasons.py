"""The lines under a point: its cause, the evidence, the lines of source at fault, and the remedies."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from orchestrator.analysis.answers import CurvePoint, Fix
from orchestrator.analysis.labels import joined, plain, rate, with_interval
from orchestrator.diagnosis.losses import FLOOR
from orchestrator.quantities import duration
from orchestrator.report.text import Line
from orchestrator.report.wording import word
from orchestrator.report.wording.causes import WORDS
from orchestrator.spec.causes import RECURRING
from orchestrator.spec.site import Site

_MOST_UNTRIED = 3
_MOST_SITES = 3
_WORTH_A_CHANGE = 0.1
_LEAST_DIFFERENCE = 0.05
"""How much the whole run's throughput must differ from the steady steps' for both to be told."""
_LEAST_SHARE = 0.02
_NO_GAIN = {"same": "made no difference", "slower": "was slower", "inconclusive": "was inconclusive"}


def why(point: CurvePoint) -> list[Line]:
    """Return the line that gives a point's cause, if it has one."""
    if not (point.causes and point.evidence):
        return []
    return [Line(f"why: {_clause(word(point.evidence[0]))}", depth=1)]


def evidence(point: CurvePoint, said: set[str]) -> list[Line]:
    """Return the lines that give a point's cause and its other evidence.

    `said` holds the sentences that were shown already. They are left out, and new ones are added to it.
    """
    lines = why(point)
    sentences = map(word, point.evidence[len(lines) :])
    unsaid = [sentence for sentence in sentences if sentence not in said]
    said.update(unsaid)
    if unsaid:
        lines.append(Line(plain(" ".join(unsaid)), "aside", 1))
    return lines


def between_steps(point: CurvePoint, unit: str) -> list[Line]:
    """Return a line with the figures of the steady steps alone, and the shares of validation, checkpoints and the like.

    There is none unless the whole run's throughput differs from the steady steps' by 5% or more.
    """
    steady = point.steady
    if not (point.whole_run and point.samples_per_s and steady.samples_per_s and steady.speedup):
        return []
    if abs(point.samples_per_s / steady.samples_per_s - 1) < _LEAST_DIFFERENCE:
        return []
    figures = rate(steady.samples_per_s, unit)
    if steady.verdict != "baseline":
        figures = f"{with_interval(steady.speedup, steady.speedup_low, steady.speedup_high)}, {figures}"

    parts = []
    for cause in RECURRING:
        share = point.whole_run.share[str(cause.part)]
        if share >= _LEAST_SHARE:
            parts.append(f"{WORDS[cause.name].label} {share:.0%}")
    rest = f"; of the whole run, {joined(*parts)}" if parts else ""
    return [Line(f"steady steps alone: {figures}{rest}", "aside", 1)]


def step_phases(point: CurvePoint) -> list[Line]:
    """Return a line that says where a point's steady step goes, if it has a call tree."""
    if not (point.phases and point.step_time_s):
        return []
    shares = {phase: seconds / point.step_time_s for phase, seconds in point.phases.items()}
    if not (shares["backward"] or shares["optimizer"] or shares["sync"]):  # They were all inside one call.
        shares = {"passes and update" if phase == "forward" else phase: share for phase, share in shares.items()}
    parts = [f"{phase} {share:.0%}" for phase, share in shares.items() if share >= _LEAST_SHARE]
    return [Line(f"a step of {duration(point.step_time_s)}: {joined(*parts)}", "aside", 1)]


def sites(point: CurvePoint, falls_short: bool) -> Iterator[Line]:
    """Yield the report's lines for the sites that would save most, each followed by its code and its fix.

    A point that scales well gets only those that are worth a change all the same.
    """
    step_s = point.whole_run.step_s if point.whole_run else point.step_time_s or 0
    least_s = max((site.saves_s for site in point.sites), default=0) / 4
    if not (falls_short or point.causes or point.verdict == "baseline"):
        least_s = max(least_s, _WORTH_A_CHANGE * step_s)
    fixes = set()
    for site in point.sites[:_MOST_SITES]:
        if site.saves_s >= least_s or site.source == "experiment":
            needs_no_fix = site.fix in fixes or (site.source == "samples" and site.saves_s < FLOOR * step_s)
            yield from site_lines(replace(site, fix=None) if needs_no_fix else site)
            fixes.add(site.fix)


def site_lines(site: Site, depth: int = 1) -> Iterator[Line]:
    """Yield the lines for one site: its place and cost, its code, and its fix."""
    says_its_cost = site.source == "trace"
    cost = f" ({site_cost(site)})" if site.saves_s and not says_its_cost else ""
    yield Line(plain(f"{site.place} {word(site.what)}{cost}".strip()), depth=depth)
    if site.code:
        yield from _code([site.code], depth + 1)
    if site.fix:
        yield Line(plain(f"fix: {word(site.fix)}"), "good", depth + 1)


def site_cost(site: Site) -> str:
    """Return what a site loses against perfect scaling, and what it would save where that is clearly more."""
    if site.lost_s < 0.2 * site.saves_s:
        return f"costs {duration(site.saves_s)} a step"
    loses = f"loses {duration(site.lost_s)} a step"
    return loses if site.lost_s > 0.8 * site.saves_s else f"{loses}, and costs {duration(site.saves_s)} in all"


def remedies(point: CurvePoint, said: set[str], suggest: bool) -> Iterator[Line]:
    """Yield the remedies that were tried, the best first. With `suggest`, add a few others that are not in `said`."""
    tried = [fix for fix in point.fixes if _was_tried(fix)]
    for fix in tried:
        yield from _tried(fix)
    said.update(fix.name for fix in tried)
    if not suggest:
        return
    untried = [fix for fix in point.fixes if not _was_tried(fix)]
    for fix in untried[:_MOST_UNTRIED]:
        if fix.name not in said:
            said.add(fix.name)
            yield Line(f"try ({_marks(fix, 'not measured')}): {_advice_once(fix, said)}", depth=1)
            yield from _shortest_form(fix, depth=2)


def best_remedy(point: CurvePoint) -> list[Line]:
    """Return the lines for the remedy that was measured to gain most, or else for the first untried one."""
    promising = [fix for fix in point.fixes if fix.verdict == "faster" or not _was_tried(fix)]
    if not promising:
        return []
    fix = promising[0]
    if fix.gain is None:
        heading = f"try ({_marks(fix, 'not measured')})"
    else:
        gain = with_interval(fix.gain, fix.gain_low, fix.gain_high)
        heading = f"fix ({_marks(fix, f'measured: {gain}')})"
    first_sentence = word(fix.advice).partition(". ")[0]
    return [Line(f"{heading}: {_clause(first_sentence)}"), *_shortest_form(fix, depth=1)]


def _was_tried(fix: Fix) -> bool:
    return fix.gain is not None or bool(fix.error)


def _advice_once(fix: Fix, said: set[str]) -> str:
    """Return a remedy's advice, cut to its first sentence if another remedy has had the same caveat."""
    advice = word(fix.advice)
    first_sentence, _, caveat = advice.partition(". ")
    if caveat in said:
        return _clause(first_sentence)
    said.add(caveat)
    return _clause(advice)


def _tried(fix: Fix) -> Iterator[Line]:
    if fix.gain is None:
        yield Line(plain(f"{fix.name} could not be measured: {word(fix.error or '')}"), "aside", 1)
        return
    gain = with_interval(fix.gain, fix.gain_low, fix.gain_high)
    if fix.verdict in _NO_GAIN:
        yield Line(plain(f"{fix.name} {_NO_GAIN[fix.verdict]}: {gain}"), "aside", 1)
        return
    yield Line(f"fix, {gain} ({_marks(fix, 'measured')}): {_clause(word(fix.advice))}", "good", 1)
    forms = {
        "in the sweep file:": fix.sweep_lines,
        "or on the command line:": (fix.flags,) if fix.flags else (),
        "in your code:": fix.code_lines,
    }
    for place, lines in forms.items():
        if lines:
            yield Line(place, "aside", 2)
            yield from _code(lines, depth=3)


def _shortest_form(fix: Fix, depth: int) -> list[Line]:
    return _code([fix.flags] if fix.flags else fix.code_lines, depth)


def _code(lines: Sequence[str], depth: int) -> list[Line]:
    return [Line(plain(line), "code", depth) for line in lines]


def _marks(fix: Fix, first: str) -> str:
    return f"{first}; changes the optimisation" if fix.changes_optimisation else first


def _clause(sentence: str) -> str:
    """Turn a sentence into a clause that can follow a colon. `GPU` keeps its capital."""
    text = plain(sentence).rstrip(".")
    return text if text[1:2].isupper() else text[:1].lower() + text[1:]
