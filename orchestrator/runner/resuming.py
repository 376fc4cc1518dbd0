"""Opens a results folder for a sweep, and decides whether its stored trials may be resumed.

A folder's `environment.json` records what its trials measured, and on what: the job, a digest of each of its source and
settings files, and each node's hardware. New trials may join the stored ones only while all of that is unchanged.
"""

import ast
import hashlib
import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.results.folder import Folder
from orchestrator.results.store import Store, holds_results, read_environment, read_tables
from orchestrator.secrets import redact_evident, shown
from orchestrator.spec.note import Word
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.script_line import script_words
from orchestrator.sweep.sources import shell_scripts, sources
from orchestrator.sweep.trials import config_files, entry_files

Environment = dict[str, Any]
"""The contents of `environment.json`."""

SETTINGS_SUFFIXES = (
    *(".yaml", ".yml", ".json", ".jsonnet", ".toml", ".ini", ".cfg", ".conf"),
    *(".gin", ".args", ".txt", ".env", ".py", ".sh"),
)
MAX_SETTINGS_BYTES = 2**20
ABSENT = "absent"
"""Stands for the digest of a file that is gone, unreadable or too large to be settings."""


def _gpus_of(node: Mapping[str, Any]) -> str:
    names = " + ".join(sorted(set(node["gpus"]))) or "none"
    return f"a simulated {names}" if node.get("simulated_gpu") else names


_NODE_TRAITS: dict[str, Callable[[Mapping[str, Any]], str | None]] = {
    "processor": lambda node: f"{node['cpu']} with {node['cores']} cores",
    "GPU": _gpus_of,
    "torch": lambda node: node["versions"]["torch"],
    "TensorFlow": lambda node: node["versions"]["tensorflow"],
}
"""What must stay the same about the nodes. A framework that is not installed has no version, and is not compared."""


def check_folder(folder: Folder) -> None:
    """Raise `InputError` if the folder is neither empty nor a results folder."""
    if holds_results(folder):
        return
    names = folder.names()
    if names:
        raise InputError(
            f"{folder} holds other files ({', '.join(names[:3])}) and no results. Give --output a new or empty folder."
        )


def with_stored_threads(points: list[Point], folder: Folder) -> list[Point]:
    """Return a script's points with a thread for each CPU if the folder began so, lest one curve hold both kinds."""
    if not any(point.launcher_threads for point in points) or not holds_results(folder):
        return points
    stored_ids = set(read_tables(folder).trials["point_id"])
    as_stored = [replace(point, launcher_threads=False) for point in points]
    if stored_ids.isdisjoint(point.id for point in points) and stored_ids & {point.id for point in as_stored}:
        return as_stored
    return points


def open_store(
    folder: Folder,
    sweep: Sweep,
    nodes: Sequence[ClusterNode],
    points: Sequence[Point],
    retry_failed: bool,
    tuning: bool,
    word: Word,
) -> Store:
    """Return the folder's store, ready for the sweep's trials, without the rows that are to be tried again."""
    store = Store(folder, word)
    _check_rows(store, tuning)
    current = _resume_environment(store, sweep, environment(sweep, nodes))
    point_ids = {point.id for point in points}

    def is_tried_again(row: Mapping[str, Any]) -> bool:
        if not tuning and row["point_id"] not in point_ids:
            return False
        return retry_failed or row["status"] == "skipped"  # What did not fit then may fit now.

    store.forget(is_tried_again)
    store.begin(sweep.to_yaml(), current)
    return store


def _check_rows(store: Store, tuning: bool) -> None:
    """Raise if the stored rows are from a version before 0.1.0, or are from `run` when `tuning`, or the reverse."""
    for row in store.rows.values():
        if not row.get("basis"):  # Such versions also missed mixed precision, and miscounted shared batches.
            raise InputError(
                f"{store.folder} cannot be resumed: a version from before 0.1.0 stored it, and counted samples in "
                "another way. Give another --output. `orchestrator analyze` and `compare` still read this one."
            )
        if bool(row.get("stage")) != tuning:
            other_command = "run" if tuning else "tune"
            raise InputError(f"{store.folder} holds the results of `{other_command}`. Give another --output.")


def _resume_environment(store: Store, sweep: Sweep, current: Environment) -> Environment:
    """Return the environment to record from now on. Raise if stored measurements were made in another one."""
    stored = read_environment(store.folder)
    if not stored:
        return current
    stored_job = stored["job"]
    stored_job["workload"] = shown("workload", stored_job["workload"])  # More of its secrets may be known by now.
    stored_job["settings"] = _with_secrets_left_out(sweep, stored_job.get("settings", {}))
    # Some files became known only when a trial read them.
    current["job"]["settings"] |= _digests(sweep, stored_job["settings"])

    obstacles = differences(stored, current)
    if not obstacles:
        return merged(stored, current)
    if any(row["status"] == "ok" for row in store.rows.values()):
        raise InputError(
            f"{store.folder} cannot be resumed: {'; '.join(obstacles)}. Give another --output, and see what changed "
            "with `orchestrator compare`."
        )
    store.forget(lambda row: True)  # Nothing was measured, and the job has been mended since.
    return current


def note_settings(store: Store, sweep: Sweep, read: Iterable[str]) -> None:
    """Record a digest of each settings file among the paths in `read`. Raise if a recorded file has changed."""
    job = store.environment["job"]
    recorded = job["settings"]
    current = _digests(sweep, recorded) | _settings_digests(sweep, read, job["code"])
    changed = _changed_files(recorded, current)
    if changed:
        raise OrchestratorError(f"{changed} changed during the sweep. Put it back, or give another --output.")
    if current != recorded:
        store.describe({**store.environment, "job": job | {"settings": current}})


def environment(sweep: Sweep, nodes: Sequence[ClusterNode]) -> Environment:
    """Describe the sweep's job as it is now, and the real nodes that it is about to run on."""
    code = {}
    for path, tree in sources(*entry_files(sweep)).items():
        code[os.path.relpath(path, sweep.base_dir)] = _digest_of_code(tree)
    job: dict[str, Any] = {
        "workload": shown("workload", list(sweep.workload or [sweep.script])),
        "code": code,
        "settings": _settings_digests(sweep, _named_files(sweep), code),
    }
    if "max" in sweep.batch_per_worker:
        job["memory_per_worker"] = sweep.memory_per_worker
    return {"job": job, "nodes": [_describe_node(node) for node in nodes if not node.imagined]}


def _describe_node(node: ClusterNode) -> dict[str, Any]:
    return {
        "address": node.address,
        **asdict(node.hardware),
        "ray_cpus": node.cpus,
        "ray_gpus": node.gpus,
        "accelerator_type": node.accelerator_type,
    }


def _named_files(sweep: Sweep) -> list[str]:
    """Return each word of the launch line that could name a file, and the shell scripts and configs that it uses."""
    line = sweep.script or ""
    names = [word.rpartition("=")[2] for word in script_words(line)]
    for path in (*shell_scripts(line, sweep.base_dir), *config_files(sweep)):
        names.append(os.path.relpath(path, sweep.base_dir))
    return names


def differences(stored: Environment, current: Environment) -> list[str]:
    """Return a phrase for each change that forbids adding trials to a folder."""
    return _job_differences(stored["job"], current["job"]) + _node_differences(stored["nodes"], current["nodes"])


def _job_differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each change in the job: its workload, code, settings files or memory cap."""
    phrases = []
    if set(stored["workload"]).isdisjoint(current["workload"]):
        phrases.append(f"its job is {', '.join(stored['workload'])}, and this is {', '.join(current['workload'])}")
    for key, subject in (("code", "the code has"), ("settings", "the settings have")):
        changed = _changed_files(stored[key], current[key])
        if changed:
            phrases.append(f"{subject} changed in {changed}")
    cap = "memory_per_worker"
    if cap in stored and cap in current and stored[cap] != current[cap]:
        phrases.append("its largest batches are those of another memory_per_worker")
    return phrases


def _node_differences(stored: Sequence[Mapping[str, Any]], current: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a phrase for each trait, such as the GPU, of which one kind was swapped for another.

    A cluster may gain or lose nodes, and kinds of node.
    """
    phrases = []
    for name, trait in _NODE_TRAITS.items():
        old = set(filter(None, map(trait, stored)))
        new = set(filter(None, map(trait, current)))
        if not (old <= new or new <= old):
            phrases.append(f"its {name} is {', '.join(sorted(old))}, and here it is {', '.join(sorted(new))}")
    return phrases


def merged(stored: Environment, current: Environment) -> Environment:
    """Return a resumed folder's environment: all that any of its trials ran, and ran on."""
    old_job = stored["job"]
    new_job = current["job"]
    job = old_job | new_job
    job["workload"] = list(dict.fromkeys(old_job["workload"] + new_job["workload"]))
    job["code"] = old_job["code"] | new_job["code"]
    nodes = {(node["address"], node["hostname"]): node for node in stored["nodes"] + current["nodes"]}
    return {"job": job, "nodes": list(nodes.values())}


def _changed_files(before: Mapping[str, str], after: Mapping[str, str]) -> str:
    """List, with commas, the files that have a digest on both sides and not the same one."""
    return ", ".join(name for name in after if name in before and before[name] != after[name])


def _settings_digests(sweep: Sweep, names: Iterable[str], code: Container[str]) -> dict[str, str]:
    """Return digests of the small settings files among `names`, but for those that are in `code` already.

    Data and checkpoints are left out, so that a change to them does not prevent resuming.
    """
    chosen = [name for name in map(os.path.normpath, names) if name.endswith(SETTINGS_SUFFIXES) and name not in code]
    digests = _digests(sweep, sorted(chosen))
    return {name: digest for name, digest in digests.items() if digest != ABSENT}


def _with_secrets_left_out(sweep: Sweep, stored: Mapping[str, str]) -> dict[str, str]:
    """Return the stored digests, with any that is of an unchanged file's unredacted text computed anew.

    Such a digest was stored before the file's secret was recognised.
    """
    renewed = dict(stored)
    for name, digest in stored.items():
        path = sweep.base_dir / name
        text = _read_settings(path)
        if text is not None and digest == _digest(text):
            renewed[name] = _digest_of_file(path)
    return renewed


def _digests(sweep: Sweep, names: Iterable[str]) -> dict[str, str]:
    return {name: _digest_of_file(sweep.base_dir / name) for name in names}


def _digest_of_file(path: Path) -> str:
    """Return a digest of a Python file's code, or of another file's redacted text, or else `ABSENT`."""
    text = _read_settings(path)
    if text is None:
        return ABSENT
    if path.suffix != ".py":
        return _digest(redact_evident(text))  # A short file's password could otherwise be guessed from its digest.
    try:
        return _digest_of_code(ast.parse(text))
    except (SyntaxError, ValueError):
        return ABSENT


def _read_settings(path: Path) -> str | None:
    try:
        if path.stat().st_size >= MAX_SETTINGS_BYTES:
            return None
        return path.read_text(errors="replace")
    except (OSError, ValueError):
        return None


def _digest_of_code(tree: ast.AST) -> str:
    """Digest the syntax tree, so that a new comment or a new layout is not new code."""
    return _digest(ast.unparse(tree))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
