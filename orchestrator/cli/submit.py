"""`orchestrator submit`: `run`, as a Ray job."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.sweep_options import RunFlags
from orchestrator.errors import InputError


def submit(
    flags: RunFlags,
    address: options.JobsAddress,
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
) -> None:
    """Run a sweep as a Ray job, and bring the results back.

    The cluster needs this package's dependencies, but not the package. --output is a folder on this machine, or a URI.
    Ctrl-C stops the job and brings back what finished; the same command with the same --output goes on from there.
    """
    if flags.dry_run and no_wait:
        raise InputError("--dry-run leaves nothing to fetch later. Leave out --no-wait.")
    sweep = flags.sweep(remote=True)

    from orchestrator.executors.ray.jobs import packages, submitting
    from orchestrator.executors.ray.jobs.client import JobsClient
    from orchestrator.executors.ray.jobs.fetching import fetch_command

    project = packages.gather(sweep, working_dir, runtime_env, _say)
    client = JobsClient(address)
    submitted = submitting.submit(client, project, flags.output, _switches_for_run(flags), _say)
    if no_wait:
        _say(f"Bring its results back with: {fetch_command(client, submitted.job_id, submitted.folder)}")
        print(json.dumps({"job_id": submitted.job_id}) if flags.as_json else submitted.job_id)
        return
    outcome = submitting.wait(client, submitted, _say)
    if outcome.answer.strip():
        print(outcome.answer, end="", flush=True)
    if outcome.folder:
        _say(f"Brought the results to {outcome.folder}")
    raise typer.Exit(outcome.exit_status)


def _switches_for_run(flags: RunFlags) -> list[str]:
    """Return the flags that `run` must be given on the cluster. The others are already part of the sweep."""
    switches = {
        "--dry-run": flags.dry_run,
        "--retry-failed": flags.retry_failed,
        "--json": flags.as_json,
        "--verbose": flags.verbose,
    }
    return [switch for switch, is_on in switches.items() if is_on]


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
