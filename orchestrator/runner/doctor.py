"""A check-up of the cluster: what each node has, what differs, what works, and how fast the links are."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from orchestrator.analysis.words import counted, placed
from orchestrator.backends import BACKENDS
from orchestrator.executors import Executor
from orchestrator.measure.tasks import CheckTask
from orchestrator.results.schema import FORMAT_VERSION
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.links import TIMEOUT_S, WITH_ALL_REDUCE, measure_link
from orchestrator.runner.progress import Progress
from orchestrator.runner.resuming import environment
from orchestrator.runner.self_test import Answer, self_test
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.spec.result import LinkRow
from orchestrator.sweep.model import Sweep


@dataclass(frozen=True)
class CheckUp:
    ok: bool
    """False if a GPU or an all-reduce does not work, or an answer of the self-test is wrong."""
    nodes: list[dict[str, Any]]
    """As in `environment.json`."""
    links: list[LinkRow]
    warnings: list[str]
    """What failed comes first."""
    self_test: list[Answer] | None = None

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self), "links": [row._asdict() for row in self.links]}


def check_up(executor: Executor, progress: Progress, with_self_test: bool = False) -> CheckUp:
    sweep = Sweep(workload="mlp", explain=False, timeout=TIMEOUT_S)
    dispatcher = Dispatcher(sweep, executor, progress)
    failures, warnings, links = list(_unreadable(dispatcher.nodes)), _mismatches(dispatcher.nodes), []
    nodes = [node for node in dispatcher.nodes if node.gpus and node.hardware.gpus] or dispatcher.nodes
    gpu = bool(nodes[0].gpus and nodes[0].hardware.gpus)
    backends = [b for f, b in WITH_ALL_REDUCE.items() if all(node.hardware.versions[f] for node in nodes)]
    if not backends:
        failures.append("Nothing could be tried: neither PyTorch nor TensorFlow is installed on every node.")
    probes = {backend: _probes(nodes, backend, gpu) for backend in backends[: None if gpu else 1]}
    dispatcher.use_for([point for points in probes.values() for point in points])
    working, unable = [], []
    for one, *several in probes.values():
        if gpu and (why := _cannot_train(dispatcher, one)):
            unable.append(why)
            continue
        working.append((one, several[0] if several else one))
        if gpu and several and (why := _cannot_train(dispatcher, several[-1])):
            failures.append(why)
    # A framework that was installed for CPUs alone is no fault of GPUs which the other can use.
    (warnings if working else failures).extend(unable)
    for point in probes[working[0][0].backend][1:] if working else ():
        result = measure_link(dispatcher, point)
        links += result.links
        warnings += [each for each in dict.fromkeys(result.warnings) if each not in warnings]
        if result.error:
            why = f"The all-reduce of {placed(point.workers, point.nodes)} failed: {result.error}"
            (warnings if result.status == "skipped" else failures).append(why)
    answers: list[Answer] | None = [] if with_self_test else None
    if with_self_test and working:
        answers, remarks = self_test(executor, progress, *working[0])
        warnings += remarks
        if wrong := [answer.name for answer in answers if not answer.ok]:
            failures.append(f"The self-test got {counted(len(wrong), 'wrong answer')}: {'; '.join(wrong)}.")
        if not answers:
            failures.append("No trial of the self-test could run.")
    return CheckUp(not failures, environment(sweep, dispatcher.nodes)["nodes"], links, failures + warnings, answers)


def _probes(nodes: list[ClusterNode], backend: str, gpu: bool) -> list[Point]:
    """One worker, then several: inside the largest node, between two nodes, one on each node, and on every GPU."""
    placements = [
        (1, 1),
        (max(node.gpus for node in nodes) if gpu else 2, 1),
        (min(2, len(nodes)),) * 2,
        (len(nodes),) * 2,
    ]
    placements += [(sum(node.gpus for node in nodes), len(nodes))] * gpu
    device: Literal["cpu", "gpu"] = "gpu" if gpu else "cpu"
    return [
        Point("mlp", backend, device, "weak", workers, count, 8, 8 * workers, model_size=64, cpus_per_worker=0.5)
        for workers, count in dict.fromkeys(placements)
    ]


def _cannot_train(dispatcher: Dispatcher, point: Point) -> str | None:
    """A trial also fails if its replicas end with different weights, as after an all-reduce that adds wrongly."""
    error = dispatcher.run(point, CheckTask(steps=3)).error
    where = placed(point.workers, point.nodes, "GPU")
    return error and f"{BACKENDS[point.backend].framework} cannot train on {where}: {error}"


def _unreadable(nodes: list[ClusterNode]) -> Iterator[str]:
    for node in nodes:
        if node.hardware.gpu_error:
            yield f"The GPUs of {node.address} cannot be read: {node.hardware.gpu_error}. Check `nvidia-smi` there."
        elif node.gpus > len(node.hardware.gpus):
            yield f"Ray declares {node.gpus} GPUs on {node.address}, and it has {len(node.hardware.gpus)}."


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
        if machine.gpus and not node.gpus:
            warnings.append(
                f"{node.address} has {counted(len(machine.gpus), 'GPU')} and offers none, so none was tried. "
                "See CUDA_VISIBLE_DEVICES, and Ray's --num-gpus."
            )
        if any("N" in row for row in machine.peer_to_peer):
            warnings.append(f"Some GPUs on {node.address} cannot reach each other, so their traffic crosses the host.")
    return warnings + [f"{name} differs: {_listed(values)}." for name, values in traits.items() if len(values) > 1]


def _listed(values: dict[str, list[str]]) -> str:
    return "; ".join(f"{value} on {', '.join(addresses)}" for value, addresses in values.items())
