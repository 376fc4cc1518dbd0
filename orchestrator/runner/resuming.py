"""Whether a folder may be resumed: what its trials measured and on what, as `environment.json` has it."""

import ast
import contextlib
import hashlib
import os
from collections.abc import Container, Iterable, Sequence
from dataclasses import asdict
from typing import Any

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.results.folder import Folder
from orchestrator.results.store import Store, holds_results, read_environment
from orchestrator.secrets import redact_evident, shown
from orchestrator.spec.note import Word
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.script_line import script_words
from orchestrator.sweep.sources import shell_scripts, sources
from orchestrator.sweep.trials import config_files, entry_files

Environment = dict[str, Any]

SETTINGS = (
    ".yaml",
    ".yml",
    ".json",
    ".jsonnet",
    ".toml",
    ".ini",
    ".cfg",
    ".conf",
    ".gin",
    ".args",
    ".txt",
    ".env",
    ".py",
    ".sh",
)
MAX_SETTINGS_BYTES = 2**20
ABSENT = "absent"


def check_folder(folder: Folder) -> None:
    if not holds_results(folder) and (names := folder.names()):
        raise InputError(
            f"{folder} holds other files ({', '.join(names[:3])}) and no results. Give --output a new or empty folder."
        )


def open_store(
    folder: Folder,
    sweep: Sweep,
    nodes: Sequence[ClusterNode],
    points: Sequence[Point],
    retry_failed: bool,
    tuning: bool,
    word: Word,
) -> Store:
    """Ready for the sweep's trials, with those dropped that are to be tried again."""
    store, now = Store(folder, word), environment(sweep, nodes)
    if any(bool(row.get("stage")) != tuning for row in store.rows.values()):
        raise InputError(f"{folder} holds the results of `{'run' if tuning else 'tune'}`. Give another --output.")
    if stored := read_environment(folder):
        stored["job"]["workload"] = shown("workload", stored["job"]["workload"])
        now["job"]["settings"] |= _digests(sweep, stored["job"].get("settings", {}))
        found = differences(stored, now)
        if found and any(row["status"] == "ok" for row in store.rows.values()):
            raise InputError(
                f"{folder} cannot be resumed: {'; '.join(found)}. Give another --output, and see what changed with "
                "`orchestrator compare`."
            )
        if found:  # Nothing was measured, and the job has been mended since.
            store.forget(lambda row: True)
        else:
            now = merged(stored, now)
    ids = {point.id for point in points}
    # What did not fit then may fit now.
    store.forget(lambda row: (tuning or row["point_id"] in ids) and (retry_failed or row["status"] == "skipped"))
    store.begin(sweep.to_yaml(), now)
    return store


def note_settings(store: Store, sweep: Sweep, read: Iterable[str]) -> None:
    """Keep a digest of each file of settings that a script has read, and stop if one has changed since."""
    job = store.environment["job"]
    now = _digests(sweep, job["settings"]) | _settings(sweep, read, job["code"])
    if changed := [name for name, digest in job["settings"].items() if now[name] != digest]:
        raise OrchestratorError(
            f"{', '.join(changed)} changed during the sweep. Put it back, or give another --output."
        )
    if now != job["settings"]:
        store.describe({**store.environment, "job": job | {"settings": now}})


def _settings(sweep: Sweep, names: Iterable[str], code: Container[str]) -> dict[str, str]:
    """Those of these files that are small text of a kind which holds settings. Data and checkpoints may change."""
    chosen = [name for name in map(os.path.normpath, names) if name.endswith(SETTINGS) and name not in code]
    return {name: digest for name, digest in _digests(sweep, sorted(chosen)).items() if digest != ABSENT}


def _digests(sweep: Sweep, names: Iterable[str]) -> dict[str, str]:
    digests = dict.fromkeys(names, ABSENT)
    for name in digests:
        with contextlib.suppress(OSError, ValueError, SyntaxError):
            if (path := sweep.base_dir / name).stat().st_size < MAX_SETTINGS_BYTES:
                text = path.read_text(errors="replace")
                digests[name] = _digest(ast.unparse(ast.parse(text)) if name.endswith(".py") else redact_evident(text))
    return digests


def _digest(text: str) -> str:
    """Python is given as its syntax tree, so that a new comment is not new code."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def environment(sweep: Sweep, nodes: Sequence[ClusterNode]) -> Environment:
    code = {
        os.path.relpath(path, sweep.base_dir): _digest(ast.unparse(tree))
        for path, tree in sources(*entry_files(sweep)).items()
    }
    named = [word.rpartition("=")[2] for word in script_words(sweep.script or "")]
    named += [os.path.relpath(path, sweep.base_dir) for path in shell_scripts(sweep.script or "", sweep.base_dir)]
    named += [os.path.relpath(path, sweep.base_dir) for path in config_files(sweep)]
    return {
        "job": {
            "workload": shown("workload", list(sweep.workload or [sweep.script])),
            "code": code,
            "settings": _settings(sweep, named, code),
            **({"memory_per_worker": sweep.memory_per_worker} if "max" in sweep.batch_per_worker else {}),
        },
        "nodes": [
            {
                "address": node.address,
                **asdict(node.hardware),
                "ray_cpus": node.cpus,
                "ray_gpus": node.gpus,
                "accelerator_type": node.accelerator_type,
            }
            for node in nodes
            if not node.imagined
        ],
    }


def differences(stored: Environment, now: Environment) -> list[str]:
    """What forbids adding trials to a folder. More or fewer nodes of the same kind do not."""
    found = []
    before, after = stored["job"]["workload"], now["job"]["workload"]
    if set(before).isdisjoint(after):
        found.append(f"its job is {', '.join(before)}, and this is {', '.join(after)}")
    for kind, changes in (("code", "the code has"), ("settings", "the settings have")):
        then = stored["job"].get(kind, {})
        if changed := [name for name, digest in now["job"][kind].items() if then.get(name, digest) != digest]:
            found.append(f"{changes} changed in {', '.join(changed)}")
    if len({each["job"]["memory_per_worker"] for each in (stored, now) if "memory_per_worker" in each["job"]}) > 1:
        found.append("its largest batches are those of another memory_per_worker")
    traits = {
        "processor": lambda node: f"{node['cpu']} with {node['cores']} cores",
        "GPU": lambda node: " + ".join(sorted(set(node["gpus"]))) or "none",
        "torch": lambda node: str(node["versions"]["torch"]),
        "TensorFlow": lambda node: str(node["versions"]["tensorflow"]),
    }
    for name, trait in traits.items():
        old, new = ({trait(node) for node in each["nodes"]} - {"None"} for each in (stored, now))
        if not (old <= new or new <= old):
            found.append(f"its {name} is {', '.join(sorted(old))}, and here it is {', '.join(sorted(new))}")
    return found


def merged(stored: Environment, now: Environment) -> Environment:
    """Of a resumed folder: everything that any of its trials ran, and ran on."""
    nodes = {(node["address"], node["hostname"]): node for node in stored["nodes"] + now["nodes"]}
    job = stored["job"] | now["job"]
    job |= {
        "workload": list(dict.fromkeys(stored["job"]["workload"] + now["job"]["workload"])),
        "code": stored["job"]["code"] | now["job"]["code"],
    }
    return {"job": job, "nodes": list(nodes.values())}
