"""Rehearses each trial on the simulated GPU that it names."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from orchestrator.errors import OrchestratorError, cannot_simulate
from orchestrator.measure.tasks import TimeTask
from orchestrator.rehearsal.executor import RehearsingExecutor, Timed
from orchestrator.simulated_gpu.environment import priced_variables
from orchestrator.simulation.task import PricedTask
from orchestrator.spec.note import Note
from orchestrator.spec.result import TimeResult
from orchestrator.trial.trial import R_co, Trial

_NO_STAND_IN = "cuDNN error: not supported on the simulated GPU"


class SimulatingExecutor(RehearsingExecutor):
    """Its imagined nodes have GPUs of whichever type a trial asks for. Each type gets a launcher of its own."""

    def __init__(self, nodes: int, workers_per_node: int, cpus_per_worker: float | None) -> None:
        super().__init__(nodes, workers_per_node, False, cpus_per_worker)
        hardware = replace(
            self._nodes[0].hardware, gpus=["GPU"], simulated_gpu="GPU", gpu_memory_bytes=None, gpu_error=None
        )
        self._nodes = [
            replace(node, gpus=workers_per_node, accelerator_type=None, hardware=hardware) for node in self._nodes
        ]
        self._node.gpus = ["0"]  # The variable that chooses among this machine's real ones must not hide it.
        self._variables = cache(priced_variables)

    def __str__(self) -> str:
        return "simulated GPUs, as rank 0"

    def prepare(self, trials: Sequence[Trial[Any]], files: Sequence[Path], wait_s: float) -> None:
        super().prepare([self._priced(trial) for trial in trials], files, wait_s)

    def run(self, trial: Trial[R_co]) -> R_co:
        result: R_co = super().run(self._priced(trial))
        if result.status == "failed" and _NO_STAND_IN in (result.error or ""):
            raise OrchestratorError(str(cannot_simulate("What needs cuDNN's recurrent layers or its CTC loss")))
        if isinstance(result, TimeResult):
            return _with_own_assumptions(result)
        return result

    def _priced(self, trial: Trial[Any]) -> Trial[Any]:
        """Return the trial with the simulated GPU's variables, and with prices if it times training."""
        gpu_type = trial.resources.priced_gpu
        assert gpu_type
        if isinstance(trial.task, TimeTask):
            trial = replace(trial, task=PricedTask(seconds=trial.task.seconds))
        return trial.with_resources(env=trial.resources.env | self._variables(gpu_type))


def _with_own_assumptions(result: Timed) -> Timed:
    if not result.measured:
        return result
    assumes = (Note("simulation.assumes_prices"), Note("simulation.assumes_host"), *result.measured.assumes)
    return replace(result, measured=replace(result.measured, assumes=assumes))
