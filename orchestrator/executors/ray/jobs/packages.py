"""What a submitted job is sent: the user's files, this package, and the request."""

import json
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

import orchestrator
from orchestrator.errors import InputError
from orchestrator.executors.ray.files import Selection, archive, select, unreadable
from orchestrator.executors.ray.jobs.client import JobsClient
from orchestrator.executors.ray.jobs.on_cluster import REQUEST_FOLDER, result_files
from orchestrator.sweep.job_source import job_file
from orchestrator.sweep.model import Sweep, dump_keys
from orchestrator.workloads import built_in, hf_source

Say = Callable[[str], None]

# Ray's own wait is 3 s, which is too short for a stopped sweep to write its report.
_STOP_WAIT = {"RAY_JOB_STOP_WAIT_TIME_S": "45"}
# `run` can measure without these. They draw charts, read spreadsheets and images, and serve `tune`.
_DISPENSABLE = ("altair", "vl-convert-python", "openpyxl", "pillow", "libcst", "optuna")
_NOT_NEEDED_TO_RESUME = ("logs", "charts", "report.html")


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
    """Choose the folder and the files to upload, and make the sweep's paths into that folder relative."""
    settings = _read_runtime_env(runtime_env) if runtime_env else {}
    excludes = settings.pop("excludes", None) or []
    working_dir_in_file = settings.pop("working_dir", None)
    if working_dir is None and working_dir_in_file:
        working_dir = Path(working_dir_in_file)

    named = _named_files(sweep)
    named_relatively = [path for word, path in named.items() if not word.startswith(("/", "~"))]
    root = _upload_root(sweep.base_dir, named_relatively, working_dir)
    # An absolute path outside the uploaded folder is taken to be on the nodes already.
    needed = {word: path for word, path in named.items() if path.is_relative_to(root)}
    keys = sweep.keys_given()
    for word, path in needed.items():
        if path not in named_relatively:
            keys = _with_path_replaced(keys, word, os.path.relpath(path, sweep.base_dir))

    runs_users_code = bool(sweep.script) or not all(map(built_in, sweep.workload))
    try:
        selection = select(root, list(needed.values()), excludes, whole=runs_users_code or bool(working_dir))
    except OSError as error:
        raise unreadable(error) from None
    _say_what_is_left_out(selection, root, say)
    files = {path.relative_to(root).as_posix(): path for path in selection.files}
    return Project(keys, sweep.base_dir.relative_to(root).as_posix(), files, settings)


def _upload_root(base_dir: Path, paths: Sequence[Path], working_dir: Path | None) -> Path:
    """Return the folder to upload: `working_dir` if given, else the deepest that holds `base_dir` and `paths`."""
    if working_dir is None:
        folders = [path if path.is_dir() else path.parent for path in paths]
        return Path(os.path.commonpath([base_dir, *folders]))
    if not working_dir.is_dir():
        raise InputError(f"--working-dir {working_dir}: there is no such folder on this machine.")
    root = _normal(working_dir)
    for path in (base_dir, *paths):
        if not path.is_relative_to(root):
            raise InputError(f"--working-dir {working_dir} does not hold {path}. Give a folder that does, or none.")
    return root


def _say_what_is_left_out(selection: Selection, root: Path, say: Say) -> None:
    for paths, why, way_out in (
        (selection.left_out, "git ignores them", "add !NAME to .rayignore"),
        (selection.too_large, "they are too large", "put it on the nodes, under an absolute path"),
    ):
        if paths:
            say(f"Not uploaded, since {why}: {_listed(paths, root)}. If the job needs one, {way_out}.")


def upload(
    client: JobsClient, project: Project, flags: Sequence[str], output_uri: str | None, earlier: Path | None
) -> dict[str, Any]:
    """Upload the project, this package and any `earlier` results to resume. Return the job's runtime environment."""
    # The request is a file, since Ray shows a job's command line to everyone, and a sweep may hold secrets.
    request = {
        "sweep": dump_keys(project.keys),
        "base_dir": project.base_dir,
        "flags": flags,
        "output": output_uri,
        "dependencies": dependencies(),
    }
    ours: dict[str, Path | bytes] = {**own_files(), f"{REQUEST_FOLDER}/request.json": json.dumps(request).encode()}
    if earlier:
        for path in result_files(earlier):
            name = path.relative_to(earlier)
            if name.parts[0] not in _NOT_NEEDED_TO_RESUME:
                ours[f"{REQUEST_FOLDER}/results/{name.as_posix()}"] = path

    settings = project.settings
    working_dir = client.upload(archive(project.files or {".empty": b""}))
    modules = [client.upload(archive(ours))]
    modules += [_upload_module(client, module) for module in settings.get("py_modules", ())]
    variables = _STOP_WAIT | settings.get("env_vars", {})
    return settings | {"working_dir": working_dir, "py_modules": modules, "env_vars": variables}


def dependencies() -> list[str]:
    """Name the distributions that the cluster must have, from this package's own metadata."""
    try:
        requirements = metadata.requires("scaling-orchestrator") or []
    except metadata.PackageNotFoundError:  # It runs from a checkout. A missing import will then name itself.
        return []
    unconditional = [requirement for requirement in requirements if ";" not in requirement]
    names = [re.split(r"[^\w.-]", requirement)[0] for requirement in unconditional]
    return [name for name in names if name not in _DISPENSABLE]


def own_files() -> dict[str, Path]:
    """Return this package's files, which are sent so that the cluster runs the same version."""
    return _module_files(Path(orchestrator.__file__).parent)


def _named_files(sweep: Sweep) -> dict[str, Path]:
    """Map each word of the sweep that names an existing local file or folder to its absolute path."""
    paths = {}
    for word in _possible_paths(sweep):
        if word.strip("./~"):
            paths[word] = _normal(sweep.base_dir / os.path.expanduser(word))  # noqa: PTH111 (never raises)
    for job in sweep.workload:  # A job may also be named as `package.module:function`.
        path = job_file(job, sweep.base_dir)
        if path and path.is_relative_to(sweep.base_dir) and ".py:" not in job:
            paths[job] = path
    return {word: path for word, path in paths.items() if os.path.exists(path)}  # noqa: PTH110 (never raises)


def _possible_paths(sweep: Sweep) -> list[str]:
    """List the words in the sweep's script line, params and workloads that might be paths."""
    words = [word.rpartition("=")[2] for word in shlex.split(sweep.script or "")]
    for values in sweep.params.values():
        words += [value for value in values if isinstance(value, str)]
    for job in sweep.workload:
        file = job.rpartition(":")[0]
        if file.endswith(".py"):
            words.append(file)
        words.append(hf_source(job) or "")
    return words


def _with_path_replaced(keys: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """Return the sweep's keys with one path changed, wherever the workload, the script or a param names it."""

    def in_job(job: str) -> str:
        if hf_source(job) == old:
            return f"hf:{new}"
        return new + job.removeprefix(old) if job.startswith(f"{old}:") else job

    def in_word(word: str) -> str:
        return word.removesuffix(old) + new if word.rpartition("=")[2] == old else word

    def in_values(values: Sequence[Any]) -> list[Any]:
        return [new if value == old else value for value in values]

    changed = dict(keys)
    if "workload" in keys:
        changed["workload"] = [in_job(job) for job in keys["workload"]]
    if "script" in keys:
        changed["script"] = shlex.join(in_word(word) for word in shlex.split(keys["script"]))
    if "params" in keys:
        changed["params"] = {name: in_values(values) for name, values in keys["params"].items()}
    return changed


def _read_runtime_env(path: Path) -> dict[str, Any]:
    from ray.runtime_env import RuntimeEnv  # It checks the fields, and reads the pip or conda file that one names.

    try:
        return dict(RuntimeEnv(**yaml.safe_load(path.read_bytes()) or {}).to_dict())
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"--runtime-env {path}: {error}") from None


def _upload_module(client: JobsClient, module: str) -> str:
    """Upload one entry of the user's `py_modules`, unless it is already a URI, and return its URI."""
    path = Path(module)
    if "://" in module:
        return module
    if not path.exists():
        raise InputError(f"--runtime-env: py_modules names {module}, which does not exist.")
    if path.suffix == ".whl":
        return client.upload(path.read_bytes(), path.name)
    return client.upload(archive(_module_files(_normal(path))))


def _module_files(path: Path) -> dict[str, Path]:
    """Return a module's or a package's files, by their names in an archive."""
    files = [file for file in path.rglob("*") if "__pycache__" not in file.parts] if path.is_dir() else [path]
    return {file.relative_to(path.parent).as_posix(): file for file in files if file.is_file()}


def _normal(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (`resolve` would follow links)


def _listed(paths: Sequence[Path], root: Path) -> str:
    names = ", ".join(str(path.relative_to(root)) for path in paths[:12])
    return names if len(paths) <= 12 else f"{names} and {len(paths) - 12} more"
