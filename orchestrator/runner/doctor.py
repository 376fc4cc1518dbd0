"""A check-up of the cluster: what each node has, what differs between them, and how fast their links are."""

from dataclasses import dataclass
from typing import Any

from orchestrator.executors.ray.executor import Cluster
from orchestrator.node.hardware import Hardware
from orchestrator.runner import resuming as identity
from orchestrator.runner.dispatcher import Stand
from orchestrator.runner.links import WITH_ALL_REDUCE, measure_link
from orchestrator.runner.progress import Progress
from orchestrator.runner.trials import trial_of
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import ClusterNode


@dataclass(frozen=True)
class CheckUp:
    nodes: list[dict[str, Any]]
    """As in `environment.json`."""
    links: list[dict[str, Any]]
    """Rows of the `links` table."""
    warnings: list[str]


def check_up(cluster: Cluster, progress: Progress) -> CheckUp:
    sweep = Sweep(workload="mlp")  # The probe trains nothing.
    stand = Stand(sweep, cluster, progress)
    machines = {node: stand.hardware[node.id] for node in stand.nodes}
    warnings, links = _mismatches(machines), []
    points = _probes(machines)
    stand.use_for(points)
    for point in points:
        rows, error = measure_link(stand, point, trial_of(sweep, point))
        links += rows
        if error:
            warnings.append(f"The all-reduce of {point.workers} workers on {point.nodes} nodes failed: {error}")
    return CheckUp(identity.environment(sweep, stand.nodes, stand.hardware)["nodes"], links, warnings)


def _probes(machines: dict[ClusterNode, Hardware]) -> list[Point]:
    """Inside the largest node, between two nodes, and over all of them."""
    gpu = any(node.gpus and machine.gpus for node, machine in machines.items())
    nodes = [node for node in machines if node.gpus or not gpu]
    backend = next((b for f, b in WITH_ALL_REDUCE.items() if all(machines[node].versions[f] for node in nodes)), None)
    if not backend or not nodes:
        return []
    inside = max(node.gpus for node in nodes) if gpu else 2
    placements = dict.fromkeys([(inside, 1), (min(2, len(nodes)),) * 2, (len(nodes), len(nodes))])
    return [
        Point("mlp", backend, "gpu" if gpu else "cpu", "weak", workers, count, 1, workers, cpus_per_worker=0.5)
        for workers, count in placements
        if workers > 1
    ]


def _mismatches(machines: dict[ClusterNode, Hardware]) -> list[str]:
    traits: dict[str, dict[str, list[str]]] = {}
    warnings = []
    for node, machine in machines.items():
        found = {name: version or "not installed" for name, version in machine.versions.items()}
        if machine.gpus:
            found |= {"The GPU": " + ".join(sorted(set(machine.gpus))), "The GPU driver": str(machine.gpu_driver)}
        for name, value in found.items():
            traits.setdefault(name, {}).setdefault(value, []).append(node.address)
        if node.gpus > len(machine.gpus):
            warnings.append(f"Ray declares {node.gpus} GPUs on {node.address}, and it has {len(machine.gpus)}.")
        if any("N" in row for row in machine.peer_to_peer):
            warnings.append(f"Some GPUs on {node.address} cannot reach each other, so their traffic crosses the host.")
    return warnings + [f"{name} differs: {_listed(values)}." for name, values in traits.items() if len(values) > 1]


def _listed(values: dict[str, list[str]]) -> str:
    return "; ".join(f"{value} on {', '.join(addresses)}" for value, addresses in values.items())
