"""A trial of a script that builds its own Ray Train trainer. The script is a Ray job of its own, on the same cluster.

However that job ends, Ray takes its workers with it, so a timeout needs only to end the script's process.
"""

import contextlib
import os
import pickle
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from orchestrator.executors.ray.code import Code
from orchestrator.executors.ray.train_script.script import OwnTrainerTask
from orchestrator.executors.ray.train_script.worker import Findings, Order
from orchestrator.guard.plan import CHOICE, REACHABLE, WRITABLE
from orchestrator.guard.trial import this_host
from orchestrator.node.combine import combine
from orchestrator.node.node import Node
from orchestrator.node.ranks import lay_out
from orchestrator.node.supervisor import add_findings
from orchestrator.spec.launch import Launch
from orchestrator.trial.trial import Outcome, R_co, Trial

INHERITED = ("working_dir", "py_modules", "pip", "uv", "conda", "py_executable", "env_vars")
CLEAN_UP_S = 15


def run(trial: Trial[R_co], code: Code, cache_layer: Path, keepers: Mapping[str, Any]) -> R_co:
    """Call it on the node that holds `code.folder`, from a process that is connected to Ray.

    `keepers` has a `guarding.Keeper` for each of the cluster's other nodes.
    """
    context = ray.get_runtime_context()
    trial = trial.with_resources(env=trial.resources.env | _guard_settings(trial, context.gcs_address))
    with contextlib.closing(Node(ray.util.get_node_ip_address(), code.folder, cache_layer)) as node:
        node.allocate(trial, 1, (), alone=True)  # which follows the launch line
        launch = node.launch_of(trial) or Launch()
        runtime_env = {name: value for name, value in context.runtime_env.items() if name in INHERITED}
        findings_path = node.trials / "findings.pickle"
        hosts = (this_host(with_ray=True), *ray.get([keeper.host.remote() for keeper in keepers.values()]))
        others = {node_id: ray.get(keeper.begin.remote(hosts)) for node_id, keeper in keepers.items()}
        order = Order(trial, launch, context.gcs_address, runtime_env, findings_path, code.home_node_id, others)
        alone = Trial(
            trial.target,
            replace(trial.resources, workers=1, device="cpu", env=trial.resources.env | _token()),
            OwnTrainerTask(order),
        )
        [[process]] = lay_out(alone, [node.allocate(alone, 1, (), alone=True)])
        [script] = node.run([replace(process, hosts=hosts)])
        findings = pickle.loads(findings_path.read_bytes()) if findings_path.exists() else Findings()
        _clean_up(findings.job_id)
        outcomes = [Outcome(process, report, "") for process, report in findings.reports.values()]
        since = outcomes[0].report.first_step_ended_at if outcomes else None
        node.guard.end(since)
        add_findings([each.report for each in outcomes], node.guard.stopped(), node.guard.held())
        for stopped, held in ray.get([keeper.end.remote(since) for keeper in keepers.values()]):
            add_findings([each.report for each in (script, *outcomes)], stopped, held)
    statuses = [each.report.status for each in outcomes]
    if statuses.count("ok") == trial.resources.workers or set(statuses) - {"ok", None}:
        found = combine(trial, outcomes)
        return replace(
            found,
            log=script.log,
            read=found.read | script.report.read,
            secrets=(*found.secrets, *script.report.secrets),
        )
    return trial.task.result_type(
        script.report.status or "failed", script.report.error, log=script.log, secrets=tuple(script.report.secrets)
    )


def _guard_settings(trial: Trial[Any], address: str) -> dict[str, str]:
    """The script's process shares its files with workers, so it takes the guard that they can. Ray stays in reach."""
    given = {**os.environ, **trial.resources.env}
    ray_folders = {str(Path(each["RayletSocketName"]).parents[1]) for each in ray.nodes()}
    return {
        CHOICE: given.get(CHOICE) or "landlock",
        WRITABLE: ":".join([given.get(WRITABLE, ""), *ray_folders]),
        REACHABLE: f"{given.get(REACHABLE, '')},{address}",
    }


def _token() -> dict[str, str]:
    """The script gets the user's HOME back, and a private Ray keeps its token in another."""
    path = Path.home() / ".ray" / "auth_token"
    return {"RAY_AUTH_TOKEN_PATH": str(path)} if path.exists() and "RAY_AUTH_TOKEN_PATH" not in os.environ else {}


def _clean_up(job_id: str | None) -> None:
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
