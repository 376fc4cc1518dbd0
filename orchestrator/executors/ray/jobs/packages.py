"""What a submitted job is sent: the user's files, this package, and the request."""

import json
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

import orchestrator
from orchestrator.errors import InputError
from orchestrator.executors.ray.files import archive, select, unreadable
from orchestrator.executors.ray.jobs.client import JobsClient
from orchestrator.executors.ray.jobs.on_cluster import REQUEST_FOLDER, result_files
from orchestrator.sweep.job_source import job_file
from orchestrator.sweep.model import Sweep, dump_keys
from orchestrator.workloads import built_in, hf_source

Say = Callable[[str], None]

# Ray's own wait is 3 s, which is too short for a stopped sweep to write its report.
_STOP_WAIT = {"RAY_JOB_STOP_WAIT_TIME_S": "45"}


@dataclass(frozen=True)
class Project:
    """A sweep, and the folder that it needs on the cluster."""

    keys: dict[str, Any]
    base_dir: str
    """Relative to the uploaded folder."""
    files: dict[str, Path]
    settings: dict[str, Any]
    """The rest of the runtime environment."""


def gather(sweep: Sweep, working_dir: Path | None, runtime_env: Path | None, say: Say) -> Project:
    settings = _read_runtime_env(runtime_env) if runtime_env else {}
    in_file, excludes = settings.pop("working_dir", None), settings.pop("excludes", None) or []
    working_dir = working_dir or (Path(in_file) if in_file else None)
    if working_dir and not working_dir.is_dir():
        raise InputError(f"--working-dir {working_dir}: there is no such folder on this machine.")

    keys = sweep.keys_given()
    named = _named_files(sweep)
    # An absolute path outside the uploaded folder is taken to be on the nodes already.
    nearby = [path for word, path in named.items() if not os.path.isabs(word) and not word.startswith("~")]  # noqa: PTH117
    folders = [sweep.base_dir, *(path if path.is_dir() else path.parent for path in nearby)]
    root = _normal(working_dir) if working_dir else Path(os.path.commonpath(folders))
    for outside in (path for path in (sweep.base_dir, *nearby) if not path.is_relative_to(root)):
        raise InputError(f"--working-dir {working_dir} does not hold {outside}. Give a folder that does, or none.")
    needed = [path for path in named.values() if path.is_relative_to(root)]
    for word, path in named.items():
        if path in needed and path not in nearby:
            keys = _replaced(keys, word, os.path.relpath(path, sweep.base_dir))

    own_code = bool(sweep.script) or not all(map(built_in, sweep.workload))
    try:
        selection = select(root, needed, excludes, whole=own_code or bool(working_dir))
    except OSError as error:
        raise unreadable(error) from None
    for paths, why, remedy in (
        (selection.left_out, "git ignores them", "add !NAME to .rayignore"),
        (selection.too_large, "they are too large", "put it on the nodes, under an absolute path"),
    ):
        if paths:
            say(f"Not uploaded, since {why}: {_listed(paths, root)}. If the job needs one, {remedy}.")
    names = {path.relative_to(root).as_posix(): path for path in selection.files}
    return Project(keys, sweep.base_dir.relative_to(root).as_posix(), names, settings)


def upload(
    client: JobsClient, project: Project, flags: Sequence[str], output_uri: str | None, earlier: Path | None
) -> dict[str, Any]:
    """Send it all, with the `earlier` results to go on from, and return the job's runtime environment."""
    # In a file, since Ray shows a job's command line to everyone, and a sweep may hold secrets.
    request = {"sweep": dump_keys(project.keys), "base_dir": project.base_dir, "flags": flags, "output": output_uri}
    ours: dict[str, Path | bytes] = {**own_files(), f"{REQUEST_FOLDER}/request.json": json.dumps(request).encode()}
    for path in result_files(earlier) if earlier else ():
        name = path.relative_to(earlier or "")
        if name.parts[0] not in ("logs", "charts", "report.html"):
            ours[f"{REQUEST_FOLDER}/results/{name.as_posix()}"] = path
    settings = project.settings
    return settings | {
        "working_dir": client.upload(archive(project.files or {".empty": b""})),
        "py_modules": [
            client.upload(archive(ours)),
            *(_upload_module(client, m) for m in settings.get("py_modules", ())),
        ],
        "env_vars": _STOP_WAIT | settings.get("env_vars", {}),
    }


def own_files() -> dict[str, Path]:
    """This package, so that the cluster needs only its dependencies, and runs the same version."""
    return _module_files(Path(orchestrator.__file__).parent)


def _named_files(sweep: Sweep) -> dict[str, Path]:
    """The files and folders of this machine that the sweep names, by the words that name them."""
    words = [word.rpartition("=")[2] for word in shlex.split(sweep.script or "")]
    words += [value for values in sweep.params.values() for value in values if isinstance(value, str)]
    words += [job.rpartition(":")[0] for job in sweep.workload if job.rpartition(":")[0].endswith(".py")]
    words += [hf_source(job) or "" for job in sweep.workload]
    paths = {word: _normal(sweep.base_dir / os.path.expanduser(word)) for word in words if word.strip("./~")}  # noqa: PTH111
    for job in sweep.workload:
        if (path := job_file(job, sweep.base_dir)) and path.is_relative_to(sweep.base_dir) and ".py:" not in job:
            paths[job] = path
    return {word: path for word, path in paths.items() if os.path.exists(path)}  # noqa: PTH110 (never raises)


def _replaced(keys: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    changed = dict(keys)
    if "workload" in keys:
        jobs = (f"hf:{new}" if hf_source(job) == old else job for job in keys["workload"])
        changed["workload"] = [new + job[len(old) :] if job.startswith(f"{old}:") else job for job in jobs]
    if "script" in keys:
        words = shlex.split(keys["script"])
        changed["script"] = shlex.join(w.removesuffix(old) + new if w.rpartition("=")[2] == old else w for w in words)
    if "params" in keys:
        changed["params"] = {name: [new if v == old else v for v in values] for name, values in keys["params"].items()}
    return changed


def _read_runtime_env(path: Path) -> dict[str, Any]:
    from ray.runtime_env import RuntimeEnv  # It checks the fields, and reads the pip or conda file that one names.

    try:
        return dict(RuntimeEnv(**yaml.safe_load(path.read_bytes()) or {}).to_dict())
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"--runtime-env {path}: {error}") from None


def _upload_module(client: JobsClient, module: str) -> str:
    path = Path(module)
    if "://" in module:
        return module
    if not path.exists():
        raise InputError(f"--runtime-env: py_modules names {module}, which does not exist.")
    if path.suffix == ".whl":
        return client.upload(path.read_bytes(), path.name)
    return client.upload(archive(_module_files(_normal(path))))


def _module_files(path: Path) -> dict[str, Path]:
    files = [file for file in path.rglob("*") if "__pycache__" not in file.parts] if path.is_dir() else [path]
    return {file.relative_to(path.parent).as_posix(): file for file in files if file.is_file()}


def _normal(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would follow links)


def _listed(paths: Sequence[Path], root: Path) -> str:
    names = ", ".join(str(path.relative_to(root)) for path in paths[:12])
    return names if len(paths) <= 12 else f"{names} and {len(paths) - 12} more"
