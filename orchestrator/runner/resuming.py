"""What a sweep measures and on what: `environment.json`, and whether a folder may be resumed."""

import ast
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.node.hardware import Hardware
from orchestrator.secrets import shown
from orchestrator.sweep.job_source import job_file
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import ClusterNode
from orchestrator.sweep.sources import script_entry, sources
from orchestrator.workloads import WORKLOADS

Environment = dict[str, Any]


def environment(sweep: Sweep, nodes: Sequence[ClusterNode], hardware: Mapping[str, Hardware]) -> Environment:
    # Of the syntax tree, so that a new comment is not new code.
    code = {
        os.path.relpath(path, sweep.base_dir): hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:12]
        for path, tree in sources(*_entry(sweep)).items()
    }
    return {
        "job": {"workload": shown("workload", list(sweep.workload or [sweep.script])), "code": code},
        "nodes": [
            {
                "address": node.address,
                **asdict(hardware[node.id]),
                "ray_cpus": node.cpus,
                "ray_gpus": node.gpus,
                "accelerator_type": node.accelerator_type,
            }
            for node in nodes
        ],
    }


def needed_files(sweep: Sweep) -> list[Path]:
    """The folders and files that trials need on every node."""
    data = [sweep.base_dir / str(path) for path in sweep.params.get("data", ()) if not Path(str(path)).is_absolute()]
    if not sweep.script and all(name in WORKLOADS for name in sweep.workload):
        wanted = data
    else:
        folders = [file.parent for file in _entry(sweep)[0] if "site-packages" not in file.parts]
        wanted = [sweep.base_dir, *folders, *data]
    return [Path(os.path.normpath(path.absolute())) for path in wanted]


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


def _entry(sweep: Sweep) -> tuple[list[Path], list[Path]]:
    if sweep.script:
        return script_entry(sweep.script, sweep.base_dir)
    files = [file for name in sweep.workload if name not in WORKLOADS and (file := job_file(name, sweep.base_dir))]
    return files, [*(file.parent for file in files), sweep.base_dir]
