"""Puts results from the cluster in a local folder. A folder is only ever brought up to date: it loses no trial."""

import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import BinaryIO

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.results.location import unused

_NOTE = ".submitted"


def check_destination(folder: Path) -> None:
    """Refuse, before any work is done, a folder that holds something else or cannot be written."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"--output {folder}: {existing} is not a folder that can be written. Choose another.")
    # A job that failed before its first trial leaves only logs.
    others = (path for path in folder.glob("[!.]*") if path.name != "logs")
    if any(others) and not holds_results(folder):
        raise InputError(f"--output {folder} holds other files, and no results. Choose a new or empty folder.")


def holds_results(folder: Path) -> bool:
    return (folder / "trials.parquet").exists()


def awaited_job(folder: Path) -> str | None:
    """Return the id of the job that was submitted for this folder, until its final results are fetched."""
    return (folder / _NOTE).read_text().strip() if (folder / _NOTE).is_file() else None


def await_job(folder: Path, job_id: str) -> None:
    """Claim the folder for a job's results by writing the job's id in it. Raise if it is claimed already."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with (folder / _NOTE).open("x") as note:
            note.write(job_id)
    except FileExistsError:
        raise InputError(f"--output {folder}: another submit has just taken it. Choose another.") from None


def stop_awaiting(folder: Path, job_id: str) -> None:
    """Remove this job's claim on the folder, and the folder too if that leaves it empty."""
    if awaited_job(folder) == job_id:
        (folder / _NOTE).unlink()
        if not any(folder.iterdir()) and folder.absolute() != Path.cwd():
            folder.rmdir()


def deliver(archive: BinaryIO, folder: Path) -> bool:
    """Unpack a results archive into `folder`, and return True.

    Return False, and change nothing, if the folder has measured trials that the archive lacks.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=".fetching-", dir=folder) as scratch,
            zipfile.ZipFile(archive) as packed,
        ):
            packed.extractall(scratch)
            if not _measured(folder) <= _measured(Path(scratch)):
                return False
            _name_output(Path(scratch, "summary.json"), folder)
            # The table of trials last: it says which trials the other tables hold.
            for entry in sorted(Path(scratch).iterdir(), key=lambda path: path.name == "trials.parquet"):
                _move(entry, folder / entry.name)
    except OSError as error:
        raise OrchestratorError(f"{folder}: cannot write the results: {error.strerror or error}.") from None
    return True


def _name_output(summary: Path, folder: Path) -> None:
    """Make `summary.json` name the local folder, and not the cluster's."""
    if summary.is_file():
        summary.write_text(json.dumps(json.loads(summary.read_bytes()) | {"output": str(folder)}, indent=2) + "\n")


def _measured(folder: Path) -> set[tuple[str, str]]:
    """Return a key for each `ok` or `oom` trial in the folder, to test whether other results include them all."""
    import pyarrow.parquet as pq

    if not (folder / "trials.parquet").exists():
        return set()
    try:
        rows = pq.read_table(folder / "trials.parquet", columns=["trial_id", "started_at", "status"]).to_pylist()
    except (OSError, ValueError):
        return {("unreadable", str(folder))}
    # A resumed run may measure all but `ok` trials again. Of an `oom` one, it keeps the id.
    timed = {(row["trial_id"], str(row["started_at"])) for row in rows if row["status"] == "ok"}
    return timed | {(row["trial_id"], "") for row in rows if row["status"] in ("ok", "oom")}


def _move(source: Path, target: Path) -> None:
    """Move a file or folder into place. Folders are merged, and a log that would lose lines is kept beside the new."""
    if source.is_dir() and target.is_dir():
        if source.suffix == ".parquet":  # A table in parts is replaced whole.
            shutil.move(target, source.with_name(f".old-{source.name}"))
            source.replace(target)
        else:
            for entry in list(source.iterdir()):
                _move(entry, target / entry.name)
        return
    is_log = "logs" in target.parts[-3:-1] and target.is_file()
    if is_log and not source.read_bytes().startswith(target.read_bytes()):
        target.rename(unused(target))
    source.replace(target)
