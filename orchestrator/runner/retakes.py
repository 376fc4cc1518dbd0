"""Measures a disturbed trial again, for as long as that helps."""

import os
from collections.abc import Callable
from dataclasses import replace

from orchestrator.results.rows import TrialRow
from orchestrator.runner.progress import Progress
from orchestrator.spec.hardware import Disturbance
from orchestrator.spec.note import Note
from orchestrator.spec.result import TimeResult

CHOICE = "ORCHESTRATOR_DISTURBANCE"
"""Set it to `ignore`, to neither record a disturbance nor measure again."""
MOST_IN_VAIN = 2
CALM_TRIALS = 8  # These earn one more try, since the machine may have become quiet.


class Retakes:
    """Decides which trials are measured again.

    At most every second trial gets a retake. After two retakes in a row that were disturbed too, the machine is taken
    to be busy for good, and there are no more until some calm trials have gone by.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._trials = 0
        self._retakes = 0
        self._in_vain = 0.0
        self._gave_up = False

    def best(self, row: TrialRow, again: Callable[[], TrialRow | None]) -> TrialRow:
        """Return the least disturbed take of a trial. `again` measures it once more, or gives None if it cannot."""
        if os.environ.get(CHOICE) == "ignore":
            return _with(row, disturbance=())
        if not row.result.measured:
            return row
        self._trials += 1
        if not row.result.disturbance:
            self._in_vain = max(0, self._in_vain - 1 / CALM_TRIALS)
        retakes_before = self._retakes
        while row.result.disturbance and self._may_retake():
            self._progress.say(Note("progress.retaking", cause=str(row.result.disturbance[-1])))
            other = again()
            if not other:
                break
            self._retakes += 1
            if other.result.measured and _harm(other.result) < _harm(row.result):
                row = other
            self._in_vain = self._in_vain + 1 if row.result.disturbance else 0
        if self._in_vain >= MOST_IN_VAIN and not self._gave_up:
            self._gave_up = True
            self._progress.say(Note("progress.retakes_in_vain"))
        return _with(row, disturbance=row.result.disturbance, retakes=self._retakes - retakes_before)

    def _may_retake(self) -> bool:
        return self._in_vain + 1 <= MOST_IN_VAIN and 2 * self._retakes < self._trials


def _harm(result: TimeResult) -> float:
    """Return the summed size of a trial's disturbances. Choosing by throughput instead would flatter the job."""
    return sum(cause.share for cause in result.disturbance)


def _with(row: TrialRow, disturbance: tuple[Disturbance, ...], retakes: int = 0) -> TrialRow:
    """Return the row with `disturbance` and `retakes` set, on its result and on the further repeats that it holds."""
    more = [replace(repeat, disturbance=disturbance, retakes=retakes) for repeat in row.result.more]
    return replace(row, result=replace(row.result, disturbance=disturbance, retakes=retakes, more=more))
