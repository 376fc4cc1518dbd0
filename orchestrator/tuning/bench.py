"""Measures candidates. A figure comes from a stored trial where there is one, and else from a new one."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.errors import OrchestratorError
from orchestrator.measure.tasks import TimeTask
from orchestrator.remedies import patch
from orchestrator.results.parquet import Row
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.progress import Progress
from orchestrator.spec.note import Note
from orchestrator.spec.profile import Schedule
from orchestrator.spec.result import TimeResult
from orchestrator.spec.tuning import PROVED, Edit
from orchestrator.sweep.model import Sweep
from orchestrator.trial.trial import Task
from orchestrator.tuning import seeded
from orchestrator.tuning.candidates import Candidate
from orchestrator.tuning.records import TrialRecords
from orchestrator.tuning.seeded import PASSED, SeededCheck
from orchestrator.tuning.space import Space
from orchestrator.tuning.tasks import CandidateTask, EditedTimeTask, SeededTask

_SEARCH = "search"
_SEEDED = "seeded-uneven"
_TRIALS_FOR_ONE_CANDIDATE = 3
"""Trying a candidate takes up to two timings and a seeded run."""


class Baseline(NamedTuple):
    """The first timing of the job as it is."""

    rate: float
    unit: str
    warnings: list[str]


class Bench:
    """Runs the trials of one point's candidates, for `tune` and for `try_fixes`.

    With a schedule, a trial is a profile and gives the whole run's rate. With none, only steady steps are timed, and
    there are no seeded runs. Any method that needs a new trial may raise `BudgetSpent`.
    """

    def __init__(
        self,
        sweep: Sweep,
        space: Space,
        schedule: Schedule | None,
        records: TrialRecords,
        dispatcher: Dispatcher,
        progress: Progress,
    ) -> None:
        self.sweep = sweep
        self.space = space
        self._schedule = schedule
        self._records = records
        self._dispatcher = dispatcher
        self._progress = progress
        self._usual_trial_s: float | None = None
        """How long a trial of the job itself takes, once `baseline` has found out."""

    def baseline(self) -> Baseline:
        """Time the unchanged job, or raise if it fails. Its duration sets later trials' timeouts and cost estimate."""
        row = self._trial({}, _SEARCH, 0)
        if row["status"] != "ok":
            raise OrchestratorError(f"The unchanged job failed when it was timed again.\n{row['error']}")
        self._usual_trial_s = row["trial_s"]
        return Baseline(_rate(row), row["unit"], (row.get("warnings") or "").splitlines())

    def rate(self, candidate: Candidate, repeat: int, stage: str = _SEARCH) -> float | Note:
        """Return a candidate's samples per second in one trial, or a note that says why the trial failed."""
        row = self._trial(candidate, stage, repeat)
        return _rate(row) if row["status"] == "ok" else seeded.failure(row)

    def run_round(self, arms: Sequence[Candidate], stage: str, number: int) -> list[float | Note]:
        """Time each of these candidates once, in random order, and return their rates in the order given."""
        order = random.Random(f"{self.sweep.seed} {number}").sample(range(len(arms)), len(arms))
        rates = {position: self.rate(arms[position], number, stage) for position in order}
        return [rates[position] for position in range(len(arms))]

    def affords(self, candidate: Candidate, reserved_trials: int) -> bool:
        """Return whether the budget allows trying a candidate and `reserved_trials` more. A stored one is free."""
        assert self._usual_trial_s
        if self._records.find(self.space.point(candidate), _SEARCH, 0):
            return True
        left_s = self._dispatcher.left_s()
        trials_left = int(left_s / self._usual_trial_s)
        self._progress.expect(trials_left, at_most=True, within_s=left_s)
        return trials_left > reserved_trials + _TRIALS_FOR_ONE_CANDIDATE

    def check(self, candidate: Candidate) -> SeededCheck:
        """Check that a candidate trains to the same results as the unchanged job, and return the verdict.

        The changes that must keep the results are compared with the job's own seeded run. With the others, which the
        user allowed or listed, the loss need only stay finite.
        """
        exact = {name: value for name, value in candidate.items() if self.space.must_keep_results(name)}
        same_results = self.compare_seeded(exact) if exact else PASSED
        return seeded.worst_check([same_results, self._check_finite(candidate)])

    def compare_seeded(self, candidate: Candidate) -> SeededCheck:
        """Compare the final loss and weights of a candidate's seeded run with those of the unchanged job's."""
        ours = self._trial(candidate, _SEEDED, 0)
        theirs = self._trial({}, _SEEDED, 0)
        settings = filter(None, map(self.space.setting, candidate))
        freezes = any(setting.key.kind == "parameters" for setting in settings)
        if freezes and theirs.get("loss") is not None:  # Frozen weights are not sampled, so only the losses compare.
            ours, theirs = {**ours, "weights": None}, {**theirs, "weights": None}
        return seeded.compared(ours, theirs, lambda: self._trial({}, _SEEDED, 1), self.space.case.precision)

    def patch(self, candidate: Candidate) -> patch.Patch:
        """Return the in-memory patch of a candidate's proved changes. Other edits go in its `left`, for run time."""
        changes = self.space.changes(candidate)
        proved = [change for change in changes if change.finding == PROVED]
        written = patch.write(proved, self.space.survey, self.sweep.base_dir)
        for change in changes:
            if change.finding != PROVED:
                written.left += change.edits
        return written

    def _check_finite(self, candidate: Candidate) -> SeededCheck:
        """Check that a candidate's loss stays finite, or its seeded run's weights if timed trials give no loss."""
        timed = self._trial(candidate, _SEARCH, 0)
        if seeded.check_finite(self._trial({}, _SEARCH, 0)) == PASSED:
            return seeded.check_finite(timed)
        if not any(remedy.changes for remedy in self.space.remedies_in(candidate)):
            return PASSED
        # The timed trials give no loss, as under Keras. The weights of a seeded run will do.
        if seeded.check_finite(self._trial({}, _SEEDED, 0)) == PASSED:
            return seeded.check_finite(self._trial(candidate, _SEEDED, 0))
        return SeededCheck("unproved", Note("tune.nothing_finite"))

    def _trial(self, candidate: Candidate, stage: str, repeat: int) -> Row:
        """Return a trial's row, after running the trial if it is not stored."""
        point = self.space.point(candidate)
        stored = self._records.find(point, stage, repeat)
        if stored:
            return stored
        # The repeat chooses the seed. A second seeded run must show what the first one's seed leaves open.
        seed_repeat = 0 if stage == _SEEDED else repeat
        trial = self._dispatcher.time(point, self._task(candidate, stage), seed_repeat, self._timeout_s(candidate))
        return self._records.add(replace(trial, repeat=repeat), stage)

    def _task(self, candidate: Candidate, stage: str) -> Task[TimeResult]:
        """Return the task for a candidate's trial: a seeded run, a profile, or with no schedule a steady timing."""
        if not self._schedule:
            return self._steady_task(candidate)
        written = self.patch(candidate)
        accumulation = self.space.accumulation(candidate, self._schedule.accumulation)
        if stage == _SEEDED:  # An epoch ends in the middle of a step, as most real ones do.
            uneven = Schedule(0, seeded.EPOCH_STEPS, accumulation, leftover=accumulation // 2)
            return SeededTask(uneven, tuple(written.left), written.sources, steps=seeded.STEPS)
        return CandidateTask(replace(self._schedule, accumulation=accumulation), tuple(written.left), written.sources)

    def _steady_task(self, candidate: Candidate) -> TimeTask:
        edits: list[Edit] = []
        for change in self.space.changes(candidate):
            edits += change.edits
        if edits:
            return EditedTimeTask(seconds=self.sweep.seconds, edits=tuple(edits))
        return TimeTask(seconds=self.sweep.seconds)

    def _timeout_s(self, candidate: Candidate) -> float | None:
        """Return a candidate's timeout, about four usual trials or more if it compiles, or None for the sweep's."""
        if not candidate or not self._usual_trial_s:
            return None
        limit_s = 4 * self._usual_trial_s + 15
        # The usual trial finds its graphs in the compiler's cache. A new precision, batch or bucket size does not.
        if self.space.case.compiles or any(remedy.slow_to_start for remedy in self.space.remedies_in(candidate)):
            limit_s = max(limit_s, self._dispatcher.left_s() / 2)
        return min(self.sweep.timeout, limit_s)


def _rate(row: Row) -> float:
    return float(row.get("whole_run_samples_per_s") or row["samples_per_s"])
