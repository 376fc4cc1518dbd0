"""What Ray knows of the cluster's nodes. Called in the driver."""

from collections.abc import Mapping, Sequence

import ray
from ray.autoscaler.sdk import request_resources

from orchestrator.errors import OrchestratorError
from orchestrator.measure.hardware import Hardware, describe
from orchestrator.sweep.placement import ClusterNode

MOST_NODES_OF_A_KIND = 1024
SURVEY_S = 120
_KIND = "accelerator_type:"


def present() -> list[ClusterNode]:
    alive = [node for node in ray.nodes() if node["Alive"]]
    return [_node(node["NodeID"], node["NodeManagerAddress"], node["Resources"]) for node in alive]


def possible() -> list[ClusterNode]:
    """The nodes that an autoscaler may run, present ones included. Empty on a cluster of fixed size."""
    config = ray._private.state.state.get_cluster_config()
    return [
        _node(f"{group.name}-{number}", group.name, group.resources)
        for group in (config.node_group_configs if config else ())
        for number in range(group.max_count if 0 <= group.max_count < MOST_NODES_OF_A_KIND else MOST_NODES_OF_A_KIND)
    ]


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
    asked = {n: task.options(label_selector={"ray.io/node-id": n.id}).remote() for n in nodes if n.id != home}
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


def _node(node_id: str, address: str, resources: Mapping[str, float]) -> ClusterNode:
    kind = next((name.removeprefix(_KIND) for name in resources if name.startswith(_KIND)), None)
    return ClusterNode(node_id, address, resources.get("CPU", 0), int(resources.get("GPU", 0)), kind)
