"""What Ray knows of the cluster's nodes. Called in the driver."""

from collections.abc import Mapping, Sequence

import ray
from ray.autoscaler.sdk import request_resources
from ray.autoscaler.v2.sdk import get_cluster_status

from orchestrator.errors import OrchestratorError
from orchestrator.executors import Lost, classified
from orchestrator.executors.ray.address import NODE_ID
from orchestrator.node.hardware import describe
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.placement import ClusterNode

SURVEY_S = 120
_KIND = "accelerator_type:"


def present() -> list[ClusterNode]:
    alive = [node for node in ray.nodes() if node["Alive"]]
    return [_node(node["NodeID"], node["NodeManagerAddress"], node["Resources"]) for node in alive]


def autoscales() -> bool:
    """Ray's VM launcher and KubeRay give each node an instance id. Nodes that were started by hand have none."""
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    return any(node.instance_id for node in status.active_nodes + status.idle_nodes)


def launching() -> bool:
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    return bool(status.pending_launches or status.pending_nodes)


def demand(wanted: Sequence[ClusterNode]) -> None:
    """Ask the autoscaler for whole nodes like these. No nodes withdraws the request."""
    request_resources(
        bundles=[
            {name: int(amount) for name, amount in (("CPU", node.cpus), ("GPU", node.gpus)) if amount}
            | ({_KIND + node.accelerator_type: 1} if node.accelerator_type else {})
            for node in wanted
        ]
    )


def survey(nodes: Sequence[ClusterNode]) -> dict[str, Hardware]:
    """By node id."""
    home = ray.get_runtime_context().get_node_id()
    task = ray.remote(num_cpus=0, max_retries=0)(describe)
    asked = {n: task.options(label_selector={NODE_ID: n.id}).remote() for n in nodes if n.id != home}
    found = {node.id: describe() for node in nodes if node.id == home}
    for node, answer in asked.items():
        try:
            found[node.id] = ray.get(answer, timeout=SURVEY_S)
        except ray.exceptions.RayError as error:
            raise OrchestratorError(
                f"Node {node.address} cannot run this package: {str(error).strip().splitlines()[-1]}\n"
                "Install it on every node, or send the sweep with `orchestrator submit`."
            ) from None
    return found


def blamed(error: BaseException) -> Exception:
    """Only an error of Ray's own means that something was lost. One that it merely carried is ours, or the user's."""
    carried = [error.cause] if isinstance(error, ray.exceptions.RayTaskError) else []
    for cause in (*carried, *getattr(error, "worker_failures", {}).values()):
        if not isinstance(found := blamed(cause), Lost):
            return found
    return Lost(str(error)) if carried or type(error).__module__.startswith("ray.") else classified(error)


def _node(node_id: str, address: str, resources: Mapping[str, float]) -> ClusterNode:
    kind = next((name.removeprefix(_KIND) for name in resources if name.startswith(_KIND)), None)
    return ClusterNode(node_id, address, resources.get("CPU", 0), int(resources.get("GPU", 0)), kind)
