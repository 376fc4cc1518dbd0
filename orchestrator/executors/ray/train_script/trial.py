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
from orchestrator.spec.host import Host
from orchestrator.spec.launch import Launch
from orchestrator.spec.report import Status
from orchestrator.trial.trial import Outcome, R_co, Trial

INHERITED = ("working_dir", "py_modules", "pip", "uv", "conda", "py_executable", "env_vars")
CLEAN_UP_S = 15


def run(trial: Trial[R_co], code: Code, cache_layer: Path, keepers: Mapping[str, Any]) -> R_co:
    """Run the script as one process, let its trainer's workers do the trial's task, and return their result.

    Call it on the node that holds `code.folder`, from a process that is connected to Ray. `keepers` has a
    `guarding.Keeper` for each of the cluster's other nodes.
    """
    context = ray.get_runtime_context()
    trial = trial.with_resources(env=trial.resources.env | _guard_settings(trial, context.gcs_address))
    with contextlib.closing(Node(ray.util.get_node_ip_address(), code.folder, cache_layer)) as node:
        node.allocate(trial, 1, (), alone=True)  # This follows the launch line, for `launch_of`.
        other_hosts = ray.get([keeper.host.remote() for keeper in keepers.values()])
        hosts = (this_host(with_ray=True), *other_hosts)
        order = Order(
            trial,
            launch=node.launch_of(trial) or Launch(),
            address=context.gcs_address,
            runtime_env={name: value for name, value in context.runtime_env.items() if name in INHERITED},
            findings_path=node.trials / "findings.pickle",
            node_id=code.home_node_id,
            other_nodes={node_id: ray.get(keeper.begin.remote(hosts)) for node_id, keeper in keepers.items()},
        )
        script = _run_script(node, order, hosts)
        findings = _read_findings(order.findings_path)
        _clean_up(findings.job_id)
        workers = [Outcome(process, report, "") for process, report in findings.reports.values()]
        _end_guards(node, keepers, script, workers)
    return _result(trial, script, workers)


def _run_script(node: Node, order: Order, hosts: tuple[Host, ...]) -> Outcome:
    """Run the script's own process, as a trial of one worker with no GPU."""
    resources = order.trial.resources
    resources = replace(resources, workers=1, device="cpu", env=resources.env | _token())
    script_trial = Trial(order.trial.target, resources, OwnTrainerTask(order))
    [[process]] = lay_out(script_trial, [node.allocate(script_trial, 1, (), alone=True)])
    [outcome] = node.run([replace(process, hosts=hosts)])
    return outcome


def _read_findings(path: Path) -> Findings:
    findings: Findings = pickle.loads(path.read_bytes()) if path.exists() else Findings()
    return findings


def _end_guards(node: Node, keepers: Mapping[str, Any], script: Outcome, workers: list[Outcome]) -> None:
    """Stop guarding on every node, and add to the reports what the guards stopped or held back."""
    reports = [worker.report for worker in workers]
    training_since = reports[0].first_step_ended_at if reports else None
    node.guard.end(training_since)
    add_findings(reports, node.guard.stopped(), node.guard.held())
    for stopped, held in ray.get([keeper.end.remote(training_since) for keeper in keepers.values()]):
        add_findings([script.report, *reports], stopped, held)


def _result(trial: Trial[R_co], script: Outcome, workers: list[Outcome]) -> R_co:
    """Return the workers' combined result if all succeeded or any failed, and otherwise the script process's error."""
    statuses = [worker.report.status for worker in workers]
    all_succeeded = statuses.count("ok") == trial.resources.workers
    one_failed = any(status not in ("ok", None) for status in statuses)
    if not (all_succeeded or one_failed):
        status: Status = script.report.status or "failed"
        return trial.task.result_type(status, script.report.error, log=script.log, secrets=tuple(script.report.secrets))
    result = combine(trial, workers)
    return replace(
        result,
        log=script.log,
        read=result.read | script.report.read,
        secrets=(*result.secrets, *script.report.secrets),
    )


def _guard_settings(trial: Trial[Any], address: str) -> dict[str, str]:
    """Return guard variables that allow writes to Ray's folders and connections to `address`, under Landlock.

    The script's process shares its files with workers, so it takes the one guard that they can have.
    """
    given = {**os.environ, **trial.resources.env}
    ray_folders = {str(Path(node["RayletSocketName"]).parents[1]) for node in ray.nodes()}
    return {
        CHOICE: given.get(CHOICE) or "landlock",
        WRITABLE: ":".join([given.get(WRITABLE, ""), *ray_folders]),
        REACHABLE: f"{given.get(REACHABLE, '')},{address}",
    }


def _token() -> dict[str, str]:
    """Return the variable that points at a private Ray's token, which the script would not find in the user's HOME."""
    path = Path.home() / ".ray" / "auth_token"
    return {"RAY_AUTH_TOKEN_PATH": str(path)} if path.exists() and "RAY_AUTH_TOKEN_PATH" not in os.environ else {}


def _clean_up(job_id: str | None) -> None:
    """Remove the job's placement groups, so that the next trial does not start beside what is left of this one."""
    deadline = time.monotonic() + CLEAN_UP_S
    while job_id and time.monotonic() < deadline:
        groups = ray.util.placement_group_table().items()
        left = [name for name, group in groups if name.endswith(job_id) and group["state"] != "REMOVED"]
        if not left:
            break
        for name in left:
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))
        time.sleep(0.1)
