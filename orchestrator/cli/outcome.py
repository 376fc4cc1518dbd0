"""What `run` and `rehearse` print: the verdict of a finished sweep, or the plan of a dry run."""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from orchestrator.api.results import Results
    from orchestrator.spec.link import Rehearsal
    from orchestrator.spec.placement import ClusterNode
    from orchestrator.sweep.model import Sweep


def finish(results: "Results", as_json: bool, verbose: bool, tune_line: str | None = None) -> None:
    """Print the verdict and where the report is. Exit with 1 if a trial failed or timed out, or none succeeded."""
    from orchestrator.analysis.labels import plain
    from orchestrator.report import terminal

    terminal.show(results.summary(), results.goal, as_json=as_json, verbose=verbose)
    print(f"\nReport: {results.output}/report.html", file=sys.stderr)
    if tune_line:
        print(f"To find the settings that help, and get a patch:\n  {plain(tune_line)}", file=sys.stderr)
    statuses = set(results.trials["status"])
    answers = {"ok", "oom"} if results.trials["basis"].eq("simulated").all() else {"ok"}  # "It fits on none" is one.
    if not statuses & answers or statuses & {"failed", "timeout"}:
        raise typer.Exit(1)


def show_dry_run(
    sweep: "Sweep", nodes: Sequence["ClusterNode"], as_json: bool, rehearsals: Sequence["Rehearsal | None"] = (None,)
) -> None:
    """Print the points that the sweep would measure on these nodes, with their memory and the time to expect."""
    from orchestrator.report import dry_run
    from orchestrator.report.progress import ProgressDisplay
    from orchestrator.runner.estimate import estimate
    from orchestrator.runner.withholding import Withholding

    Withholding(sweep)  # The points may repeat a secret of the source.
    plan = estimate(sweep, nodes, ProgressDisplay().say, rehearsals)
    if as_json:
        print(json.dumps(dry_run.document(plan), indent=2))
    else:
        dry_run.show(plan)
