"""Which steps hold work that recurs, rather than training."""

import statistics
from collections.abc import Sequence

from orchestrator.spec.report import Step, Timing

PAUSE_S, PAUSE_STEPS = 0.25, 2
"""A pause adds more than both to the usual step."""
MOST_PAUSES = 1 / 3
"""Of the steps. With more, that is how the job steps."""


def pauses(by_rank: Sequence[Sequence[Step]]) -> set[int]:
    """Waiting for a batch is no pause, since slow loader workers deliver in bursts, unless an epoch is starting."""
    together = list(zip(*by_rank, strict=False))
    usual_s = statistics.median_low(steps[0].time_s for steps in together)
    found = set()
    for index, steps in enumerate(together):
        wait_s = 0 if any(step.new_epoch for step in steps) else max(step.wait_s or 0 for step in steps)
        if max(step.time_s for step in steps) - wait_s - usual_s > max(PAUSE_S, PAUSE_STEPS * usual_s):
            found.add(index)
    return found if len(found) <= MOST_PAUSES * len(together) else set()


def without(timing: Timing, paused: set[int]) -> Timing:
    kept = [step for index, step in enumerate(timing.steps) if index not in paused]
    return Timing(
        kept, timing.wall_s - sum(timing.steps[index].time_s for index in paused if index < len(timing.steps))
    )
