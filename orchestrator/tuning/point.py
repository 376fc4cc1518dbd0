"""Picks the one point that `tune` works on."""

from collections.abc import Sequence

from orchestrator.errors import InputError
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.spec.point import GROUPS, Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.points import expand

_MUST_BE_SINGLE = (
    "workers",
    "workload",
    "backend",
    "device",
    "nodes",
    "model_size",
    "precision",
    "grad_accumulation",
    "tensor_parallel",
)


def first_point(sweep: Sweep, dispatcher: Dispatcher) -> Point:
    """Return the one point to tune, with the first value of each list under params, options and env.

    Raise `InputError` if the sweep has several points even so, or the point cannot run here.
    """
    firsts = {}
    for group in GROUPS:
        firsts[group] = {name: values[:1] for name, values in getattr(sweep, group).items()}
    points = expand(sweep.model_copy(update=firsts), dispatcher.nodes)
    if sweep.workers == "auto":
        most = max(point.workers for point in points)
        points = [point for point in points if point.workers == most]
    if len(points) > 1:
        raise InputError(
            f"tune works on one configuration, and {_what_varies(points)} has several values. Give one, "
            "or compare them with `orchestrator run`. Only lists under params, options and env join the search."
        )

    point = points[0]
    if point.max_batch:
        raise InputError(
            "tune holds the batch. Give the number that `orchestrator run` found for batch_per_worker: max."
        )
    obstacle = dispatcher.obstacle(point)
    if obstacle:
        raise InputError(f"The job cannot be tuned here: {obstacle}")
    return point


def _what_varies(points: Sequence[Point]) -> str:
    for name in _MUST_BE_SINGLE:
        if len({str(getattr(point, name)) for point in points}) > 1:
            return name
    return "the batch or the CPUs"
