"""Measures the link of a placement with a bare all-reduce."""

from dataclasses import replace

from orchestrator.backends import BACKENDS
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.spec.point import Point
from orchestrator.spec.result import TrialResult
from orchestrator.trial.trial import LINK_TASK

TIMEOUT_S = 90
WITH_ALL_REDUCE = {"torch": "torch-ddp", "tensorflow": "tf-multiworker"}


def transport_of(point: Point) -> str:
    """What the probe runs over: the point's own collective, where that works between processes."""
    backend = BACKENDS[WITH_ALL_REDUCE[BACKENDS[point.backend].framework]]
    chosen = point.options.get("collective")
    return str(chosen) if chosen in backend.collectives else "nccl" if point.device == "gpu" else backend.collectives[0]


def measure_link(dispatcher: Dispatcher, point: Point) -> TrialResult:
    backend = WITH_ALL_REDUCE[BACKENDS[point.backend].framework]
    probe = replace(point, backend=backend, options={"collective": transport_of(point)})
    return dispatcher.run(
        probe, task=LINK_TASK, script=(), tensor_parallel=1, memory_bytes=None, timeout_s=TIMEOUT_S
    ).result
