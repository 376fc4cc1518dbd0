"""`orchestrator run`."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import options, sweep_options

if TYPE_CHECKING:
    from orchestrator.api.results import Results
    from orchestrator.spec.link import Rehearsal
    from orchestrator.spec.placement import ClusterNode
    from orchestrator.sweep.model import Sweep

Address = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="HOST:PORT",
        help="The Ray cluster. The default is RAY_ADDRESS, else one that `ray start` left here, else a private one.",
    ),
]
_NOT_FOR_TUNE = ("workers=", "gpus=", "repeats=", "budget=", "seconds=", "watch=", "explain=", "try_fixes=")
NoRay = Annotated[bool, typer.Option("--no-ray", help="Keep the trials on this machine, and start no Ray.")]


def run(
    context: typer.Context,
    arguments: sweep_options.Arguments = None,
    output: sweep_options.Output = None,
    address: Address = None,
    no_ray: NoRay = False,
    settings: sweep_options.Set = None,
    workers: sweep_options.Workers = None,
    gpus: sweep_options.Gpus = None,
    nodes: sweep_options.Nodes = None,
    batch_per_worker: sweep_options.BatchPerWorker = None,
    global_batch: sweep_options.GlobalBatch = None,
    model_size: sweep_options.ModelSize = None,
    backend: sweep_options.Backend = None,
    tensor_parallel: sweep_options.TensorParallel = None,
    trace: sweep_options.Trace = False,
    dry_run: sweep_options.DryRun = False,
    retry_failed: sweep_options.RetryFailed = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Measure a sweep file, or a training script, and give the verdict."""
    sweep = sweep_options.sweep_given(context)
    if dry_run:
        _dry_run(sweep, address, no_ray, as_json)
        return
    from orchestrator.api import running

    results = running.run(sweep, output=output, address=address, retry_failed=retry_failed, ray=not no_ray)

    from orchestrator.executors.ray.jobs.on_cluster import SUBMITTED
    from orchestrator.report.next_step import tune_line

    flags = ["--no-ray"] if no_ray else ["--address", address] if address else []
    flags += [
        word for setting in settings or () if not setting.startswith(_NOT_FOR_TUNE) for word in ("--set", setting)
    ]
    flags += [
        word
        for key, value in (("--backend", backend), ("--model-size", model_size), ("--tensor-parallel", tensor_parallel))
        if value
        for word in (key, value)
    ]
    given = ["--", *arguments] if arguments and not sweep_options.sweep_file_in(arguments) else arguments or []
    submitted = SUBMITTED in os.environ  # Its sweep file is a temporary one, on another machine than the user.
    finish(results, as_json, verbose, None if submitted else tune_line(results.summary(), sweep, flags, given))


def finish(results: "Results", as_json: bool, verbose: bool, tune_line: str | None = None) -> None:
    from orchestrator.analysis.labels import plain
    from orchestrator.report import terminal

    terminal.show(results.summary(), as_json=as_json, verbose=verbose)
    print(f"\nReport: {results.output}/report.html", file=sys.stderr)
    if tune_line:
        print(f"To find the settings that help, and get a patch:\n  {plain(tune_line)}", file=sys.stderr)
    statuses = set(results.trials["status"])
    if "ok" not in statuses or statuses & {"failed", "timeout"}:
        raise typer.Exit(1)


def _dry_run(sweep: "Sweep", address: str | None, no_ray: bool, as_json: bool) -> None:
    import contextlib

    from orchestrator.api.running import check_no_address
    from orchestrator.executors.local import this_machine
    from orchestrator.executors.ray.address import find
    from orchestrator.executors.ray.executor import RayExecutor

    check_no_address(address if no_ray else None)
    target = None if no_ray else find(address)
    print(f"It would use {target or 'this machine, with no Ray'}.", file=sys.stderr)
    if target and target.address:
        with contextlib.closing(RayExecutor(target)) as executor:
            nodes = executor.nodes() or executor.driver.call("present")  # A head may wait for its workers.
    else:
        nodes = [this_machine()]
    show_dry_run(sweep, nodes, as_json)


def show_dry_run(
    sweep: "Sweep", nodes: Sequence["ClusterNode"], as_json: bool, rehearsals: Sequence["Rehearsal | None"] = (None,)
) -> None:
    import json

    from orchestrator.report import dry_run
    from orchestrator.report.progress import ProgressDisplay
    from orchestrator.runner.estimate import estimate
    from orchestrator.runner.withholding import Withholding

    Withholding(sweep)  # The points may repeat a secret of the source.
    found = estimate(sweep, nodes, ProgressDisplay().say, rehearsals)
    if as_json:
        print(json.dumps(dry_run.document(found), indent=2))
    else:
        dry_run.show(found)
