"""The Ray driver: a process of its own, which answers the calls of `cluster.Cluster`.

Ray reads its settings from the environment when imported, logs from C++ to standard error, and ends the process when
it loses its head. Here none of that touches the user's terminal or notebook, and however the sweep's process ends,
this one sees its pipe close and gives everything back.
"""

import contextlib
import os
import shutil
import sys
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import psutil
import ray

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.executors import Busy, Lost
from orchestrator.executors.ray import cluster as nodes
from orchestrator.executors.ray.code import Code, pack
from orchestrator.node.combine import Outcome
from orchestrator.spec.trial import Trial
from orchestrator.sweep.placement import ClusterNode, Placement, Reservation
from orchestrator.threads import in_background

if TYPE_CHECKING:
    from orchestrator.executors.ray.experiment import Experiment
    from orchestrator.executors.ray.worker_group import Group

T = TypeVar("T")


class Driver:
    present_nodes = staticmethod(nodes.present)
    autoscales = staticmethod(nodes.autoscales)
    launching = staticmethod(nodes.launching)
    survey = staticmethod(nodes.survey)

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._private = self._demanded = False
        self._group: Group | None = None
        self._experiment: Experiment | None = None
        self._code: dict[bool, Any] = {}

    def connect(self, address: str | None) -> None:
        self._private = address is None
        loading = in_background(lambda: __import__("orchestrator.executors.ray.experiment"))  # while Ray's daemons start
        if self._private:
            # Nothing here reads logs, autoscales or reports usage, and each of these is an interpreter to wait for.
            for daemon in ("start_api_server", "start_log_monitor", "start_monitor"):
                setattr(ray._private.node.Node, daemon, lambda *_, **__: None)
            # As if the dashboard were not installed, so that the node's agent gathers no metrics beside the trials.
            ray._private.utils.get_dashboard_dependency_error = ImportError
            ray.init("local", include_dashboard=False, log_to_driver=False, _temp_dir=str(self._scratch))
        else:
            ray.init(address, log_to_driver=False)
        loading.result()

    def demand(self, wanted: Sequence[ClusterNode]) -> None:
        self._demanded = True
        nodes.demand(wanted)

    def reserve(self, reservation: Reservation, wait_s: float) -> None:
        """Raises `Busy` if it is not granted in time. The request stands, and the same call waits on."""
        from orchestrator.executors.ray.worker_group import Group

        if self._group and (self._group.reservation != reservation or self._group.ended.done()):
            self._release()
        self._group = self._group or Group(reservation, self._scratch)
        self._tune()
        self._await(self._group.complete, wait_s)

    def prepare(self, folder: Path, roots: Sequence[Path], trials: list[Trial]) -> None:
        """Send the user's files to the other nodes, and have the frameworks imported."""
        assert self._group
        home = ray.get_runtime_context().get_node_id()
        archive = pack(roots) if roots and set(self._group.reservation.workers) != {home} else None
        self._await(self._group.board.prepare.remote(Code(folder, home, bool(roots), archive), trials).future())

    def measure(self, trial: Trial, placement: Placement) -> Outcome:
        assert self._group
        return self._await(self._tune().submit(trial, partial(_on_group, self._group.board, trial, placement)))

    def measure_own_trainer(self, trial: Trial, placement: Placement, folder: Path, roots: Sequence[Path]) -> Outcome:
        """A script's own trainer would wait for ever for what a standing group holds."""
        self._release()
        home = ray.get_runtime_context().get_node_id()
        away = {share.node.id for share in placement.shares} != {home}
        if away not in self._code:
            self._code[away] = ray.put(Code(folder, home, True, pack(roots) if away else None))
        return self._await(self._tune().submit(trial, partial(_on_own_trainer, trial, placement, self._code[away])))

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
            if self._group and not set(self._group.reservation.workers) <= {node.id for node in nodes.present()}:
                self._release()
                raise Lost("a node left the cluster")
            if time.monotonic() > deadline:
                raise Busy
        if future.done() and not future.exception():
            return future.result()
        error = next(each for each in (future, *others) if each.done()).exception()
        if isinstance(cause := getattr(error, "cause", None), OrchestratorError):
            raise cause
        if self._experiment and self._experiment.ended.done():
            self._experiment = None
        self._release()
        raise Lost(str(error or "the worker group ended"))

    def _release(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()

    def leave(self) -> NoReturn:
        with contextlib.suppress(Exception):
            in_background(self._release).result(8)
        if self._demanded:  # It would outlive this job, and keep rented nodes up.
            with contextlib.suppress(Exception):
                in_background(lambda: nodes.demand([])).result(3)
        if self._private:  # Ray's own shutdown takes seconds, and leaves agents behind.
            started = psutil.Process().children(recursive=True)
            for process in started:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        elif ray.is_initialized():
            with contextlib.suppress(Exception):
                in_background(ray.shutdown).result(5)
        shutil.rmtree(self._scratch, ignore_errors=True)
        os._exit(0)


def _on_group(board: Any, trial: Trial, placement: Placement) -> Outcome:
    outcome: Outcome = ray.get(board.measure.remote(trial, placement))
    return outcome


def _on_own_trainer(trial: Trial, placement: Placement, code: Any) -> Outcome:
    from orchestrator.executors.ray.train_script import trial as own_trainer

    return own_trainer.run(trial, placement, ray.get(code))


def serve(descriptor: int, scratch: str) -> None:
    """Calls are answered in another thread, so that this one notices at once when the caller has gone."""
    connection, driver = Connection(descriptor), Driver(Path(scratch))

    def answer(name: str, arguments: tuple[Any, ...]) -> None:
        try:
            reply = getattr(driver, name)(*arguments)
        except (Busy, Lost, OrchestratorError) as error:
            reply = error
        except Exception as error:
            traceback.print_exc()
            kind = InputError if name == "connect" else OrchestratorError
            reply = kind(f"{type(error).__name__}: {error}")
        with contextlib.suppress(OSError):
            connection.send(reply)

    hands = ThreadPoolExecutor(1)  # One lasting thread: Ray's daemons die with the thread that started them.
    with contextlib.suppress(EOFError, OSError):
        while True:
            hands.submit(answer, *connection.recv())
    sys.stderr.flush()
    driver.leave()
