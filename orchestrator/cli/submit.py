"""`orchestrator submit`: `run`, as a Ray job."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options, sweep_options
from orchestrator.errors import InputError


def submit(
    context: typer.Context,
    address: sweep_options.JobsAddress,
    arguments: sweep_options.Arguments = None,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Print the job's id and return; `fetch` brings the results later.")
    ] = False,
    working_dir: Annotated[
        Path | None,
        typer.Option("--working-dir", metavar="DIR", help="The folder to upload. The default is the sweep's own."),
    ] = None,
    runtime_env: Annotated[
        Path | None,
        typer.Option("--runtime-env", metavar="FILE", help="A Ray runtime environment, in YAML: pip, env_vars, ..."),
    ] = None,
    output: sweep_options.Output = None,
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
    """Run a sweep as a Ray job, and bring the results back.

    The cluster needs this package's dependencies, but not the package. --output is a folder on this machine, or a URI.
    Ctrl-C stops the job and brings back what finished; the same command with the same --output goes on from there.
    """
    if dry_run and no_wait:
        raise InputError("--dry-run leaves nothing to fetch later. Leave out --no-wait.")
    sweep = sweep_options.sweep_given(context, remote=True)
    switches = {"--dry-run": dry_run, "--retry-failed": retry_failed, "--json": as_json, "--verbose": verbose}
    flags = [flag for flag, given in switches.items() if given]

    from orchestrator.executors.ray.jobs import packages, submitting
    from orchestrator.executors.ray.jobs.client import JobsClient
    from orchestrator.executors.ray.jobs.fetching import fetch_command

    project = packages.gather(sweep, working_dir, runtime_env, _say)
    client = JobsClient(address)
    submitted = submitting.submit(client, project, output, flags, _say)
    if no_wait:
        _say(f"Bring its results back with: {fetch_command(client, submitted.job_id, submitted.folder)}")
        print(json.dumps({"job_id": submitted.job_id}) if as_json else submitted.job_id)
        return
    outcome = submitting.wait(client, submitted, _say)
    if outcome.answer.strip():
        print(outcome.answer, end="", flush=True)
    if outcome.folder:
        _say(f"Brought the results to {outcome.folder}")
    raise typer.Exit(outcome.exit_status)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
