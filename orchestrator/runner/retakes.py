"""Measures a disturbed trial again, for as long as that helps."""

import os
from collections.abc import Callable
from dataclasses import replace

from orchestrator.results.rows import TrialRow
from orchestrator.runner.progress import Progress
from orchestrator.spec.hardware import Disturbance
from orchestrator.spec.result import TimeResult

CHOICE = "ORCHESTRATOR_DISTURBANCE"
"""`ignore`, to neither record a disturbance nor measure again."""
MOST_IN_VAIN = 2
CALM_TRIALS = 8  # These earn one more try, since the machine may have become quiet.


class Retakes:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._trials = self._retakes = 0
        self._in_vain = 0.0
        self._gave_up = False

    def best(self, row: TrialRow, again: Callable[[], TrialRow | None]) -> TrialRow:
        """The least disturbed take. At most every second trial gets a retake."""
        if os.environ.get(CHOICE) == "ignore":
            return _with(row, disturbance=())
        if not row.result.measured:
            return row
        self._trials += 1
        if not row.result.disturbance:
            self._in_vain = max(0, self._in_vain - 1 / CALM_TRIALS)
        before = self._retakes
        while row.result.disturbance and self._in_vain + 1 <= MOST_IN_VAIN and 2 * self._retakes < self._trials:
            self._progress.say(f"The trial was disturbed by {row.result.disturbance[-1]}. Measuring it again.")
            if not (other := again()):
                break
            self._retakes += 1
            if other.result.measured and _harm(other.result) < _harm(row.result):
                row = other
            self._in_vain = self._in_vain + 1 if row.result.disturbance else 0
        if self._in_vain >= MOST_IN_VAIN and not self._gave_up:
            self._gave_up = True
            self._progress.say(
                "Measuring again does not help. While the machine stays disturbed, trials are only marked."
            )
        return _with(row, disturbance=row.result.disturbance, retakes=self._retakes - before)


def _harm(result: TimeResult) -> float:
    """Never the throughput: keeping the faster take would flatter the job."""
    return sum(each.share for each in result.disturbance)


def _with(row: TrialRow, disturbance: tuple[Disturbance, ...], retakes: int = 0) -> TrialRow:
    more = [replace(each, disturbance=disturbance, retakes=retakes) for each in row.result.more]
    return replace(row, result=replace(row.result, disturbance=disturbance, retakes=retakes, more=more))
