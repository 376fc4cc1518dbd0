"""A check-up of the cluster: what each node has, what differs between them, and how fast their links are."""

from dataclasses import dataclass
from typing import Any

from orchestrator.executors import Executor
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.links import WITH_ALL_REDUCE, measure_link
from orchestrator.runner.progress import Progress
from orchestrator.runner.resuming import environment
from orchestrator.spec.layout import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.spec.result import LinkRow
from orchestrator.sweep.model import Sweep


@dataclass(frozen=True)
class CheckUp:
    nodes: list[dict[str, Any]]
    """As in `environment.json`."""
    links: list[LinkRow]
    warnings: list[str]


def check_up(executor: Executor, progress: Progress) -> CheckUp:
    sweep = Sweep(workload="mlp")  # The probe trains nothing.
    dispatcher = Dispatcher(sweep, executor, progress)
    warnings, links, points = _mismatches(dispatcher.nodes), [], _probes(dispatcher.nodes)
    dispatcher.use_for(points)
    for point in points:
        result = measure_link(dispatcher, point)
        links += result.links
        if result.error:
            warnings.append(f"The all-reduce of {point.workers} workers on {point.nodes} nodes failed: {result.error}")
    return CheckUp(environment(sweep, dispatcher.nodes)["nodes"], links, warnings)


def _probes(nodes: list[ClusterNode]) -> list[Point]:
    """Inside the largest node, between two nodes, and over all of them."""
    gpu = any(node.gpus and node.hardware.gpus for node in nodes)
    nodes = [node for node in nodes if node.gpus or not gpu]
    backend = next((b for f, b in WITH_ALL_REDUCE.items() if all(node.hardware.versions[f] for node in nodes)), None)
    if not backend or not nodes:
        return []
    inside = max(node.gpus for node in nodes) if gpu else 2
    placements = dict.fromkeys([(inside, 1), (min(2, len(nodes)),) * 2, (len(nodes), len(nodes))])
    return [
        Point("mlp", backend, "gpu" if gpu else "cpu", "weak", workers, count, 1, workers, cpus_per_worker=0.5)
        for workers, count in placements
        if workers > 1
    ]


def _mismatches(nodes: list[ClusterNode]) -> list[str]:
    traits: dict[str, dict[str, list[str]]] = {}
    warnings = []
    for node in nodes:
        machine = node.hardware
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
