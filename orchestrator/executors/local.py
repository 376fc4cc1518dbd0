"""Trials on this machine, with no Ray."""

import re
import threading
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from orchestrator.accelerators import ACCELERATOR
from orchestrator.node import hardware
from orchestrator.node.combine import combine
from orchestrator.node.node import Node
from orchestrator.spec.placement import ClusterNode
from orchestrator.trial.trial import R_co, Trial


class LocalExecutor:
    def __init__(self) -> None:
        self._node = Node()
        self._called_off: SimpleQueue[str] = SimpleQueue()
        self._running = threading.Lock()

    def __str__(self) -> str:
        return "this machine, with no Ray"

    def nodes(self) -> list[ClusterNode]:
        return [this_machine()]

    def start_importing(self, trials: Sequence[Trial[Any]]) -> None:
        """Start importing the trials' frameworks in launcher processes, and return without waiting."""
        self._node.code_dir = Path(trials[0].target.folder)
        self._node.preload(trials, wait=False)

    def prepare(self, trials: Sequence[Trial[Any]], files: Sequence[Path], wait_s: float) -> None:
        self.start_importing(trials)
        self._node.prepare(trials)

    def run(self, trial: Trial[R_co]) -> R_co:
        if trial.target.starts_own_workers:
            return trial.task.result_type(
                "skipped", "The script builds a Ray Train trainer, so it needs Ray. Leave out --no-ray."
            )
        with self._running:
            return combine(trial, self._node.run_alone(trial, self._called_off))

    def restart(self) -> None:
        self.close()
        self._node, self._called_off, self._running = Node(), SimpleQueue(), threading.Lock()

    def log(self) -> str:
        return ""

    def close(self) -> None:
        self._called_off.put("over")
        if self._running.acquire(timeout=2):
            self._running.release()
        self._node.close()


def this_machine() -> ClusterNode:
    """Describe this machine's CPUs and GPUs as Ray would, so that a sweep has the same points with or without Ray."""
    machine = hardware.describe()
    gpus = len(machine.gpus)
    visible = ACCELERATOR.visible_ids()
    if visible is not None:
        gpus = min(gpus, sum(gpu_id != "-1" for gpu_id in visible))
    kind = re.match(r"\w+\s+((?:[A-Z]+\s+)*[A-Z0-9]*\d[A-Z0-9]*)", machine.gpus[0]) if gpus else None
    cpus = float(hardware.usable_cpus())
    return ClusterNode("local", "127.0.0.1", cpus, gpus, kind[1].replace(" ", "-") if kind else None, machine)
