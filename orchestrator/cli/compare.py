"""`orchestrator compare`: what got faster or slower between two runs."""

from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import options
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.traces.answer import TraceAnswer


def compare(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help="A results folder, a record, timings or a trace.")],
    after: Annotated[str, typer.Argument(metavar="AFTER", help="The same, measured after the change.")],
    table: options.TableFlags,
    fail_below: Annotated[
        float | None,
        typer.Option(
            "--fail-below",
            metavar="RATIO",
            help="Exit with 1 if a point's throughput fell below this share of what it was (as in 0.95) and noise "
            "can't explain the fall, or if a point no longer runs.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show what got faster or slower between two runs, and what differs between their environments."""
    if fail_below is not None and not 0 < fail_below <= 1:
        raise InputError(f"--fail-below {fail_below:g}: expected a ratio above 0 and at most 1, as in 0.95.")
    if before == after == "-":
        raise InputError("Only one of BEFORE and AFTER can come from standard input. Save the other to a file.")

    from orchestrator.analysis import compare as analysis
    from orchestrator.api.results import Results
    from orchestrator.importing import Ambiguous
    from orchestrator.report import comparison

    sides = []
    doubts = []
    traces = []
    for source in (before, after):
        try:
            results = table.load(source)
        except Ambiguous as doubt:
            sides.append(next(iter(doubt.readings.values())))
            doubts.append(doubt)
            continue
        if isinstance(results, Results):
            sides.append(results.tables)
        else:
            traces.append(results.answer)
    if traces:
        _compare_traces(traces, fail_below, as_json)
        return
    # Two tables with the same doubt give the same ratios under either reading, since matched points are alike.
    if doubts and (len(doubts) == 1 or doubts[0].readings.keys() != doubts[1].readings.keys()):
        raise doubts[0]
    changes = analysis.compare(sides[0], sides[1], fail_below)
    comparison.show(changes, as_json=as_json)
    if changes.tripped:
        raise typer.Exit(1)


def _compare_traces(traces: list["TraceAnswer"], fail_below: float | None, as_json: bool) -> None:
    from orchestrator.report import trace_comparison
    from orchestrator.traces import compare as analysis

    if len(traces) == 1:
        raise InputError(f"{traces[0].name} is a profiler's trace, and can be compared only with another trace.")
    changes = analysis.compare(*traces)
    if fail_below and changes.ratio is None:
        raise InputError(
            "--fail-below compares the times of steps, and one of these traces marks none. Call the profiler's step() "
            "after each, with a schedule."
        )
    trace_comparison.show(changes, fail_below, as_json=as_json)
    if changes.trips(fail_below):
        raise typer.Exit(1)
