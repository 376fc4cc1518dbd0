"""Chooses where results go. A Ray job starts in a folder that Ray deletes, so there they go to a lasting one."""

import json
import os
import shlex
import sys
import tempfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from urllib.parse import quote

from orchestrator.secrets import redact

RESULTS_FOLDER = "orchestrator-results"


def lasting_output(output: str | None, name: str) -> str:
    """Return where to write: `output`, or else a new folder for the sweep `name`.

    In a Ray job, a relative path is moved to a lasting folder, and a note is left by which `fetch` finds it.
    """
    job_id = ray_job_id()
    if job_id is None:
        return output or str(new_folder(Path("results"), name))
    location = output if output and "://" in output else str(_lasting_path(output, name))
    with suppress(OSError):  # Results on a disk of their own should not fail for want of a note.
        note = _note(lasting_root(), job_id)
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(location)
    print(
        f"Results go to {redact(location)}. To bring them back: orchestrator fetch {shlex.quote(job_id)} --address URL",
        file=sys.stderr,
    )
    return location


def output_of(job_id: str) -> str | None:
    """Return the results path or URI of a Ray job that ran on this node, or None if it left no note."""
    for root in _roots():
        note = _note(root, job_id)
        if note.is_file():
            return note.read_text()
    return None


def ray_job_id() -> str | None:
    """Return the id that `ray job` commands take, if this process is part of a submitted job."""
    try:
        return str(json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])["metadata"]["job_submission_id"])
    except (KeyError, TypeError, ValueError):
        return None


def new_folder(parent: Path, name: str) -> Path:
    return unused(parent / f"{name}-{datetime.now():%Y%m%d-%H%M%S}")


def unused(path: Path) -> Path:
    """Return `path`, with a number added if that name is taken."""
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate


def lasting_root() -> Path:
    """Return the folder for Ray jobs' results: at home, unless that is missing or read-only, as in some containers."""
    at_home, in_temporary_folder = _roots()
    must_be_writable = at_home if at_home.exists() else at_home.parent
    return at_home if os.access(must_be_writable, os.W_OK) else in_temporary_folder


def _roots() -> tuple[Path, Path]:
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path.home raises for a user with no home)
    return home / RESULTS_FOLDER, Path(tempfile.gettempdir(), RESULTS_FOLDER)


def _note(root: Path, job_id: str) -> Path:
    return root / ".jobs" / f"{quote(job_id, safe='')}.txt"


def _lasting_path(output: str | None, name: str) -> Path:
    """Return `output`, re-rooted at `lasting_root()` if it is relative or in Ray's working folder.

    With no `output`, return a new folder there for the sweep `name`.
    """
    if not output:
        return new_folder(lasting_root(), name)
    path = Path(output).expanduser()
    parts = path.parts
    if "working_dir_files" in parts:  # As from --output $PWD/x, where Ray's is working_dir_files/<package>.
        parts = parts[parts.index("working_dir_files") + 2 :]
    elif path.is_absolute():
        return path
    inside = [part for part in parts if part != ".."]
    return lasting_root().joinpath(*(inside or [name]))
