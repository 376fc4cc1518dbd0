"""`orchestrator fetch`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import JobsAddress
from orchestrator.errors import InputError, OrchestratorError

if TYPE_CHECKING:
    from orchestrator.executors.ray.jobs.fetching import FetchedResults


def fetch(
    job_id: Annotated[str, typer.Argument(metavar="JOB_ID", help="As `submit` or `ray job submit` printed it.")],
    address: JobsAddress,
    output: Annotated[
        str | None, typer.Option("--output", metavar="DIR", help="The default is a new folder in results/.")
    ] = None,
) -> None:
    """Bring back a Ray job's results, or what it has so far."""
    from orchestrator.executors.ray.jobs import fetching
    from orchestrator.executors.ray.jobs.client import JobsClient
    from orchestrator.secrets import redact

    if output and "://" in output:
        raise InputError(f"--output {redact(output)}: fetch writes to this machine. Give a folder.")
    client = JobsClient(address)
    fetched = fetching.fetch(client, job_id, Path(output).expanduser() if output else None)
    _report(fetched, job_id, client.shown_address)


def _report(fetched: "FetchedResults", job_id: str, address: str) -> None:
    """Print the results' folder or URI, warning if the job has not succeeded. Raise if there are no results."""
    from orchestrator.secrets import redact

    job = fetched.job
    if fetched.source and "://" in fetched.source:
        print(f"Job {job_id} writes to a URI, which `orchestrator analyze` reads where it is.", file=sys.stderr)
        print(redact(fetched.source))
    elif fetched.folder:
        if job and job.status != "SUCCEEDED":
            state = f"ended as {job.status}" if job.ended else "is still running"
            print(f"Job {job_id} {state}. These are the trials that finished.", file=sys.stderr)
        print(fetched.folder)
    elif job is None:
        raise InputError(f"{address} has no job {job_id!r}. `ray job list` shows those that it has.")
    elif not job.ended:
        raise OrchestratorError(f"Job {job_id} is still starting, and has no results yet. Try again shortly.")
    else:
        why = f"{fetched.source} is not on its node" if fetched.source else "it started no sweep"
        raise OrchestratorError(f"Job {job_id} has no results: {why}. See `ray job logs {job_id}`.")
