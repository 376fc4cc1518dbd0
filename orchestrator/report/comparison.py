"""Two runs side by side, in the terminal or as JSON."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, astuple
from statistics import median
from typing import Any

from rich.console import Console
from rich.text import Text

from orchestrator.analysis import labels
from orchestrator.analysis.compare import Comparison, Match, Timed
from orchestrator.quantities import counted, duration, placed
from orchestrator.report.document import dumps
from orchestrator.report.terminal import show_left_out, standard_output, table, warn
from orchestrator.report.wording import word
from orchestrator.results.schema import FORMAT_VERSION

_MOST_ROWS = 60
_STYLES = {"faster": "green", "mended": "green", "slower": "yellow", "broken": "red"}


def show(comparison: Comparison, *, as_json: bool = False) -> None:
    """Print a comparison of two runs, as tables or as JSON, and its warnings on standard error."""
    warn(comparison.warnings)
    if as_json:
        print(dumps(document(comparison)))
        return
    console = standard_output()
    console.print(Text(_tally(comparison.matches), "bold"))
    if comparison.rehearsal:
        console.print(_misses(comparison))
    shown = _varying_within_runs(comparison)
    _show_matches(console, comparison, shown)
    _show_unmatched(console, "Only before", comparison.only_before, shown, comparison.worker_noun)
    _show_unmatched(console, "Only after", comparison.only_after, shown, comparison.worker_noun)
    _show_slower_lines(console, comparison)
    _show_differences(console, comparison)
    if comparison.fail_below is not None:
        console.print(_gate(comparison))


def _tally(matches: Sequence[Match]) -> str:
    counts = Counter(match.verdict.replace("_", " ") for match in matches)
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.most_common())
    return f"{counted(len(matches), 'point')} in both runs: {verdicts}"


def _varying_within_runs(comparison: Comparison) -> set[str]:
    """Return the settings that tell the points of either run apart."""
    before = [match.before for match in comparison.matches] + list(comparison.only_before)
    after = [match.after for match in comparison.matches] + list(comparison.only_after)
    return labels.varying(point.key for point in before) | labels.varying(point.key for point in after)


def _show_matches(console: Console, comparison: Comparison, shown: set[str]) -> None:
    matches = list(comparison.matches)
    if len(matches) > _MOST_ROWS:  # The worst must not be the rows that are cut.
        matches.sort(key=lambda match: (not match.trips, match.ratio.value if match.ratio else 0))
    rows = [_row(comparison, match, shown) for match in matches[:_MOST_ROWS]]
    sides = [_heading(comparison, side) for side in ("before", "after")]
    header = ("point", *sides, "after / before", "", "miss" if comparison.rehearsal else "")
    console.print(table(header, rows))
    show_left_out(console, len(matches) - len(rows))


def _show_unmatched(console: Console, heading: str, points: Sequence[Timed], shown: set[str], noun: str) -> None:
    if points:
        rows = [(_name(point, shown, noun), _rate(point)) for point in points[:_MOST_ROWS]]
        console.print(Text(f"\n{heading}", "bold"), table(("", ""), rows))
        show_left_out(console, len(points) - len(rows))


def _show_slower_lines(console: Console, comparison: Comparison) -> None:
    rows = []
    for line in comparison.slower_lines[:_MOST_ROWS]:
        workers = counted(line.workers, comparison.worker_noun)
        place = labels.plain(f"{line.file}:{line.line}")
        rows.append((workers, place, labels.plain(line.code), duration(line.before_s), duration(line.after_s)))
    if rows:
        console.print(Text("\nThe line that got slower", "bold"), table(("", "", "", "before", "after"), rows))


def _show_differences(console: Console, comparison: Comparison) -> None:
    rows = []
    for difference in comparison.differences:
        rows.append(["-" if value is None else labels.plain(value) for value in astuple(difference)])
    if rows:
        console.print(Text("\nWhat differs", "bold"), table(("", "before", "after"), rows))


def _heading(comparison: Comparison, side: str) -> str:
    """Name one side of the comparison, with its basis if it alone was not measured."""
    if side != comparison.rehearsal:
        return side
    bases = {getattr(match, side).key.get("basis") for match in comparison.matches}
    return f"{side} (simulated)" if "simulated" in bases else f"{side} (rehearsed)"


def _misses(comparison: Comparison) -> str:
    """Say how far the rehearsed step times were from the real ones."""
    # One worker of a rehearsal is a real run, unless its GPU is simulated.
    modelled = [match for match in comparison.matches if match.before.workers > 1 or _is_simulated(match)]
    signed = [comparison.miss(match) for match in modelled]
    misses = [abs(miss) for miss in signed if miss is not None]
    if not misses:
        return "No point of several workers was both rehearsed and run."
    return f"The rehearsal missed the step time by {median(misses):.0%} at the median, and {max(misses):.0%} at worst."


def _is_simulated(match: Match) -> bool:
    return "simulated" in (match.before.key.get("basis"), match.after.key.get("basis"))


def _name(point: Timed, shown: set[str], noun: str) -> str:
    return labels.joined(labels.label(point.key, shown), placed(point.workers, point.nodes, noun), by=": ")


def _rate(point: Timed) -> str:
    return labels.rate(point.samples_per_s, point.unit or "samples") or point.status


def _row(comparison: Comparison, match: Match, shown: set[str]) -> tuple[str | Text, ...]:
    named = match.after if comparison.rehearsal == "after" else match.before  # A rehearsed point has the link.
    ratio = match.ratio
    miss = comparison.miss(match)
    return (
        _name(named, shown, comparison.worker_noun),
        _rate(match.before),
        _rate(match.after),
        labels.with_interval(ratio.value, ratio.low, ratio.high) if ratio else "",
        _verdict(match),
        "" if miss is None else f"{miss:+.0%}",
    )


def _verdict(match: Match) -> Text:
    verdict = match.verdict.replace("_", " ")
    if match.trips:
        return Text(f"{verdict}, fails the gate", "red")
    return Text(verdict, _STYLES.get(match.verdict, ""))


def _gate(comparison: Comparison) -> Text:
    limit = f"{comparison.fail_below:g}x"
    if not comparison.tripped:
        return Text(f"\nPassed: no point is shown to be below {limit}.", "bold green")
    broken = sum(match.verdict == "broken" for match in comparison.matches)
    slow = sum(match.trips for match in comparison.matches) - broken
    causes = []
    if slow:
        causes.append(f"{counted(slow, 'point')} fell below {limit}")
    if broken:
        causes.append(f"{counted(broken, 'point')} stopped running")
    return Text(f"\nFailed: {'; '.join(causes)}.", "bold red")


def document(comparison: Comparison) -> dict[str, Any]:
    """Return what `compare --json` prints."""
    is_recorded = all(
        side.key.get("basis") == "recorded" for one in comparison.matches for side in (one.before, one.after)
    )
    return {
        "format_version": FORMAT_VERSION,
        **({"basis": "recorded"} if is_recorded else {}),
        "fail_below": comparison.fail_below,
        "passed": None if comparison.fail_below is None else not comparison.tripped,
        "warnings": [word(warning) for warning in comparison.warnings],
        "rehearsal": comparison.rehearsal,
        "points": [_match_fields(comparison, match) for match in comparison.matches],
        "only_before": [_place_fields(point) | _result_fields(point) for point in comparison.only_before],
        "only_after": [_place_fields(point) | _result_fields(point) for point in comparison.only_after],
        "slower_lines": [asdict(line) for line in comparison.slower_lines],
        "differences": [asdict(difference) for difference in comparison.differences],
    }


def _match_fields(comparison: Comparison, match: Match) -> dict[str, Any]:
    ratio = match.ratio
    return _place_fields(match.before) | {
        "before": _result_fields(match.before),
        "after": _result_fields(match.after),
        "ratio": ratio.value if ratio else None,
        "ratio_low": ratio.low if ratio else None,
        "ratio_high": ratio.high if ratio else None,
        "verdict": match.verdict,
        "miss": comparison.miss(match),
        "fails_gate": match.trips,
    }


def _place_fields(point: Timed) -> dict[str, Any]:
    return {"key": point.key, "workers": point.workers, "nodes": point.nodes}


def _result_fields(point: Timed) -> dict[str, Any]:
    return {"status": point.status, "samples_per_s": point.samples_per_s, "unit": point.unit, "repeats": point.repeats}
