"""Whether a folder may be resumed: what its trials measured and on what, as `environment.json` has it."""

import ast
import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from orchestrator.errors import InputError
from orchestrator.results.folder import Folder
from orchestrator.results.store import Store, holds_results, read_environment
from orchestrator.runner.trials import entry_files
from orchestrator.secrets import shown
from orchestrator.spec.layout import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.sources import sources

Environment = dict[str, Any]


def check_folder(folder: Folder) -> None:
    if not holds_results(folder) and (names := folder.names()):
        raise InputError(
            f"{folder} holds other files ({', '.join(names[:3])}) and no results. Give --output a new or empty folder."
        )


def open_store(
    folder: Folder, sweep: Sweep, nodes: Sequence[ClusterNode], points: Sequence[Point], retry_failed: bool
) -> Store:
    """Ready for the sweep's trials, with those dropped that are to be tried again."""
    store, now = Store(folder), environment(sweep, nodes)
    if stored := read_environment(folder):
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
    store.forget(lambda row: row["point_id"] in ids and (retry_failed or row["status"] == "skipped"))
    store.begin(sweep.to_yaml(), now)
    return store


def environment(sweep: Sweep, nodes: Sequence[ClusterNode]) -> Environment:
    # Of the syntax tree, so that a new comment is not new code.
    code = {
        os.path.relpath(path, sweep.base_dir): hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:12]
        for path, tree in sources(*entry_files(sweep)).items()
    }
    return {
        "job": {"workload": shown("workload", list(sweep.workload or [sweep.script])), "code": code},
        "nodes": [
            {
                "address": node.address,
                **asdict(node.hardware),
                "ray_cpus": node.cpus,
                "ray_gpus": node.gpus,
                "accelerator_type": node.accelerator_type,
            }
            for node in nodes
        ],
    }


def differences(stored: Environment, now: Environment) -> list[str]:
    """What forbids adding trials to a folder. More or fewer nodes of the same kind do not."""
    found = []
    before, after = stored["job"]["workload"], now["job"]["workload"]
    if set(before).isdisjoint(after):
        found.append(f"its job is {', '.join(before)}, and this is {', '.join(after)}")
    code = stored["job"]["code"]
    if changed := [name for name, digest in now["job"]["code"].items() if code.get(name, digest) != digest]:
        found.append(f"the code has changed in {', '.join(changed)}")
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
    job = {
        "workload": list(dict.fromkeys(stored["job"]["workload"] + now["job"]["workload"])),
        "code": stored["job"]["code"] | now["job"]["code"],
    }
    return {"job": job, "nodes": list(nodes.values())}
