"""One sweep as a Ray job: send it, follow its log, and bring back what it measured."""

import json
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.executors.ray.jobs import delivery, on_cluster, packages
from orchestrator.executors.ray.jobs.client import JobsClient, RayJob, Unreachable
from orchestrator.executors.ray.jobs.fetching import fetch, fetch_command
from orchestrator.executors.ray.jobs.packages import Project, Say
from orchestrator.results.location import RESULTS_FOLDER, new_folder
from orchestrator.secrets import redact

INTERRUPTED = 130

_POLL_S = 1.0
_PATIENCE_S = 120
_NOISE = re.compile(r"^Running entrypoint for job |^Results go to .* fetch |Runtime env is setting up")


@dataclass(frozen=True)
class Submitted:
    job_id: str
    folder: Path | None
    """Where its results are to come. None for a dry run, and where they go to a URI."""


@dataclass(frozen=True)
class JobOutcome:
    exit_status: int
    answer: str
    """What `run` printed on standard output, with the cluster's folder replaced by ours."""
    folder: Path | None


def submit(client: JobsClient, project: Project, output: str | None, flags: Sequence[str], say: Say) -> Submitted:
    """Upload the project and start its job. `flags` are passed on to `run`.

    Results that are already in `output` are sent along, so that the sweep resumes on any cluster.
    """
    name = project.keys["name"]
    uri = folder = earlier = None
    if output and "://" in output:
        uri = output
    else:
        folder = Path(output).expanduser() if output else new_folder(Path("results"), name)
        delivery.check_destination(folder)
        _catch_up(client, folder, say)
        if delivery.holds_results(folder):
            earlier = folder
    runtime_env = packages.upload(client, project, flags, uri, earlier)

    job_id = _new_job_id(name)
    if "--dry-run" in flags:
        folder = None
    if folder:
        delivery.await_job(folder, job_id)
    try:
        client.start(job_id, on_cluster.entrypoint("run"), runtime_env)
    except KeyboardInterrupt:
        client.stop(job_id)
        raise
    except OrchestratorError as error:
        if folder and not isinstance(error, Unreachable):  # Without an answer, the job may have started.
            delivery.stop_awaiting(folder, job_id)
        raise
    say(f"Submitted job {job_id} to {client.shown_address} (Ray {client.ray_version}).")
    return Submitted(job_id, folder)


def _new_job_id(sweep_name: str) -> str:
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", sweep_name).strip("-")[:40]
    return f"{slug or 'sweep'}-{os.urandom(4).hex()}"


def wait(client: JobsClient, submitted: Submitted, say: Say) -> JobOutcome:
    """Follow the job to its end, and bring back its results.

    Ctrl-C stops the job and brings back what finished. A second one gives up.
    """
    job_id = submitted.job_id
    log = _Log(lambda line: say(_with_folder(line, job_id, submitted.folder)))
    later = f"Its results can be brought back with: {fetch_command(client, job_id, submitted.folder)}"
    try:
        try:
            job = _follow(client, job_id, log)
        except KeyboardInterrupt:
            say(f"Stopping job {job_id}, and bringing back what finished.")
            client.stop(job_id)
            job = _follow(client, job_id, log)
        status = _exit_status(job, say)
        if not submitted.folder:
            return JobOutcome(status, log.answer, None)
        if job.node_id is None:  # It never started.
            delivery.stop_awaiting(submitted.folder, job_id)
            return JobOutcome(status, log.answer, None)
        fetched = fetch(client, job_id, submitted.folder, or_beside=True)
    except KeyboardInterrupt:
        say(f"Left job {job_id}. {later}")
        return JobOutcome(INTERRUPTED, "", None)
    except OrchestratorError as error:
        raise OrchestratorError(f"{error}\nJob {job_id} was left as it is. {later}") from None
    if not (fetched.source and fetched.folder):
        if status == 0:
            raise OrchestratorError(f"Job {job_id} succeeded, but its results were not found on the cluster.")
        return JobOutcome(status, log.answer, None)
    return JobOutcome(status, _with_folder(log.answer, job_id, fetched.folder), fetched.folder)


def _with_folder(text: str, job_id: str, folder: Path | None) -> str:
    """Replace the cluster's results folder by the local one, in a line of text or a JSON document."""
    if folder is None:
        return text
    ours = json.dumps(str(folder))[1:-1] if text.startswith("{") else str(folder)
    return re.sub(rf'[^\s"]*/{RESULTS_FOLDER}/{job_id}', lambda _: ours, text)


def _catch_up(client: JobsClient, folder: Path, say: Say) -> None:
    """Fetch the results of an earlier job that still claims this folder. Raise if that job is still running."""
    job_id = delivery.awaited_job(folder)
    if job_id is None:
        return
    job = client.job(job_id)
    if job and not job.ended:
        raise InputError(
            f"--output {folder}: job {job_id} is still measuring for it. Wait, or stop it with `ray job stop`. "
            f"What it has so far comes with: {fetch_command(client, job_id, folder)}"
        )
    say(f"First bringing back what job {job_id} measured.")
    fetched = fetch(client, job_id, folder, or_beside=True)
    if fetched.folder != folder:
        say(f"It is in {fetched.folder}." if fetched.folder else "This cluster has none of it.")


class _Log:
    """Prints each new line of a job's log through `say`, but collects the sweep's standard output in `answer`."""

    def __init__(self, say: Say) -> None:
        self.answer = ""
        self._say = say
        self._read = 0
        self._answering = False

    def update(self, text: str, ended: bool) -> None:
        """Handle the new lines of `text`, the whole log so far. An unfinished last line waits, unless `ended`."""
        end = len(text) if ended else text.rfind("\n") + 1
        new = text[self._read : end]
        self._read += len(new)
        for line in new.splitlines():
            if line.endswith((on_cluster.ANSWER_BEGINS, on_cluster.ANSWER_ENDS)):
                self._answering = line.endswith(on_cluster.ANSWER_BEGINS)
            elif self._answering:
                self.answer += f"{line}\n"
            elif not _NOISE.search(line):
                self._say(redact(line))


def _follow(client: JobsClient, job_id: str, log: _Log) -> RayJob:
    """Poll the job and pass on its log until it ends. An outage shorter than `_PATIENCE_S` is waited out."""
    heard = time.monotonic()
    while True:
        try:
            job = client.job(job_id)
            if job is None:
                raise OrchestratorError(f"The cluster no longer knows job {job_id}: it may have restarted.")
            log.update(client.logs(job_id), job.ended)
            if job.ended:
                return job
            heard = time.monotonic()
        except Unreachable:
            if time.monotonic() - heard > _PATIENCE_S:
                raise
        time.sleep(_POLL_S)


def _exit_status(job: RayJob, say: Say) -> int:
    """Return the status that `submit` exits with, and explain a failure that `run` has not explained."""
    if job.status == "SUCCEEDED":
        return 0
    if job.status == "STOPPED":
        return INTERRUPTED
    if job.exit_code in (1, 2, INTERRUPTED):  # `run` has said why.
        return job.exit_code
    if job.exit_code == on_cluster.NO_PYTHON_STATUS:
        say("No Python with Ray is on the cluster's PATH. Activate its environment before `ray start`.")
    elif job.exit_code:
        say(f"Job {job.id} died with status {job.exit_code}. The same command goes on from what it had measured.")
    else:
        say(f"Job {job.id} failed: {redact(job.message.strip())}")
    return 1
