"""`orchestrator predict`: throughput where nothing was measured."""

import itertools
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
    table: options.TableFlags,
    workers: Workers = None,
    nodes: Nodes = None,
    batch_per_worker: Batch = None,
    at: At = None,
    link: Link = None,
    report: options.Report = None,
    samples: options.Samples = None,
    price_per_hour: options.PricePerHour = None,
    as_json: options.Json = False,
) -> None:
    """Predict throughput where nothing was measured, with 80% intervals.

    Needs no cluster or framework. Timings from one node say nothing of two: for that, state the network with --link.
    """
    options.check_report(report)
    worker_counts = _counts("--workers", workers)
    node_counts = _counts("--nodes", nodes)
    batches = _counts("--batch-per-worker", batch_per_worker)
    if at == "-" and at in source:
        raise InputError("--at -: standard input already holds the timings. Give the points in a file.")

    from orchestrator.analysis import prediction
    from orchestrator.analysis.advice import Goal
    from orchestrator.api.results import Results
    from orchestrator.diagnosis.summarize import summarize
    from orchestrator.importing.wanted import read_wanted
    from orchestrator.report import files, predictions, terminal
    from orchestrator.report.document import dumps

    goal = Goal.parse(samples, price_per_hour)
    results = table.load(source)
    if not isinstance(results, Results):
        raise InputError("A trace shows one worker count, which is too little to predict from. Give it to `analyze`.")
    tables = results.tables
    wanted = None if at is None else read_wanted(at, tables, table.batch_is, table.column_roles())
    predicted = prediction.predict(
        tables, workers=worker_counts, nodes=node_counts, batch_per_worker=batches, at=wanted, link=link
    )
    their_warnings = itertools.chain.from_iterable(point.warnings for point in predicted)
    warnings = [*tables.warnings, *dict.fromkeys(their_warnings)]
    terminal.warn(warnings)
    if as_json:
        print(dumps(predictions.document(predicted, warnings, goal)))
    else:
        predictions.show(predicted, goal, tables.worker_noun)
    if report:
        files.write_page(tables, summarize(tables), report, goal, predicted)


def _counts(flag: str, text: str | None) -> list[int] | None:
    """Read a flag's value as whole numbers with commas between them."""
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", part) for part in parts):
        raise InputError(f"{flag} {text}: expected whole numbers above zero, as in {flag} 8,16.")
    return [int(part) for part in parts]
