"""Measures the link of a placement with a bare all-reduce."""

from dataclasses import replace

from orchestrator.accelerators import ACCELERATOR
from orchestrator.backends import BACKENDS, framework_of
from orchestrator.measure.link_task import LinkResult, LinkTask
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.spec.point import Point
from orchestrator.trial.target import Job

TIMEOUT_S = 90


def transport_of(point: Point) -> str:
    """Return the collective library to time for a point: the one it chose if that can be timed, or the default."""
    collectives = BACKENDS[_probing_backend(point)].collectives
    chosen = point.options.get("collective")
    if chosen in collectives:
        return str(chosen)
    return ACCELERATOR.collective_library if point.device == "gpu" else collectives[0]


def measure_link(dispatcher: Dispatcher, point: Point) -> LinkResult:
    """Time all-reduces between the point's workers. None of the user's code runs."""
    probe = replace(point, backend=_probing_backend(point), options={"collective": transport_of(point)})
    trial = dispatcher.trial(probe, LinkTask(), timeout_s=TIMEOUT_S).with_resources(memory_bytes=None)
    no_workload = Job(backend=probe.backend, options=probe.options, folder=trial.target.folder)
    return dispatcher.take(probe, replace(trial, target=no_workload)).result


def _probing_backend(point: Point) -> str:
    return framework_of(point.backend).default_backend
