"""`orchestrator analyze`: the verdict, from a results folder, any table of timings, or a profiler's trace."""

import sys
from typing import TYPE_CHECKING

from orchestrator.analysis.answers import MIN_EFFICIENCY
from orchestrator.cli import options
from orchestrator.errors import InputError, OrchestratorError

if TYPE_CHECKING:
    from orchestrator.traces.answer import TraceAnswer


def analyze(
    source: options.Source,
    table: options.TableFlags,
    report: options.Report = None,
    min_efficiency: options.MinEfficiency = MIN_EFFICIENCY,
    samples: options.Samples = None,
    price_per_hour: options.PricePerHour = None,
    deadline: options.Deadline = None,
    max_global_batch: options.MaxGlobalBatch = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Give the verdict on a results folder, records, any table of timings, or a profiler's trace.

    Needs no cluster or framework. In a results folder or a lone record, summary.json, report.html and the charts are
    made again if they are missing or no longer say what the analysis says.
    """
    options.check_min_efficiency(min_efficiency)
    options.check_report(report)

    from orchestrator.analysis.advice import Goal
    from orchestrator.api.results import Results
    from orchestrator.diagnosis.summarize import summarize
    from orchestrator.importing import Ambiguous
    from orchestrator.report import files, terminal

    goal = Goal.parse(samples, price_per_hour, deadline, max_global_batch)
    try:
        results = table.load(source)
    except Ambiguous as doubt:  # No reading is likelier than another, so each is shown.
        readings = {flag: summarize(reading, min_efficiency) for flag, reading in doubt.readings.items()}
        terminal.show_readings(str(doubt), readings, goal, as_json=as_json, verbose=verbose)
        if report:
            files.write_readings(str(doubt), doubt.readings, report, min_efficiency, goal)
        return

    if not isinstance(results, Results):
        _show_trace(results.answer, report, has_goal=goal != Goal(), as_json=as_json, verbose=verbose)
        return

    tables = results.tables
    summary = results.summary(min_efficiency)
    if tables.other_readings:  # The timings may well mean something else, and the first warning says what.
        question = tables.warnings[0]
        readings = {flag: summarize(reading, min_efficiency) for flag, reading in tables.other_readings.items()}
        terminal.show_readings(question, readings, goal, as_json=as_json, verbose=verbose, likeliest=summary)
        if report:
            files.write_readings(question, tables.other_readings, report, min_efficiency, goal)
    else:
        terminal.show(summary, goal, as_json=as_json, verbose=verbose)
        if report:
            files.write_page(tables, summary, report, goal)

    if results.folder:
        try:
            if files.refresh(tables, summary, results.folder, goal):
                print(f"Made summary.json and the report again in {tables.output}", file=sys.stderr)
        except OrchestratorError as error:  # Somebody else's folder can still be read.
            terminal.warn([str(error)])


def _show_trace(answer: "TraceAnswer", report: str | None, *, has_goal: bool, as_json: bool, verbose: bool) -> None:
    from orchestrator.report import traces

    if has_goal:
        raise InputError("A trace does not say how many samples a step has, so it gives no time or cost for a job.")
    traces.show(answer, as_json=as_json, verbose=verbose)
    if report:
        traces.write_page(answer, report)
