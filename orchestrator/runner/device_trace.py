"""Takes the short trace that completes a watch on GPUs."""

from orchestrator.backends import framework_of
from orchestrator.profiling.device_task import DeviceResult, DeviceTask
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.progress import Progress
from orchestrator.spec.note import Note
from orchestrator.spec.point import Point


def can_be_traced(point: Point) -> bool:
    return point.device == "gpu" and bool(framework_of(point.backend).marks)


def trace_device(
    point: Point, step_s: float, warm_up_steps: int, dispatcher: Dispatcher, progress: Progress
) -> DeviceResult | None:
    """Trace a few steps of a point whose step is known. Return None if it cannot be traced, or the trace fails."""
    if not can_be_traced(point):
        return None
    result = dispatcher.run(point, DeviceTask(step_s, warm_up_steps))
    if result.status != "ok":
        progress.say(Note("trace.failed", workers=point.workers, error=(result.error or "").partition("\n")[0]))
        return None
    return result
