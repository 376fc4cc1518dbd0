"""`orchestrator predict`: throughput where nothing was measured."""

import re
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.errors import InputError

Workers = Annotated[str | None, typer.Option("--workers", "--gpus", metavar="N,N", help="Worker counts, as in 8,16.")]
Nodes = Annotated[
    str | None,
    typer.Option("--nodes", metavar="N", help="Spread them over this many nodes. Default: as full as those measured."),
]
Batch = Annotated[
    str | None, typer.Option("--batch-per-worker", metavar="B", help="At this batch. Default: along each curve.")
]
At = Annotated[
    str | None,
    typer.Option(
        "--at", metavar="POINTS.csv", help="A table of points: workers, and any of nodes, batch and settings."
    ),
]
Link = Annotated[
    str | None,
    typer.Option("--link", metavar="LINK", help="Assume this between nodes: 10Gbit, a preset, or doctor's JSON."),
]


def predict(
    source: options.Source,
    workers: Workers = None,
    nodes: Nodes = None,
    batch_per_worker: Batch = None,
    at: At = None,
    link: Link = None,
    report: options.Report = None,
    batch_is: options.BatchIs = None,
    epoch_is: options.EpochIs = None,
    column: options.Columns = None,
    samples: options.Samples = None,
    price_per_hour: options.PricePerHour = None,
    as_json: options.Json = False,
) -> None:
    """Predict throughput where nothing was measured, with 80% intervals.

    Needs no cluster or framework. Timings from one node say nothing of two: for that, state the network with --link.
    """
    options.check_report(report)
    counts, spreads = _counts("--workers", workers), _counts("--nodes", nodes)
    batches = _counts("--batch-per-worker", batch_per_worker)
    if at == "-" and at in source:
        raise InputError("--at -: standard input already holds the timings. Give the points in a file.")

    from orchestrator.analysis import prediction
    from orchestrator.analysis.advice import Goal
    from orchestrator.api.results import load
    from orchestrator.diagnosis.summarize import summarize
    from orchestrator.importing.wanted import read_wanted
    from orchestrator.report import files, predictions, terminal
    from orchestrator.report.document import dumps

    goal, roles = Goal.parse(samples, price_per_hour), options.column_roles(column)
    tables = load(source, batch_is=batch_is, epoch_is=epoch_is, columns=roles).tables
    wanted = None if at is None else read_wanted(at, tables, batch_is, roles)
    found = prediction.predict(tables, workers=counts, nodes=spreads, batch_per_worker=batches, at=wanted, link=link)
    warnings = [*tables.warnings, *dict.fromkeys(warning for one in found for warning in one.warnings)]
    terminal.warn(warnings)
    if as_json:
        print(dumps(predictions.document(found, warnings, goal)))
    else:
        predictions.show(found, goal, tables.worker_noun)
    if report:
        files.write_page(tables, summarize(tables), report, goal, found)


def _counts(flag: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", part) for part in parts):
        raise InputError(f"{flag} {text}: expected whole numbers above zero, as in {flag} 8,16.")
    return [int(part) for part in parts]
