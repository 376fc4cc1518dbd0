"""The Ray executor: plain blocking calls to a driver in a process of its own. This one imports no Ray."""

import contextlib
import os
import re
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.executors.ray.address import RayTarget, private_environment
from orchestrator.node.launcher import python_calling
from orchestrator.node.scratch import Scratch, remove_abandoned
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.placement import ClusterNode
from orchestrator.trial.trial import R_co, Trial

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
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_kill_idle_workers_interval_ms": "1000",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_report_worker_backlog_interval_ms": "5000",
    "RAY_ray_events_report_interval_ms": "10000",
    "RAY_debug_dump_period_milliseconds": "0",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "3",
    "SPT_NOENV": "1",  # Naming a worker must not wipe out the variable that marks it as ours.
    "RAY_num_workers_soft_limit": "0",  # A spare worker is ended once it has been idle for a second.
}


class RayExecutor:
    """Runs trials on Ray. It starts to connect when made, so the caller can work meanwhile. Always close it."""

    def __init__(self, target: RayTarget) -> None:
        self.target = target
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._hardware: dict[str, Hardware] = {}
        self.driver = DriverProcess(target, self._log.fileno(), InputError)

    def __str__(self) -> str:
        return str(self.target)

    def nodes(self) -> list[ClusterNode]:
        nodes = [node for node in self.driver.call("present") if node.cpus]
        self._hardware |= self.driver.call("survey", [node for node in nodes if node.id not in self._hardware])
        return [replace(node, hardware=self._hardware[node.id]) for node in nodes]

    def prepare(self, trials: Sequence[Trial[Any]], files: Sequence[Path], wait_s: float) -> None:
        self.driver.call("prepare", trials, files, wait_s)

    def run(self, trial: Trial[R_co]) -> R_co:
        result: R_co = self.driver.call("run", trial)
        return result

    def restart(self) -> None:
        self.driver.close()
        self.driver = DriverProcess(self.target, self._log.fileno(), OrchestratorError)

    def log(self) -> str:
        return _printed(self._log.fileno())

    def close(self) -> None:
        self.driver.close()
        self._log.close()


class DriverProcess:
    """The sweep's handle on the process that runs `driver.Driver`."""

    def __init__(self, target: RayTarget, log: int, unusable: type[OrchestratorError]) -> None:
        """Start the process, with its output going to the descriptor `log`.

        `unusable` is the error to raise if the cluster cannot be joined.
        """
        self._target = target
        self._log = log
        self._unusable = unusable
        self._scratch = Scratch(for_sockets=True)
        env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        env |= RAY_SETTINGS | self._scratch.env
        if not target.address:
            env = QUIET_PRIVATE_RAY | env | private_environment(self._scratch.path)
        self._connection, drivers_end = Pipe()
        with drivers_end:
            self._process = subprocess.Popen(
                python_calling(
                    "orchestrator.executors.ray.driver", "serve", drivers_end.fileno(), str(self._scratch.path)
                ),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[drivers_end.fileno()],
                start_new_session=True,  # Ctrl-C is for the sweep's process, which then closes the pipe.
            )
        self._connection.send(("connect", (target.address,)))
        self._connected = False

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a method of `driver.Driver` by name, and return its result or raise its exception."""
        if not self._connected:
            self._finish_connecting()
        with contextlib.suppress(OSError):  # Reading the reply tells why.
            self._connection.send((name, arguments))
        return self._reply()

    def close(self) -> None:
        # Closing our end would not be enough while another thread reads from it.
        with socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as pipe:
            pipe.shutdown(socket.SHUT_RDWR)
        if self._target.address:  # It gives back what it holds there.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(20 if self._connected else 1)
        self._scratch.close()
        self._process.kill()
        self._process.wait()
        remove_abandoned()  # A worker that ended with the private Ray has left its scratch.

    def _finish_connecting(self) -> None:
        try:
            if not self._connection.poll(JOIN_S if self._target.address else START_S):
                raise InputError("it did not answer as a Ray head does.")
            self._reply()
        except InputError as error:
            raise self._unusable(f"Cannot use {self._target}: {_advice(str(error))}") from None
        self._connected = True

    def _reply(self) -> Any:
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            last = "\n".join(_printed(self._log).strip().splitlines()[-3:])
            raise OrchestratorError(f"The connection to {self._target} was lost. Ray's last words:\n{last}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply


def _printed(log: int) -> str:
    """Return the first 5 MiB of the file with the descriptor `log`, without moving the file's position."""
    return os.pread(log, 5 * 2**20, 0).decode(errors="replace")


def _advice(error: str) -> str:
    """Reword Ray's two commonest refusals to connect, with the way out. Any other error is returned as it is."""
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
