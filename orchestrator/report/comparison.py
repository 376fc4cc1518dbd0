"""Two runs side by side, in the terminal or as JSON."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.analysis import labels
from orchestrator.analysis.compare import Comparison, Match, Timed
from orchestrator.analysis.words import counted, placed
from orchestrator.report.document import dumps
from orchestrator.report.terminal import standard_output, warn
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

    shown = labels.varying(point.key for point in (*(match.before for match in matches), *comparison.only_before))
    shown |= labels.varying(point.key for point in (*(match.after for match in matches), *comparison.only_after))
    if len(matches) > _MOST_ROWS:  # The worst must not be the rows that are cut.
        matches = tuple(sorted(matches, key=lambda match: (not match.trips, match.ratio.value if match.ratio else 0)))
    rows = [_row(match, _name(match.before, shown, noun)) for match in matches[:_MOST_ROWS]]
    _table(console, ("point", "before", "after", "after / before", ""), rows, len(matches))

    for heading, points in (("Only before", comparison.only_before), ("Only after", comparison.only_after)):
        if points:
            console.print(Text(f"\n{heading}", "bold"))
            _table(console, (), [[Text(_name(p, shown, noun)), _rate(p)] for p in points[:_MOST_ROWS]], len(points))
    if comparison.differences:
        console.print(Text("\nWhat differs", "bold"))
        rows = [
            [Text(labels.plain("-" if value is None else value)) for value in (one.name, one.before, one.after)]
            for one in comparison.differences
        ]
        _table(console, ("", "before", "after"), rows, len(rows))
    if comparison.fail_below is not None:
        console.print(_gate(comparison))


def _name(point: Timed, shown: set[str], noun: str) -> str:
    return ": ".join(filter(None, [labels.label(point.key, shown), placed(point.workers, point.nodes, noun)]))


def _rate(point: Timed) -> Text:
    return Text(labels.rate(point.samples_per_s, point.unit or "samples") or point.status)


def _row(match: Match, name: str) -> list[Text]:
    ratio = labels.with_interval(match.ratio.value, match.ratio.low, match.ratio.high) if match.ratio else ""
    verdict = match.verdict.replace("_", " ") + (", fails the gate" if match.trips else "")
    style = "red" if match.trips else _STYLES.get(match.verdict, "")
    return [Text(name), _rate(match.before), _rate(match.after), Text(ratio), Text(verdict, style)]


def _table(console: Console, header: Sequence[str], rows: list[list[Text]], total: int) -> None:
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2), show_header=bool(header))
    for name in header or [""] * len(rows[0]):
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)
    if total > len(rows):
        console.print(Text(f"  and {total - len(rows):,} more, which --json lists", "dim"))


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
        "points": [
            place(match.before)
            | {
                "before": result(match.before),
                "after": result(match.after),
                "ratio": match.ratio and match.ratio.value,
                "ratio_low": match.ratio and match.ratio.low,
                "ratio_high": match.ratio and match.ratio.high,
                "verdict": match.verdict,
                "fails_gate": match.trips,
            }
            for match in comparison.matches
        ],
        "only_before": [place(point) | result(point) for point in comparison.only_before],
        "only_after": [place(point) | result(point) for point in comparison.only_after],
        "differences": [asdict(difference) for difference in comparison.differences],
    }
