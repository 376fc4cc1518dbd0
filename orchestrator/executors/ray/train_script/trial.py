"""A trial of a script that builds its own Ray Train trainer. The script is a Ray job of its own, on the same cluster.

However that job ends, Ray takes its workers with it, so a timeout needs only to end the script's process.
"""

import contextlib
import os
import pickle
import time
from dataclasses import replace
from pathlib import Path

import ray
from ray.util.placement_group import PlacementGroup

from orchestrator.executors.ray.address import NODE_ID
from orchestrator.executors.ray.code import Code
from orchestrator.executors.ray.train_script.worker import Findings, Order
from orchestrator.node.combine import combine
from orchestrator.node.node import Node
from orchestrator.node.scratch import remove_abandoned
from orchestrator.spec.launch import Launch
from orchestrator.spec.report import Ending
from orchestrator.spec.result import TrialResult
from orchestrator.spec.trial import Trial

TASK = "orchestrator.executors.ray.train_script.script:run"
INHERITED = ("working_dir", "py_modules", "pip", "uv", "conda", "py_executable", "env_vars")
CLEAN_UP_S = 15


def run(trial: Trial, code: Code) -> TrialResult:
    """Call it on the node that holds `code.folder`, from a process that is connected to Ray."""
    context = ray.get_runtime_context()
    with contextlib.closing(Node(ray.util.get_node_ip_address(), code.folder)) as node:
        node.site(trial, 1, (), alone=True)  # which follows the launch line
        launch = node.launch_of(trial) or Launch()
        runtime_env = {name: value for name, value in context.runtime_env.items() if name in INHERITED}
        findings_path = node.trials / "findings.pickle"
        folders = tuple({Path(each["RayletSocketName"]).parents[2] for each in ray.nodes()})
        order = Order(trial, launch, code, context.gcs_address, runtime_env, findings_path, folders)
        alone = replace(trial, task=TASK, workers=1, device="cpu", params={"order": order}, env=trial.env | _token())
        [script] = node.run_alone(alone)
        findings = pickle.loads(findings_path.read_bytes()) if findings_path.exists() else Findings()
        _clean_up(order, findings.job_id)
    endings = [Ending(process, report, "") for process, report in findings.reports.values()]
    statuses = [each.report.status for each in endings]
    if statuses.count("ok") == trial.workers or set(statuses) - {"ok", None}:
        found = combine(trial, endings)
        return replace(
            found,
            log=script.log,
            read=found.read | script.report.read,
            secrets=(*found.secrets, *script.report.secrets),
        )
    return TrialResult(
        script.report.status or "failed", script.report.error, log=script.log, secrets=tuple(script.report.secrets)
    )


def _token() -> dict[str, str]:
    """The script gets the user's HOME back, and a private Ray keeps its token in another."""
    path = Path.home() / ".ray" / "auth_token"
    return {"RAY_AUTH_TOKEN_PATH": str(path)} if path.exists() and "RAY_AUTH_TOKEN_PATH" not in os.environ else {}


def _clean_up(order: Order, job_id: str | None) -> None:
    """The next trial must not start beside what is left of this one."""
    deadline = time.monotonic() + CLEAN_UP_S
    while job_id and time.monotonic() < deadline:
        groups = ray.util.placement_group_table().items()
        left = [name for name, group in groups if name.endswith(job_id) and group["state"] != "REMOVED"]
        if not left:
            break
        for name in left:
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))
        time.sleep(0.1)
    others = [share.node.id for share in order.trial.layout.shares if share.node.id != order.code.home_node_id]
    remove = ray.remote(remove_abandoned)
    alone = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(None)
    removals = [
        remove.options(num_cpus=0, label_selector={NODE_ID: node}, scheduling_strategy=alone).remote()
        for node in others
    ]
    if removals:
        ray.wait(removals, num_returns=len(removals), timeout=CLEAN_UP_S)
