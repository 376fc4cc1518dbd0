"""A check-up of the cluster: what each node has, what differs, what works, and how fast the links are."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from orchestrator.accelerators import ACCELERATOR
from orchestrator.backends import BACKENDS
from orchestrator.executors import Executor
from orchestrator.frameworks import FRAMEWORKS
from orchestrator.measure.tasks import CheckTask
from orchestrator.results.schema import FORMAT_VERSION
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.links import TIMEOUT_S, measure_link
from orchestrator.runner.progress import Progress
from orchestrator.runner.resuming import environment
from orchestrator.runner.self_test import SelfTestAnswer, self_test
from orchestrator.spec.note import Note
from orchestrator.spec.placement import ClusterNode, simulated_gpu_of
from orchestrator.spec.point import Point
from orchestrator.spec.result import LinkRow
from orchestrator.sweep.model import Sweep


@dataclass(frozen=True)
class CheckUp:
    """What `doctor` found. The fields are those of its JSON."""

    ok: bool
    """False if a GPU or an all-reduce does not work, or an answer of the self-test is wrong."""
    nodes: list[dict[str, Any]]
    """As in `environment.json`."""
    links: list[LinkRow]
    warnings: list[Note | str]
    """What failed comes first."""
    self_test: list[SelfTestAnswer] | None = None

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self), "links": [row._asdict() for row in self.links]}


def check_up(executor: Executor, progress: Progress, with_self_test: bool = False) -> CheckUp:
    """Describe the nodes, train a few steps on their GPUs, time their links and, if asked, run the self-test."""
    sweep = Sweep(workload="mlp", explain=False, timeout=TIMEOUT_S)
    dispatcher = Dispatcher(sweep, executor, progress)
    doctor = _Doctor(dispatcher)
    probes = doctor.working_probes()
    links = [row for point in probes[1:] for row in doctor.links_of(point)]
    answers: list[SelfTestAnswer] | None = None
    if with_self_test:
        answers = doctor.self_test(executor, progress, probes) if probes else []
    nodes = environment(sweep, dispatcher.nodes)["nodes"]
    return CheckUp(not doctor.failures, nodes, links, [*doctor.failures, *doctor.warnings], answers)


class _Doctor:
    """Runs the checks, and collects what fails and what only deserves a warning."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.failures = list(_unreadable(dispatcher.nodes))
        self.warnings = [*_gpu_warnings(dispatcher.nodes), *_mismatches(dispatcher.nodes)]
        gpu_type = simulated_gpu_of(dispatcher.nodes)
        if gpu_type:
            self.warnings.append(Note("trial.simulated", gpu_type=gpu_type))

    def working_probes(self) -> list[Point]:
        """Return the points to test, one worker first, under the first framework that can train here, if any."""
        with_gpus = [node for node in self._dispatcher.nodes if node.gpus and node.hardware.gpus]
        nodes = with_gpus or self._dispatcher.nodes
        backends = [
            framework.default_backend
            for framework in FRAMEWORKS.values()
            if all(node.hardware.versions[framework.name] for node in nodes)
        ]
        if not backends:
            self.failures.append(Note("doctor.no_framework"))
            return []
        if with_gpus:
            return self._first_that_trains([_probes(nodes, backend, gpu=True) for backend in backends])
        probes = _probes(nodes, backends[0], gpu=False)
        self._dispatcher.use_for(probes)
        return probes

    def links_of(self, point: Point) -> list[LinkRow]:
        """Time all-reduces at a point and return their rows. Record any failure or warning."""
        result = measure_link(self._dispatcher, point)
        self.warnings += [warning for warning in dict.fromkeys(result.warnings) if warning not in self.warnings]
        if result.error:
            why = Note("doctor.all_reduce_failed", workers=point.workers, nodes=point.nodes, error=result.error)
            if result.status == "skipped":
                self.warnings.append(why)
            else:
                self.failures.append(why)
        return result.links

    def self_test(self, executor: Executor, progress: Progress, probes: list[Point]) -> list[SelfTestAnswer]:
        """Run the self-test on the first two of `probes`, record what went wrong, and return its answers."""
        several = probes[1] if len(probes) > 1 else probes[0]
        answers, remarks = self_test(executor, progress, probes[0], several)
        self.warnings += remarks
        wrong = tuple(answer.name for answer in answers if not answer.ok)
        if wrong:
            self.failures.append(Note("doctor.wrong_answers", names=wrong))
        if not answers:
            self.failures.append(Note("doctor.no_answers"))
        return answers

    def _first_that_trains(self, by_framework: list[list[Point]]) -> list[Point]:
        """Train under each framework on one GPU and on all. Return the points of the first that works on one."""
        self._dispatcher.use_for([point for probes in by_framework for point in probes])
        working, unable = [], []
        for probes in by_framework:
            why = _cannot_train(self._dispatcher, probes[0])
            if why:
                unable.append(why)
                continue
            working.append(probes)
            why = _cannot_train(self._dispatcher, probes[-1]) if len(probes) > 1 else None
            if why:
                self.failures.append(why)
        if not working:
            self.failures += unable
            return []
        # A framework that was installed for CPUs alone is no fault of GPUs which the other can use.
        self.warnings += unable
        return working[0]


def _probes(nodes: list[ClusterNode], backend: str, gpu: bool) -> list[Point]:
    """Return the points to test: one worker, several in one node, two nodes, every node, and every GPU."""
    placements = [
        (1, 1),
        (max(node.gpus for node in nodes) if gpu else 2, 1),
        (min(2, len(nodes)), min(2, len(nodes))),
        (len(nodes), len(nodes)),
    ]
    if gpu:
        placements.append((sum(node.gpus for node in nodes), len(nodes)))
    device: Literal["cpu", "gpu"] = "gpu" if gpu else "cpu"
    common: dict[str, Any] = {"model_size": 64, "cpus_per_worker": 0.5, "gpu_type": simulated_gpu_of(nodes)}
    return [
        Point("mlp", backend, device, "weak", workers, count, 8, 8 * workers, **common)
        for workers, count in dict.fromkeys(placements)
    ]


def _cannot_train(dispatcher: Dispatcher, point: Point) -> Note | None:
    """Train three steps, and return why that failed, or None. Replicas that end up differing are a failure."""
    error = dispatcher.run(point, CheckTask(steps=3)).error
    if not error:
        return None
    framework = BACKENDS[point.backend].framework
    return Note("doctor.cannot_train", framework=framework, workers=point.workers, nodes=point.nodes, error=error)


def _unreadable(nodes: list[ClusterNode]) -> Iterator[Note]:
    """Yield a note for each node whose GPUs cannot be queried, or are fewer than Ray declares."""
    for node in nodes:
        present = len(node.hardware.gpus)
        if node.hardware.gpu_error:
            yield Note("doctor.gpus_unreadable", address=node.address, error=node.hardware.gpu_error)
        elif node.gpus > present:
            yield Note("doctor.gpus_missing", address=node.address, declared=node.gpus, present=present)


def _gpu_warnings(nodes: list[ClusterNode]) -> Iterator[Note]:
    """Yield warnings about GPUs that Ray does not offer, or that lack peer access."""
    for node in nodes:
        machine = node.hardware
        if machine.gpus and not node.gpus:
            variable = ACCELERATOR.visibility_variable
            yield Note("doctor.gpus_not_offered", address=node.address, gpus=len(machine.gpus), variable=variable)
        if any("N" in row for row in machine.peer_to_peer):
            yield Note("doctor.no_peer_access", address=node.address)


def _mismatches(nodes: list[ClusterNode]) -> Iterator[Note]:
    """Yield a warning for each trait in which the nodes differ: a package's version, the GPU, or its driver."""
    traits: dict[str, dict[str | None, list[str]]] = {}
    for node in nodes:
        machine = node.hardware
        node_traits = {package: version or None for package, version in machine.versions.items()}
        if machine.gpus:
            node_traits |= {"gpu": " + ".join(sorted(set(machine.gpus))), "gpu_driver": str(machine.gpu_driver)}
        for trait, value in node_traits.items():
            traits.setdefault(trait, {}).setdefault(value, []).append(node.address)
    for trait, by_value in traits.items():
        if len(by_value) > 1:
            groups = tuple((value, tuple(addresses)) for value, addresses in by_value.items())
            yield Note("doctor.nodes_differ", trait=trait, groups=groups)
