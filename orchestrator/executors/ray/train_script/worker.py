"""In a worker of a script's own Ray Train trainer: the probe goes around the script's training function."""

import os
import secrets
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import ray
import ray.train
from ray import cloudpickle
from ray.train.collective import broadcast_from_rank_zero

from orchestrator.executors.ray import private
from orchestrator.executors.ray.train_script import guarding
from orchestrator.measure.peers import Peers
from orchestrator.measure.tasks import TrainingTask
from orchestrator.node import nccl
from orchestrator.node.hardware import interface_of
from orchestrator.node.node import free_ports
from orchestrator.probe import ending
from orchestrator.probe import script as scripts
from orchestrator.probe.steps import Probe
from orchestrator.secrets import found_in
from orchestrator.spec.launch import Launch
from orchestrator.spec.note import Note
from orchestrator.spec.report import Report
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.trial import OWN_GPUS, Process, Trial

SLOW_REPORT_S = 0.25


@dataclass(frozen=True)
class Order:
    """The trial, cluster address and folders that a Ray Train script's process and its workers are given."""

    trial: Trial[Any]
    launch: Launch
    address: str
    runtime_env: dict[str, Any]
    findings_path: Path
    node_id: str
    """The node of the script's own process."""
    other_nodes: dict[str, guarding.Folders]


@dataclass
class Findings:
    """The Ray job id and the workers' reports by rank, which the script's process saves as they come in."""

    job_id: str | None = None
    reports: dict[int, tuple[Process, Report]] = field(default_factory=dict)


class _Courier(Reporter):
    """A reporter that sends a worker's report to the script's process, with its exit code once it has one."""

    def __init__(self, folder: Path, process: Process, queue: Any) -> None:
        super().__init__(folder, process.trial.task.new_report())
        self._process = process
        self._queue = queue

    def save(self, code: int | None = None) -> None:
        self.report.secrets = found_in(os.environ)
        self._queue.put((self._process, self.report, code))

    def leave(self, code: int) -> NoReturn:
        """Report the end, and block until the script's job ends. Train would take an exit for a crash."""
        self.save(code)
        while True:
            threading.Event().wait()


def name_interface() -> None:
    """Set gloo's and NCCL's network interface to the one with this node's address, unless it is set already.

    They would otherwise go by the host's name, which may resolve to loopback.
    """
    name = interface_of(ray.util.get_node_ip_address())
    if name:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        if "NCCL_SOCKET_IFNAME" not in nccl.settings(os.environ):
            os.environ["NCCL_SOCKET_IFNAME"] = f"={name}"


def train(order: Order, queue: Any, function: bytes) -> None:
    """Run the script's pickled training function in this worker, under the probe."""
    worker = guarding.this_worker
    assert worker, "Ray did not run the job's setup hook, so this worker is not guarded."
    os.environ[OWN_GPUS] = ",".join(map(str, ray.get_gpu_ids()))
    process = _process(order)
    peers = Peers(process)
    os.environ.update(nccl.environment(process, worker.folders.trial))
    courier = _Courier(worker.folders.trial, process, queue)
    courier.guarded = worker.guarded
    scripts.enter_script(process, courier.report, worker.guarded)

    def end(error: BaseException | None) -> NoReturn:
        error = error or scripts.conclude(probe)
        if error:
            scripts.fail(order.trial, courier, error)
        courier.leave(1 if error else 0)

    try:
        task = order.trial.task
        assert isinstance(task, TrainingTask)
        instrument = task.instrument(process, courier, Path.cwd(), Path.cwd())
        probe = scripts.attach(process, peers, courier, instrument, courier.leave)
        probe.note(Note("probe.own_ray_trainer"))
        _watch_reports(probe)
        ending.watch(probe, end)
        cloudpickle.loads(function)()
    except BaseException as error:
        end(error)
    end(None)


def _process(order: Order) -> Process:
    """Describe this worker as a process of the trial. Rank 0 tells the others where the peers meet."""
    context = ray.train.get_context()
    address = ray.util.get_node_ip_address()
    rank = context.get_world_rank()
    host, port, key = broadcast_from_rank_zero((address, free_ports(1)[0], secrets.token_bytes(16)))
    return Process(
        order.trial,
        f"rank {rank}",
        address,
        {},
        order.launch,
        rank=rank,
        world_size=context.get_world_size(),
        local_rank=context.get_local_rank(),
        nodes=len(order.trial.resources.placement.shares),
        peers_address=(host, port),
        peers_key=key,
    )


def _watch_reports(probe: Probe) -> None:
    """Make `ray.train.report` drop checkpoints, and warn if it holds up training."""

    def report(original: Any, metrics: Any, **_: Any) -> None:
        # It is a barrier, so windows without sync skip it. A checkpoint would need storage that all nodes share.
        if not probe.window.exchange:
            return
        began = time.perf_counter()
        original(metrics)
        if time.perf_counter() - began > SLOW_REPORT_S and probe.report.status is None:
            probe.warn(Note("probe.slow_reports"))

    private.around_reports(report)
