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
from orchestrator.spec.placement import ClusterNode
from orchestrator.sweep.placement import reservation
from orchestrator.threads import in_background
from orchestrator.trial.trial import R_co, Trial

if TYPE_CHECKING:
    from orchestrator.executors.ray.experiment import Experiment
    from orchestrator.executors.ray.worker_group import WorkerGroup

T = TypeVar("T")


class Driver:
    present = staticmethod(cluster.present)
    autoscales = staticmethod(cluster.autoscales)
    launching = staticmethod(cluster.launching)
    survey = staticmethod(cluster.survey)

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._private = self._demanded = False
        self._group: WorkerGroup | None = None
        self._experiment: Experiment | None = None
        self._code: Any = None
        self._keepers: dict[str, Any] = {}
        self._trials: Sequence[Trial[Any]] = ()

    def connect(self, address: str | None) -> None:
        self._private = address is None
        loading = in_background(
            lambda: __import__("orchestrator.executors.ray.experiment")
        )  # while Ray's daemons start
        if self._private:
            private.without_monitors()
            ray.init("local", include_dashboard=False, log_to_driver=False, _temp_dir=str(self._scratch))
        else:
            ray.init(address, log_to_driver=False)
        loading.result()
        if self._private:
            private.without_runtime_envs()
        private.without_tunes_polling()

    def demand(self, wanted: Sequence[ClusterNode]) -> None:
        self._demanded = True
        cluster.demand(wanted)

    def prepare(self, trials: Sequence[Trial[Any]], files: Sequence[Path], wait_s: float) -> None:
        home = ray.get_runtime_context().get_node_id()
        away = files and {share.node.id for trial in trials for share in trial.resources.placement.shares} != {home}
        self._code = ray.put(Code(Path(trials[0].target.folder), home, bool(files), pack(files) if away else None))
        self._trials = trials
        experiment = self._tune()
        self._stand_by(wait_s)
        self._await(experiment.started)

    def run(self, trial: Trial[R_co]) -> R_co:
        if trial.target.starts_own_workers:
            self._release()  # A script's own trainer would wait for ever for what a standing group holds.
            measure = partial(_on_own_trainer, trial, self._code, self._scratch / "caches", self._keep_other_nodes())
            return self._await(self._tune().submit(tune_config(trial), measure))
        group = self._group or self._stand_by(None)
        return self._await(self._tune().submit(tune_config(trial), partial(_on_group, group.coordinator, trial)))

    def _keep_other_nodes(self) -> dict[str, Any]:
        """A script's own Ray job can start work on any node."""
        from orchestrator.executors.ray.train_script.guarding import keeper_on

        others = {node["NodeID"] for node in ray.nodes() if node["Alive"]} - {ray.get_runtime_context().get_node_id()}
        self._keepers = {node_id: self._keepers.get(node_id) or keeper_on(node_id, self._code) for node_id in others}
        return self._keepers

    def _close_keepers(self) -> None:
        ray.get([keeper.close.remote() for keeper in self._keepers.values()])

    def _stand_by(self, wait_s: float | None) -> "WorkerGroup":
        """All of the reservation or none, so two sweeps cannot each hold half of what the other needs."""
        from orchestrator.executors.ray.worker_group import WorkerGroup

        wanted = reservation([trial.resources.placement for trial in self._trials])
        if self._group and (self._group.reservation != wanted or self._group.ended.done()):
            self._release()
        group = self._group = self._group or WorkerGroup(wanted, self._scratch, self._private)
        self._await(group.complete, wait_s)
        self._await(group.coordinator.prepare.remote(self._code, self._trials).future())
        return group

    def _tune(self) -> "Experiment":
        from orchestrator.executors.ray.experiment import Experiment

        self._experiment = self._experiment or Experiment(self._scratch)
        return self._experiment

    def _await(self, future: "Future[T]", wait_s: float | None = None) -> T:
        """The future's result, unless the worker group or Tune ends first."""
        others: list[Future[Any]] = [each.ended for each in (self._group, self._experiment) if each]
        deadline = time.monotonic() + (wait_s or float("inf"))
        while not wait([future, *others], 1, FIRST_COMPLETED).done:
            # Train waits for ever for a node that has died.
            if self._group and not set(self._group.reservation.workers) <= {node.id for node in cluster.present()}:
                self._release()
                raise Lost("a node left the cluster")
            if time.monotonic() > deadline:
                raise Busy
        if future.done() and not future.exception():
            return future.result()
        error = next(each for each in (future, *others) if each.done()).exception()
        if self._experiment and self._experiment.ended.done():
            self._experiment = None
        self._release()
        raise cluster.blamed(error) if error else Lost("the worker group ended")

    def _release(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()

    def leave(self) -> NoReturn:
        """A private Ray is simply ended with its scratch: its own shutdown takes seconds, and leaves agents behind."""
        if not self._private and ray.is_initialized():
            # A demand would outlive this job, and keep rented nodes up.
            withdraw = (lambda: cluster.demand([])) if self._demanded else (lambda: None)
            for step, limit_s in ((self._release, 8), (self._close_keepers, 3), (withdraw, 3), (ray.shutdown, 5)):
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
    """Calls are answered in another thread, so that this one notices at once when the caller has gone."""
    gc.set_threshold(100_000)  # Importing Tune and Train makes many objects and little garbage.
    connection, driver = Connection(descriptor), Driver(Path(scratch))

    def answer(name: str, arguments: tuple[Any, ...]) -> None:
        try:
            reply = getattr(driver, name)(*arguments)
        except Exception as error:
            reply = cluster.blamed(error)
            if name == "connect" and not isinstance(error, OrchestratorError):
                reply = InputError(f"{type(error).__name__}: {error}")
        with contextlib.suppress(OSError):
            connection.send(reply)

    hands = ThreadPoolExecutor(1)  # One lasting thread: Ray's daemons die with the thread that started them.
    with contextlib.suppress(EOFError, OSError):
        while True:
            hands.submit(answer, *connection.recv())
    sys.stderr.flush()
    driver.leave()
