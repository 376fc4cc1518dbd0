"""The Ray driver: a process of its own, which answers the calls of `executor.RayExecutor`.

Ray reads its settings from the environment when imported, logs from C++ to standard error, and ends the process when
it loses its head. Here none of that touches the user's terminal or notebook, and however the sweep's process ends,
this one sees its pipe close and gives everything back.
"""

import contextlib
import gc
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import ray

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.executors import Busy, Lost
from orchestrator.executors.ray import cluster, private
from orchestrator.executors.ray.code import Code, pack
from orchestrator.node import scratch as scratches
from orchestrator.node.hardware import describe, usable_cpus
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.placement import ClusterNode
from orchestrator.sweep.placement import reservation
from orchestrator.threads import in_background
from orchestrator.trial.trial import R_co, Trial

if TYPE_CHECKING:
    from orchestrator.executors.ray.experiment import Experiment
    from orchestrator.executors.ray.worker_group import WorkerGroup

T = TypeVar("T")


class Driver:
    """Holds the connection to Ray, the Tune experiment and the standing worker group."""

    present = staticmethod(cluster.present)
    autoscales = staticmethod(cluster.autoscales)
    launching = staticmethod(cluster.launching)

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._private = False
        self._demanded = False
        self._group: WorkerGroup | None = None
        self._experiment: Experiment | None = None
        self._code: Any = None
        self._keepers: dict[str, Any] = {}
        self._trials: Sequence[Trial[Any]] = ()

    def connect(self, address: str | None) -> None:
        """Join the cluster at this address, or with None start a private Ray."""
        self._private = address is None
        # Tune is slow to import, so that is done while Ray's daemons start.
        loading = in_background(lambda: __import__("orchestrator.executors.ray.experiment"))
        if self._private:
            private.without_monitors()
            ray.init(
                "local",
                num_cpus=usable_cpus(),  # Ray would count the whole machine, even in a Slurm job that has part of it.
                include_dashboard=False,
                log_to_driver=False,
                _temp_dir=str(self._scratch),
            )
        else:
            ray.init(address, log_to_driver=False)
        loading.result()
        if self._private:
            private.without_runtime_envs()
        private.without_tunes_polling()

    def survey(self, nodes: Sequence[ClusterNode]) -> dict[str, Hardware]:
        """Return each node's hardware, by node id."""
        if self._private:  # Its one node was started with this process's variables and limits.
            return {node.id: describe() for node in nodes}
        return cluster.survey(nodes)

    def demand(self, wanted: Sequence[ClusterNode]) -> None:
        self._demanded = True
        cluster.demand(wanted)

    def prepare(self, trials: Sequence[Trial[Any]], files: Sequence[Path], wait_s: float) -> None:
        """Pack the user's files, reserve what the trials need, and start Tune. Raise Busy after `wait_s` of waiting."""
        home = ray.get_runtime_context().get_node_id()
        used_nodes: set[str] = set()
        for trial in trials:
            used_nodes.update(share.node.id for share in trial.resources.placement.shares)
        archive = pack(files) if files and used_nodes != {home} else None
        self._code = ray.put(Code(Path(trials[0].target.folder), home, bool(files), archive))
        self._trials = trials
        experiment = self._tune()
        self._stand_by(wait_s)
        self._await(experiment.started)

    def run(self, trial: Trial[R_co]) -> R_co:
        """Run one trial as a Tune trial, on the worker group or on the script's own trainer. Return its result."""
        if trial.target.starts_own_workers:
            self._release()  # A script's own trainer would wait for ever for what a standing group holds.
            measure = partial(_on_own_trainer, trial, self._code, self._scratch / "caches", self._keep_other_nodes())
        else:
            group = self._group or self._stand_by(None)
            measure = partial(_on_group, group.coordinator, trial)
        future: Future[R_co] = self._tune().submit(tune_config(trial), measure)
        return self._await(future)

    def _keep_other_nodes(self) -> dict[str, Any]:
        """Start a `Keeper` actor on each other node that lacks one, and return them all by node id.

        A script's own Ray job can start work on any node.
        """
        from orchestrator.executors.ray.train_script.guarding import keeper_on

        others = {node["NodeID"] for node in ray.nodes() if node["Alive"]} - {ray.get_runtime_context().get_node_id()}
        self._keepers = {node_id: self._keepers.get(node_id) or keeper_on(node_id, self._code) for node_id in others}
        return self._keepers

    def _close_keepers(self) -> None:
        ray.get([keeper.close.remote() for keeper in self._keepers.values()])

    def _stand_by(self, wait_s: float | None) -> "WorkerGroup":
        """Return a prepared worker group for the current trials, starting a new one if needed.

        It reserves all or nothing, so two sweeps cannot each hold half of what the other needs.
        """
        from orchestrator.executors.ray.worker_group import WorkerGroup

        wanted = reservation([trial.resources.placement for trial in self._trials])
        if self._group and (self._group.reservation != wanted or self._group.ended.done()):
            self._release()
        if not self._group:
            self._group = WorkerGroup(wanted, self._scratch, self._private)
        group = self._group
        self._await(group.complete, wait_s)
        self._await(group.coordinator.prepare.remote(self._code, self._trials).future())
        return group

    def _tune(self) -> "Experiment":
        """Return the Tune experiment, which is started on first use."""
        from orchestrator.executors.ray.experiment import Experiment

        self._experiment = self._experiment or Experiment(self._scratch)
        return self._experiment

    def _await(self, future: "Future[T]", wait_s: float | None = None) -> T:
        """Wait for the future's result. Raise if the worker group or Tune ends first, or Busy after `wait_s`."""
        others: list[Future[Any]] = [part.ended for part in (self._group, self._experiment) if part]
        deadline = time.monotonic() + (wait_s or float("inf"))
        while not wait([future, *others], 1, FIRST_COMPLETED).done:
            # Train waits for ever for a node that has died.
            if self._has_lost_a_node():
                self._release()
                raise Lost("a node left the cluster")
            if time.monotonic() > deadline:
                raise Busy
        if future.done() and not future.exception():
            return future.result()
        first_done = next(candidate for candidate in (future, *others) if candidate.done())
        error = first_done.exception()
        if self._experiment and self._experiment.ended.done():
            self._experiment = None
        self._release()
        raise cluster.blamed(error) if error else Lost("the worker group ended")

    def _has_lost_a_node(self) -> bool:
        if not self._group:
            return False
        alive = {node.id for node in cluster.present()}
        return not alive.issuperset(self._group.reservation.workers)

    def _withdraw_demand(self) -> None:
        if self._demanded:  # It would outlive this job, and keep rented nodes up.
            cluster.demand([])

    def _release(self) -> None:
        """Close the worker group, if there is one, which frees what it reserved."""
        group = self._group
        self._group = None
        if group:
            group.close()

    def leave(self) -> NoReturn:
        """Release the sweep's actors and resources on the cluster, and exit this process.

        A private Ray is simply ended with its scratch: its own shutdown takes seconds, and leaves agents behind.
        """
        if not self._private and ray.is_initialized():
            steps = ((self._release, 8), (self._close_keepers, 3), (self._withdraw_demand, 3), (ray.shutdown, 5))
            for step, limit_s in steps:
                with contextlib.suppress(Exception):
                    in_background(step).result(limit_s)
        scratches.remove(self._scratch)
        scratches.remove_abandoned()
        os._exit(0)


def tune_config(trial: Trial[Any]) -> dict[str, Any]:
    """Return the settings that Ray Tune shows for a trial."""
    settings = vars(trial.target) | vars(trial.resources)
    return {name: settings.get(name) for name in ("backend", "workers", "batch_per_worker", "model_size")}


def _on_group(coordinator: Any, trial: Trial[R_co]) -> R_co:
    result: R_co = ray.get(coordinator.measure.remote(trial))
    return result


def _on_own_trainer(trial: Trial[R_co], code: Any, cache_layer: Path, keepers: dict[str, Any]) -> R_co:
    from orchestrator.executors.ray.train_script.trial import run

    return run(trial, ray.get(code), cache_layer, keepers)


def serve(descriptor: int, scratch: str) -> None:
    """Answer calls to a `Driver` until the caller closes the connection, and then leave.

    Calls are answered in another thread, so that this one notices at once when the caller has gone.
    """
    gc.set_threshold(100_000)  # Importing Tune and Train makes many objects and little garbage.
    connection = Connection(descriptor)
    driver = Driver(Path(scratch))

    def answer(name: str, arguments: tuple[Any, ...]) -> None:
        try:
            reply = getattr(driver, name)(*arguments)
        except Exception as error:
            reply = cluster.blamed(error)
            if name == "connect" and not isinstance(error, OrchestratorError):
                reply = InputError(f"{type(error).__name__}: {error}")
        with contextlib.suppress(OSError):
            connection.send(reply)

    call_thread = ThreadPoolExecutor(1)  # One lasting thread: Ray's daemons die with the thread that started them.
    with contextlib.suppress(EOFError, OSError):
        while True:
            call_thread.submit(answer, *connection.recv())
    sys.stderr.flush()
    driver.leave()
