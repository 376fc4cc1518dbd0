"""Two runs side by side, in the terminal or as JSON."""

from collections import Counter
from dataclasses import asdict, astuple
from statistics import median
from typing import Any

from rich.text import Text

from orchestrator.analysis import labels
from orchestrator.analysis.compare import Comparison, Match, Timed
from orchestrator.analysis.words import counted, duration, placed
from orchestrator.report.document import dumps
from orchestrator.report.terminal import show_left_out, standard_output, table, warn
from orchestrator.results.schema import FORMAT_VERSION

_MOST_ROWS = 60
_STYLES = {"faster": "green", "mended": "green", "slower": "yellow", "broken": "red"}


def show(comparison: Comparison, *, as_json: bool = False) -> None:
    warn(comparison.warnings)
    if as_json:
        print(dumps(document(comparison)))
        return
    console = standard_output()
    matches, noun = comparison.matches, comparison.worker_noun
    counts = Counter(match.verdict.replace("_", " ") for match in matches)
    tally = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.most_common())
    console.print(Text(f"{counted(len(matches), 'point')} in both runs: {tally}", "bold"))

    if comparison.rehearsal:
        console.print(_misses(comparison))

    shown = labels.varying(point.key for point in (*(match.before for match in matches), *comparison.only_before))
    shown |= labels.varying(point.key for point in (*(match.after for match in matches), *comparison.only_after))
    if len(matches) > _MOST_ROWS:  # The worst must not be the rows that are cut.
        matches = tuple(sorted(matches, key=lambda match: (not match.trips, match.ratio.value if match.ratio else 0)))
    rows = []
    for match in matches[:_MOST_ROWS]:
        name, miss = (
            _name(match.after if comparison.rehearsal == "after" else match.before, shown, noun),
            comparison.miss(match),
        )
        rows.append((*_row(match, name), "" if miss is None else f"{miss:+.0%}"))
    before, after = (f"{side} (rehearsed)" if side == comparison.rehearsal else side for side in ("before", "after"))
    console.print(table(("point", before, after, "after / before", "", "miss" if comparison.rehearsal else ""), rows))
    show_left_out(console, len(matches) - len(rows))

    for heading, points in (("Only before", comparison.only_before), ("Only after", comparison.only_after)):
        if points:
            rows = [(_name(point, shown, noun), _rate(point)) for point in points[:_MOST_ROWS]]
            console.print(Text(f"\n{heading}", "bold"), table(("", ""), rows))
            show_left_out(console, len(points) - len(rows))
    if comparison.slower_lines:
        rows = [
            (
                placed(one.workers, None, noun),
                *map(labels.plain, (f"{one.file}:{one.line}", one.code)),
                duration(one.before_s),
                duration(one.after_s),
            )
            for one in comparison.slower_lines[:_MOST_ROWS]
        ]
        console.print(Text("\nThe line that got slower", "bold"), table(("", "", "", "before", "after"), rows))
    if comparison.differences:
        rows = [tuple(labels.plain("-" if x is None else x) for x in astuple(one)) for one in comparison.differences]
        console.print(Text("\nWhat differs", "bold"), table(("", "before", "after"), rows))
    if comparison.fail_below is not None:
        console.print(_gate(comparison))


def _misses(comparison: Comparison) -> str:
    several = [comparison.miss(match) for match in comparison.matches if match.before.workers > 1]
    if not (misses := [abs(miss) for miss in several if miss is not None]):
        return "No point of several workers was both rehearsed and run."
    return f"The rehearsal missed the step time by {median(misses):.0%} at the median, and {max(misses):.0%} at worst."


def _name(point: Timed, shown: set[str], noun: str) -> str:
    return ": ".join(filter(None, [labels.label(point.key, shown), placed(point.workers, point.nodes, noun)]))


def _rate(point: Timed) -> str:
    return labels.rate(point.samples_per_s, point.unit or "samples") or point.status


def _row(match: Match, name: str) -> tuple[str | Text, ...]:
    ratio = labels.with_interval(match.ratio.value, match.ratio.low, match.ratio.high) if match.ratio else ""
    verdict = match.verdict.replace("_", " ") + (", fails the gate" if match.trips else "")
    style = "red" if match.trips else _STYLES.get(match.verdict, "")
    return name, _rate(match.before), _rate(match.after), ratio, Text(verdict, style)


def _gate(comparison: Comparison) -> Text:
    limit = f"{comparison.fail_below:g}x"
    if not comparison.tripped:
        return Text(f"\nPassed: no point is shown to be below {limit}.", "bold green")
    broken = sum(match.verdict == "broken" for match in comparison.matches)
    slow = sum(match.trips for match in comparison.matches) - broken
    causes = [(slow, f"fell below {limit}"), (broken, "stopped running")]
    said = "; ".join(f"{counted(count, 'point')} {what}" for count, what in causes if count)
    return Text(f"\nFailed: {said}.", "bold red")


def document(comparison: Comparison) -> dict[str, Any]:
    def place(point: Timed) -> dict[str, Any]:
        return {"key": point.key, "workers": point.workers, "nodes": point.nodes}

    def result(point: Timed) -> dict[str, Any]:
        return {name: getattr(point, name) for name in ("status", "samples_per_s", "unit", "repeats")}

    return {
        "format_version": FORMAT_VERSION,
        "fail_below": comparison.fail_below,
        "passed": None if comparison.fail_below is None else not comparison.tripped,
        "warnings": list(comparison.warnings),
        "rehearsal": comparison.rehearsal,
        "points": [
            place(match.before)
            | {
                "before": result(match.before),
                "after": result(match.after),
                "ratio": match.ratio and match.ratio.value,
                "ratio_low": match.ratio and match.ratio.low,
                "ratio_high": match.ratio and match.ratio.high,
                "verdict": match.verdict,
                "miss": comparison.miss(match),
                "fails_gate": match.trips,
            }
            for match in comparison.matches
        ],
        "only_before": [place(point) | result(point) for point in comparison.only_before],
        "only_after": [place(point) | result(point) for point in comparison.only_after],
        "slower_lines": [asdict(line) for line in comparison.slower_lines],
        "differences": [asdict(difference) for difference in comparison.differences],
    }
