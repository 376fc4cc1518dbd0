"""Guards the Ray workers of a script's own job: its trainer's, and those of any task or actor that it starts.

Ray starts them, so no launcher of ours stands above them. Each confines itself with Landlock as it comes up.
"""

import os
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import ray

from orchestrator.executors.ray.address import NODE_ID
from orchestrator.executors.ray.code import Code
from orchestrator.guard import entry as guard
from orchestrator.guard.entry import Guarded
from orchestrator.guard.trial import TrialGuard, this_host
from orchestrator.node.environment import USER_HOME, guard_variables
from orchestrator.node.scratch import Scratch
from orchestrator.spec.host import Host
from orchestrator.trial import output
from orchestrator.trial.trial import Trial

CAP_EVERY_S = 0.5


@dataclass(frozen=True)
class Folders:
    """The folders that a trial uses on one node."""

    scratch: Path
    cache_layer: Path
    trial: Path
    code: Path


@dataclass(frozen=True)
class GuardedWorker:
    folders: Folders
    guarded: Guarded


this_worker: GuardedWorker | None = None


class Keeper:
    """An actor that holds one node's scratch folder, caches and guard, on each node but the script's own."""

    def __init__(self, code: Code) -> None:
        self._scratch = Scratch()
        top = self._scratch.path
        self._guard = TrialGuard(top, top / "caches")
        folder = code.folder_on(ray.get_runtime_context().get_node_id(), top)
        self._folders = Folders(top, top / "caches", top / "trial", folder)

    def host(self) -> Host:
        return this_host(with_ray=True)

    def begin(self, hosts: Sequence[Host]) -> Folders:
        """Start guarding a trial that runs on these hosts, and return this node's folders."""
        self._folders.trial.mkdir(exist_ok=True)
        self._guard.begin(hosts, with_ray=True)
        return self._folders

    def end(self, training_since: float | None) -> tuple[list[str], list[str]]:
        """Stop guarding the trial. Return the guard's messages on what it blocked, and on writes it did not send."""
        self._guard.end(training_since)
        shutil.rmtree(self._folders.trial, ignore_errors=True)
        return self._guard.stopped(), self._guard.held()

    def close(self) -> None:
        self._scratch.close()


def keeper_on(node_id: str, code: Code) -> Any:
    """Start a `Keeper` on a node."""
    return ray.remote(Keeper).options(num_cpus=0, label_selector={NODE_ID: node_id}).remote(code)


def setup_hook(trial: Trial[Any], by_node: dict[str, Folders], users_hook: Callable[[], None] | str | None) -> Any:
    """Make the job's `worker_process_setup_hook`, which guards a worker and then calls the script's own hook."""

    def guard_worker() -> None:
        _enter(trial, by_node[ray.get_runtime_context().get_node_id()])
        if users_hook:
            hook = resolve_name(users_hook) if isinstance(users_hook, str) else users_hook
            hook()

    return guard_worker


def _enter(trial: Trial[Any], folders: Folders) -> None:
    """Put this Ray worker under the guard."""
    global this_worker
    if USER_HOME in os.environ:
        os.environ["HOME"] = os.environ.pop(USER_HOME)
    os.environ.update(guard_variables(trial, os.environ | trial.resources.env, folders.code, folders.code))
    threading.Thread(target=_cap_output, daemon=True).start()
    guard.confine(folders.scratch, folders.cache_layer, in_ray_worker=True)
    guard.cover(folders.trial, folders.code)
    this_worker = GuardedWorker(folders, guard.attach(folders.code, originals=[Path(trial.target.folder)]))


def _cap_output() -> None:
    """Keep this worker's log files short, since Ray keeps all that a worker prints."""
    while True:
        time.sleep(CAP_EVERY_S)
        for stream in ("1", "2"):
            output.cap(Path("/proc/self/fd", stream))
