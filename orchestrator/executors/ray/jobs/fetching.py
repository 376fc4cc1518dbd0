"""Brings a job's results back. A small job offers them as a file among Ray's logs, which the Jobs address serves."""

import hashlib
import json
import os
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedRandom
from pathlib import Path

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.executors.ray import files
from orchestrator.executors.ray.jobs import delivery, on_cluster, packages
from orchestrator.executors.ray.jobs.client import JobsClient, RayJob, Unreachable
from orchestrator.results.location import unused
from orchestrator.secrets import redact

_START_S = 120
_PACK_S = 1800
_ATTEMPTS = 3


@dataclass(frozen=True)
class FetchedResults:
    job: RayJob | None
    """None if the cluster has forgotten it, as after a restart."""
    source: str | None
    """Where the job put its results, on its node or behind a URI."""
    folder: Path | None
    """Where they are now, if there were any to bring."""


@dataclass(frozen=True)
class _Offer:
    """What the helper job reports: where the results are and, if it could pack them, the archive to download."""

    node_id: str
    location: str | None
    file: str | None = None
    sha256: str | None = None


def fetch(client: JobsClient, job_id: str, output: Path | None, *, or_beside: bool = False) -> FetchedResults:
    """Bring a job's results to `output`, or else to a folder in `results/`.

    A folder that holds other trials is refused. With `or_beside`, the results then go to a new folder beside it.
    """
    if output and not or_beside:
        delivery.check_destination(output)
    job = client.job(job_id)
    job_id = job.id if job else job_id
    folder = None
    with _offered(client, job_id, job.node_id if job else None) as offer, tempfile.TemporaryFile() as archive:
        if offer.file and offer.location:
            _download(client, offer, archive)
            folder = output or _default_folder(job_id, offer.location)
            if not delivery.deliver(archive, folder):
                if not or_beside:
                    raise InputError(f"--output {folder} holds trials that are not this job's. Choose a new folder.")
                folder = unused(folder)
                delivery.deliver(archive, folder)
    awaiting = output or folder
    if awaiting and (job is None or job.ended):
        delivery.stop_awaiting(awaiting, job_id)
    return FetchedResults(job, offer.location, folder)


def fetch_command(client: JobsClient, job_id: str, output: Path | None) -> str:
    flags = ["--output", str(output)] if output else []
    return shlex.join(["orchestrator", "fetch", job_id, "--address", client.shown_address, *flags])


def _default_folder(job_id: str, location: str) -> Path:
    """Return the folder in `results/` that `submit` claimed for this job, or else a new one."""
    for folder in Path("results").glob("*"):
        if delivery.awaited_job(folder) == job_id:
            return folder
    return unused(Path("results", Path(location).name))


@contextmanager
def _offered(client: JobsClient, job_id: str, node_id: str | None) -> Iterator[_Offer]:
    """Run a helper job that zips a job's results on their node, and yield where to download them. Stop it after."""
    helper = f"orchestrator-fetch-{os.urandom(6).hex()}"
    runtime_env = {"py_modules": [client.upload(files.archive(packages.own_files()))]}
    client.start(helper, on_cluster.entrypoint("offer", job_id), runtime_env, node_id)
    try:
        yield _wait_for_offer(client, helper, job_id)
    finally:
        with suppress(OrchestratorError):
            _dismiss(client, helper)


def _wait_for_offer(client: JobsClient, helper: str, job_id: str) -> _Offer:
    """Poll the helper job's log until it says where the results are, and return that. Raise if it never does."""
    started = time.monotonic()
    while job := client.job(helper):
        lines = client.logs(helper).splitlines() if job.status != "PENDING" else []
        for line in lines:
            if line.startswith(on_cluster.OFFER) and line.endswith("}"):
                return _Offer(job.node_id or "", **json.loads(line.removeprefix(on_cluster.OFFER)))
        if job.ended:
            explanation = lines if job.exit_code else job.message.splitlines()
            cause = redact(explanation[-1]) if explanation else ""
            raise OrchestratorError(f"The results of {job_id} could not be read on the cluster: {cause}")
        patience_s = _START_S if job.status == "PENDING" else _PACK_S
        if time.monotonic() - started > patience_s:
            break
        time.sleep(0.25)
    raise OrchestratorError(f"The node that ran {job_id} does not answer. Its results are on that node's disk.")


def _dismiss(client: JobsClient, helper: str) -> None:
    """Stop the helper job, which removes its archive, and take it off the cluster's list of jobs."""
    client.stop(helper)
    for _ in range(40):
        job = client.job(helper)
        if job is None or job.ended:
            client.delete(helper)
            return
        time.sleep(0.25)


def _download(client: JobsClient, offer: _Offer, archive: BufferedRandom) -> None:
    """Download the offered archive, and try again if its checksum is wrong."""
    for _ in range(_ATTEMPTS):
        archive.seek(0)
        archive.truncate()
        with suppress(Unreachable):
            client.download(offer.node_id, offer.file or "", archive)
        archive.seek(0)
        if hashlib.file_digest(archive, "sha256").hexdigest() == offer.sha256:
            return
    raise OrchestratorError(
        f"The results arrived damaged {_ATTEMPTS} times (wrong checksum), so nothing was written. They are still in "
        f"{offer.location} on the cluster."
    )
