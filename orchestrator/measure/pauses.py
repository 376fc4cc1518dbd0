"""Finds the steps that hold work which recurs now and then, such as a checkpoint, rather than training alone."""

import statistics
from collections.abc import Sequence

from orchestrator.spec.report import Step, Timing

PAUSE_S, PAUSE_STEPS = 0.25, 2
"""A pause adds more than both to the usual step."""
MOST_PAUSES = 1 / 3
"""If a larger share of the steps are long, that is how the job steps, and none is a pause."""


def pauses(by_rank: Sequence[Sequence[Step]]) -> set[int]:
    """Return the indices of the steps in which some rank took far longer than usual.

    Waiting for a batch does not count, since slow loader workers deliver in bursts, unless an epoch is starting.
    """
    by_step = list(zip(*by_rank, strict=False))
    usual_s = statistics.median_low(steps[0].time_s for steps in by_step)
    least_excess_s = max(PAUSE_S, PAUSE_STEPS * usual_s)
    paused = set()
    for index, steps in enumerate(by_step):
        excess_s = max(step.time_s for step in steps) - usual_s
        if not any(step.new_epoch for step in steps):
            excess_s -= max(step.wait_s or 0 for step in steps)
        if excess_s > least_excess_s:
            paused.add(index)
    return paused if len(paused) <= MOST_PAUSES * len(by_step) else set()


def without(timing: Timing, paused: set[int]) -> Timing:
    """Return the timing less the steps whose indices are in `paused`, and less their time."""
    kept = [step for index, step in enumerate(timing.steps) if index not in paused]
    paused_s = sum(step.time_s for index, step in enumerate(timing.steps) if index in paused)
    return Timing(kept, timing.wall_s - paused_s)
