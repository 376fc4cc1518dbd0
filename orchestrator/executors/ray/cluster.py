"""What Ray knows of the cluster's nodes. Called in the driver."""

from collections.abc import Mapping, Sequence

import ray
from ray.autoscaler.sdk import request_resources
from ray.autoscaler.v2.sdk import get_cluster_status

from orchestrator.errors import OrchestratorError
from orchestrator.executors import Lost, classified
from orchestrator.executors.ray import private
from orchestrator.executors.ray.address import NODE_ID
from orchestrator.node.hardware import describe_with
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.placement import ClusterNode

SURVEY_S = 120
_ACCELERATOR_PREFIX = "accelerator_type:"


def present() -> list[ClusterNode]:
    """List the cluster's living nodes, without their hardware."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    return [_node(node["NodeID"], node["NodeManagerAddress"], node["Resources"]) for node in alive]


def autoscales() -> bool:
    """Return whether the cluster has an autoscaler.

    Ray's VM launcher and KubeRay give each node an instance id. Nodes that were started by hand have none.
    """
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    return any(node.instance_id for node in status.active_nodes + status.idle_nodes)


def launching() -> bool:
    """Return whether the autoscaler is starting a node."""
    status = get_cluster_status(ray.get_runtime_context().gcs_address)
    return bool(status.pending_launches or status.pending_nodes)


def demand(wanted: Sequence[ClusterNode]) -> None:
    """Ask the autoscaler for whole nodes like these. An empty list withdraws the request."""
    bundles = []
    for node in wanted:
        bundle = {}
        if node.cpus:
            bundle["CPU"] = int(node.cpus)
        if node.gpus:
            bundle["GPU"] = node.gpus
        if node.accelerator_type:
            bundle[_ACCELERATOR_PREFIX + node.accelerator_type] = 1
        bundles.append(bundle)
    request_resources(bundles=bundles)


def survey(nodes: Sequence[ClusterNode]) -> dict[str, Hardware]:
    """Ask each node for its hardware, and return that by node id."""
    task = ray.remote(num_cpus=0, max_retries=0)(_describe_node)
    asked = {node: task.options(label_selector={NODE_ID: node.id}).remote() for node in nodes}
    hardware = {}
    for node, answer in asked.items():
        try:
            hardware[node.id] = ray.get(answer, timeout=SURVEY_S)
        except ray.exceptions.RayError as error:
            raise OrchestratorError(
                f"Node {node.address} cannot run this package: {str(error).strip().splitlines()[-1]}\n"
                "Install it on every node, or send the sweep with `orchestrator submit`."
            ) from None
    return hardware


def _describe_node() -> Hardware:
    return describe_with(private.gpus_of_this_node())


def blamed(error: BaseException) -> Exception:
    """Return the exception to raise for one that came from Ray: `Lost` if it is Ray's own error.

    Ray also wraps the errors of tasks and workers. Those are ours or the user's, and are classified as such.
    """
    causes = list(getattr(error, "worker_failures", {}).values())
    if isinstance(error, ray.exceptions.RayTaskError):
        causes.insert(0, error.cause)
    for cause in causes:
        blame = blamed(cause)
        if not isinstance(blame, Lost):
            return blame
    if isinstance(error, ray.exceptions.RayTaskError) or type(error).__module__.startswith("ray."):
        return Lost(str(error))
    return classified(error)


def _node(node_id: str, address: str, resources: Mapping[str, float]) -> ClusterNode:
    kind = next(
        (name.removeprefix(_ACCELERATOR_PREFIX) for name in resources if name.startswith(_ACCELERATOR_PREFIX)), None
    )
    return ClusterNode(node_id, address, resources.get("CPU", 0), int(resources.get("GPU", 0)), kind)
