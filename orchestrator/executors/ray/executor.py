"""The sweep's handle on Ray: plain blocking calls to the driver process."""

import math
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.executors import BudgetSpent
from orchestrator.executors.ray.address import Target, private_environment
from orchestrator.node.combine import Outcome
from orchestrator.node.hardware import Hardware
from orchestrator.node.launcher import python_calling
from orchestrator.spec.trial import Trial
from orchestrator.sweep.placement import ClusterNode, Placement, Reservation

JOIN_S = 22
START_S = 180
RAY_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",  # It would leave an actor on the user's cluster.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # The results folder is what a sweep resumes from.
}
# Ray's timers take CPU from trials that fill the machine. These serve dashboards, or a cluster that has other nodes.
QUIET_PRIVATE_RAY = {
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_local_fs_monitor_interval_ms": "2000",
    "RAY_num_workers_soft_limit": "0",  # A spare worker is ended once it has been idle for a second.
}


class Cluster:
    """Starts to connect when made, so that the caller can do other work meanwhile. Close it after any exception."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.deadline = math.inf
        """On the monotonic clock. A call that passes it raises `BudgetSpent`."""
        # Ray puts sockets in here, and their paths must be short.
        short = len(tempfile.gettempdir()) < 20
        self._scratch = Path(tempfile.mkdtemp(prefix="so-", dir=None if short else "/tmp"))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"} | RAY_SETTINGS
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                python_calling("orchestrator.executors.ray.driver", "serve", theirs.fileno(), str(self._scratch)),
                env=env if target.address else QUIET_PRIVATE_RAY | env | private_environment(self._scratch),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the sweep's process, which then closes the pipe.
            )
        self._connection.send(("connect", (target.address,)))
        self._connected = False

    def nodes(self) -> list[ClusterNode]:
        return list(self._call("present_nodes"))

    def autoscales(self) -> bool:
        return bool(self.target.address and self._call("autoscales"))

    def launching(self) -> bool:
        return bool(self._call("launching"))

    def demand(self, nodes: Sequence[ClusterNode]) -> None:
        self._call("demand", nodes)

    def survey(self, nodes: Sequence[ClusterNode]) -> dict[str, Hardware]:
        return dict(self._call("survey", nodes))

    def reserve(self, reservation: Reservation, wait_s: float) -> None:
        self._call("reserve", reservation, wait_s)

    def prepare(self, folder: Path, roots: Sequence[Path], trials: list[Trial]) -> None:
        self._call("prepare", folder, roots, trials)

    def measure(self, trial: Trial, placement: Placement) -> Outcome:
        outcome: Outcome = self._call("measure", trial, placement)
        return outcome

    def measure_own_trainer(self, trial: Trial, placement: Placement, folder: Path, roots: Sequence[Path]) -> Outcome:
        outcome: Outcome = self._call("measure_own_trainer", trial, placement, folder, roots)
        return outcome

    def log(self) -> str:
        """What Ray has printed."""
        return os.pread(self._log.fileno(), 5 * 2**20, 0).decode(errors="replace")

    def close(self) -> None:
        self._connection.close()
        try:
            self._process.wait(20 if self._connected or not self.target.address else 1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._log.close()

    def _call(self, name: str, *arguments: Any) -> Any:
        if not self._connected:
            self._finish_connecting()
        try:
            self._connection.send((name, arguments))
        except OSError:
            raise self._died() from None
        while not self._connection.poll(max(0, min(60, self.deadline - time.monotonic()))):
            if time.monotonic() >= self.deadline:
                raise BudgetSpent
        return self._reply()

    def _finish_connecting(self) -> None:
        try:
            if not self._connection.poll(JOIN_S if self.target.address else START_S):
                raise InputError("it did not answer as a Ray head does.")
            self._reply()
        except InputError as error:
            raise InputError(f"Cannot use {self.target}: {_advice(str(error))}") from None
        self._connected = True

    def _reply(self) -> Any:
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise self._died() from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _died(self) -> OrchestratorError:
        last = "\n".join(self.log().strip().splitlines()[-3:])
        return OrchestratorError(f"The connection to {self.target} was lost. Ray's last words:\n{last}")


def _advice(error: str) -> str:
    if "Version mismatch" in error:
        versions = re.findall(r"Ray: (\S+)\s+Python: (\S+)", error)
        if len(versions) == 2:
            theirs, ours = (f"Ray {ray} on Python {python}" for ray, python in versions)
            return f"it runs {theirs}, and this is {ours}. Install the cluster's versions here."
    if "Authentication" in error:
        return (
            "it wants an authentication token, and has not been given the right one. "
            "Copy the head's ~/.ray/auth_token to this machine, or set RAY_AUTH_TOKEN."
        )
    return error
