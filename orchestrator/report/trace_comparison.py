"""Two traces side by side, in the terminal or as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from rich.text import Text

from orchestrator.analysis.labels import with_interval
from orchestrator.quantities import duration
from orchestrator.report import terminal, traces
from orchestrator.report.document import dumps
from orchestrator.report.text import Grid
from orchestrator.report.wording import word
from orchestrator.report.wording.trace import brief
from orchestrator.results.schema import FORMAT_VERSION
from orchestrator.traces.compare import Change, TraceComparison


def show(comparison: TraceComparison, fail_below: float | None, *, as_json: bool) -> None:
    terminal.warn(comparison.warnings)
    if as_json:
        print(dumps(document(comparison, fail_below)))
        return
    console = terminal.standard_output()
    console.print(Text(_sentence(comparison), "bold"))
    parts = [replace(part, name=traces.label(part.name)) for part in comparison.parts]
    for noun, changes in (("a step's", parts), ("site", comparison.sites), ("kernels of", comparison.kernels)):
        if changes:
            console.print()
            terminal.show_grid(console, _grid(noun, changes))
    if comparison.trips(fail_below):
        console.print(Text(f"\nFailed: it fell below {fail_below:g}x.", "bold red"))
    elif fail_below:
        console.print(Text(f"\nPassed: it is not shown to be below {fail_below:g}x.", "bold green"))


def document(comparison: TraceComparison, fail_below: float | None = None) -> dict[str, Any]:
    """Return what `compare --json` prints for two traces."""
    trace = {name: getattr(comparison, name) for name in ("verdict", "ratio", "ratio_low", "ratio_high")}
    for name in ("parts", "sites", "kernels"):
        trace[name] = [asdict(change) for change in getattr(comparison, name)]
    for side in ("before", "after"):
        trace[side] = traces.document(getattr(comparison, side))["trace"]
    return {
        "format_version": FORMAT_VERSION,
        "fail_below": fail_below,
        "passed": None if fail_below is None else not comparison.trips(fail_below),
        "warnings": [word(warning) for warning in comparison.warnings],
        "points": [],
        "trace": trace,
    }


def _sentence(comparison: TraceComparison) -> str:
    if comparison.ratio is None:
        return "Inconclusive, since a trace marks no steps."
    steps = f"A step went from {duration(comparison.before.step_s)} to {duration(comparison.after.step_s)}"
    ratio = with_interval(comparison.ratio, comparison.ratio_low, comparison.ratio_high)
    if comparison.ratio_low is None:
        return f"{steps}: {ratio}, from too few steps for an interval."
    if comparison.verdict == "inconclusive":
        return f"{steps}: {ratio}, which noise could explain."
    if not comparison.parts:
        return f"{steps}: {comparison.verdict}, at {ratio}."
    largest = comparison.parts[0]
    change = f"{traces.label(largest.name)}, from {brief(largest.before_s)} to {brief(largest.after_s)}"
    return f"{steps}: {comparison.verdict}, at {ratio}. The largest change is in {change}."


def _grid(noun: str, changes: Sequence[Change]) -> Grid:
    rows = []
    for change in changes:
        difference_s = round(change.after_s - change.before_s, 7)
        rows.append(
            {
                noun: change.name[:80],
                "before": brief(change.before_s) if change.before_s else "-",
                "after": brief(change.after_s) if change.after_s else "-",
                "change": ("+" if difference_s >= 0 else "-") + brief(abs(difference_s)),
            }
        )
    return Grid.of(rows)
