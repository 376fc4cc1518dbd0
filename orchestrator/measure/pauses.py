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

    Waiting for a batch does not count, since slow loader workers deliver in bursts, unless an epoch is starting. Nor
    does generating, which is training, or whatever else comes with it each time.
    """
    by_step = list(zip(*by_rank, strict=False))
    times_s: dict[bool, list[float]] = {}
    for steps in by_step:
        times_s.setdefault(_generation_s(steps) > 0, []).append(steps[0].time_s - _generation_s(steps))
    usual_by_generating_s = {generates: statistics.median_low(times) for generates, times in times_s.items()}
    paused = set()
    for index, steps in enumerate(by_step):
        usual_s = usual_by_generating_s[_generation_s(steps) > 0]
        excess_s = max(step.time_s for step in steps) - _generation_s(steps) - usual_s
        if not any(step.new_epoch for step in steps):
            excess_s -= max(step.wait_s or 0 for step in steps)
        if excess_s > max(PAUSE_S, PAUSE_STEPS * usual_s):
            paused.add(index)
    return paused if len(paused) <= MOST_PAUSES * len(by_step) else set()


def _generation_s(on_all_ranks: Sequence[Step]) -> float:
    """Return how long generation held up a step. The ranks wait for the slowest."""
    return max(step.generation_s for step in on_all_ranks)


def without(timing: Timing, paused: set[int]) -> Timing:
    """Return the timing less the steps whose indices are in `paused`, and less their time."""
    kept = [step for index, step in enumerate(timing.steps) if index not in paused]
    paused_s = sum(step.time_s for index, step in enumerate(timing.steps) if index in paused)
    return Timing(kept, timing.wall_s - paused_s)
