"""Gives the search its figures: from the folder where a trial is stored, and else by running it."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from pydantic import TypeAdapter

from orchestrator.errors import OrchestratorError
from orchestrator.measure.tasks import TimeTask
from orchestrator.remedies import patch
from orchestrator.remedies.remedy import changed
from orchestrator.results.parquet import Row
from orchestrator.results.rows import TrialRow, trial_id
from orchestrator.results.store import Store
from orchestrator.runner.dispatcher import BudgetSpent, Dispatcher
from orchestrator.runner.profiles import schedule_for
from orchestrator.runner.progress import Progress
from orchestrator.runner.resuming import note_settings
from orchestrator.spec.point import Point
from orchestrator.spec.profile import Schedule
from orchestrator.spec.result import TimeResult
from orchestrator.spec.tuning import PROVED, Finding, digest, worst
from orchestrator.sweep.model import Sweep
from orchestrator.trial.trial import Task
from orchestrator.tuning import seeded
from orchestrator.tuning.search import ROUNDS, Candidate, OutOfTime
from orchestrator.tuning.space import Space
from orchestrator.tuning.survey import VERSION, Diagnosis, diagnosis
from orchestrator.tuning.tasks import CandidateTask, SeededTask, SurveyTask, TuningResult

SURVEY = "survey.json"
SEEDED = "seeded-uneven"
"""The stage of the seeded runs. Those of stage `seeded`, in older folders, had epochs of whole steps."""
_STORED = TypeAdapter(Diagnosis)


class Bench:
    space: Space

    def __init__(self, sweep: Sweep, store: Store, dispatcher: Dispatcher, progress: Progress) -> None:
        self.sweep, self.store, self._dispatcher, self._progress = sweep, store, dispatcher, progress
        self.warnings: list[str] = []
        self._usual_s, self._confirming = 0.0, ""

    def diagnose(self, point: Point, budget_s: float) -> Diagnosis:
        """Stored, unless a file has changed by so much as a comment, which moves its lines."""
        if self.store.folder.exists(SURVEY):
            found = _STORED.validate_json(self.store.folder.read(SURVEY))
            home = self.sweep.base_dir / found.survey.folder
            if found.version == VERSION and all(
                not (home / f).is_file() or digest((home / f).read_bytes()) == d
                for f, d in found.survey.digests.items()
            ):
                return found
        first = self._sound(self._run(point, "first", 0, TimeTask(seconds=self.sweep.seconds)))
        trial_s = self.sweep.watch or self.sweep.seconds or min(max(1.0, budget_s / 100), 5.0)
        measured = first.result.measured
        assert measured
        accumulation = measured.counted_accumulation or point.grad_accumulation
        long = schedule_for(max(trial_s, min(15.0, budget_s / 30)), measured.step_time_s, accumulation)
        surveyed = self._sound(self._run(point, "survey", 0, SurveyTask(long)))
        assert isinstance(surveyed.result, TuningResult)
        found = diagnosis(point, surveyed.result, long, trial_s)
        self.store.folder.write(SURVEY, _STORED.dump_json(found, indent=2))
        return found

    def own_rate(self) -> float:
        row = self._row({}, "search", 0)
        if row["status"] != "ok":
            raise OrchestratorError(f"The unchanged job failed when it was timed again.\n{row['error']}")
        self._usual_s, self.unit = row["trial_s"], row["unit"]
        self.warnings += (row.get("warnings") or "").splitlines()
        return float(row["whole_run_samples_per_s"])

    def rate(self, candidate: Candidate, repeat: int) -> float | str:
        return _rate(self._row(candidate, "search", repeat))

    def affords(self, candidate: Candidate, best: Candidate, suggestions: int) -> bool:
        if trial_id(self._point(candidate), 0, "search") in self.store.rows:
            return True
        left = int(self._dispatcher.left_s() / self._usual_s)
        self._progress.expect(left, at_most=True, within_s=self._dispatcher.left_s())
        return left > self._trials_to_confirm(len(best), suggestions) + 3

    def compare(self, candidate: Candidate) -> Finding:
        """What must keep the results is compared with the job's own seeded run. The rest must stay finite."""
        plain = {name: value for name, value in candidate.items() if self.space.must_keep_results(name)}
        findings = [self.apart(plain, {}) if plain else PROVED]
        timed, own = self._row(candidate, "search", 0), self._row({}, "search", 0)
        if seeded.is_finite(own) == PROVED:
            findings.append(seeded.is_finite(timed))
        elif candidate.keys() - plain.keys() - self.space.own.keys():  # Keras gives no loss, but its weights will do.
            checkable = seeded.is_finite(self._row({}, SEEDED, 0)) == PROVED
            unchecked = Finding("unproved", "the seeded run gave no finite loss or weights to compare")
            findings.append(seeded.is_finite(self._row(candidate, SEEDED, 0)) if checkable else unchecked)
        return worst(findings)

    def apart(self, candidate: Candidate, other: Candidate) -> Finding:
        """Tell whether their seeded runs end alike."""
        ours, theirs = self._row(candidate, SEEDED, 0), self._row(other, SEEDED, 0)
        return seeded.compared(ours, theirs, lambda: self._row(other, SEEDED, 1), self.space.diagnosis.precision)

    def begin_suggesting(self, best: Candidate) -> None:
        """The best is timed again beside the suggestions, so that the rounds are paired."""
        self._confirming = f"suggest-{self._point(best).id[:6]}"

    def begin_confirming(self, best: Candidate, suggestions: int) -> None:
        self._progress.expect(self._trials_to_confirm(len(best), suggestions))
        self._confirming = f"confirm-{self._point(best).id[:6]}"

    def afresh(self, arms: Sequence[Candidate], round_: int) -> list[float | str]:
        order = random.Random(f"{self.sweep.seed} {round_}").sample(range(len(arms)), len(arms))
        rates = {index: _rate(self._row(arms[index], self._confirming, round_)) for index in order}
        return [rates[index] for index in range(len(arms))]

    def patch(self, candidate: Candidate) -> patch.Patch:
        """Write what is proved. The rest is left to be done from outside, so that it can be timed."""
        changes = self.space.changes(candidate)
        proved = [change for change in changes if change.finding == PROVED]
        written = patch.write(proved, self.space.diagnosis.survey, self.sweep.base_dir)
        written.left += [edit for change in changes if change.finding != PROVED for edit in change.edits]
        return written

    def _point(self, candidate: Candidate) -> Point:
        return changed(self.space.case.point, self.space.changes(candidate))

    def _row(self, candidate: Candidate, stage: str, repeat: int) -> Row:
        point, watch = self._point(candidate), self.space.diagnosis.watch
        if stored := self.store.rows.get(trial_id(point, repeat, stage)):
            return stored
        written = self.patch(candidate)
        edits = tuple(written.left)
        if "micro_batch" in candidate:
            watch = replace(watch, accumulation=math.prod(self.space.case.micro_batches) // candidate["micro_batch"])
        task: Task[TimeResult] = CandidateTask(watch, edits, written.sources)
        timeout_s = None
        if stage == SEEDED:  # An epoch ends in the middle of a step, as most real ones do.
            uneven = Schedule(0, seeded.EPOCH_STEPS, watch.accumulation, leftover=watch.accumulation // 2)
            task = SeededTask(uneven, edits, written.sources, steps=seeded.STEPS)
        if candidate and self._usual_s:  # One that hangs must not take the budget with it. Compiling takes its time.
            patience_s = self._dispatcher.left_s() / 2 if "compile" in candidate else 0
            timeout_s = min(self.sweep.timeout, max(patience_s, 4 * self._usual_s + 15))
        return self.store.rows[self._run(point, stage, repeat, task, timeout_s).id]

    def _run(
        self, point: Point, stage: str, repeat: int, task: Task[TimeResult], timeout_s: float | None = None
    ) -> TrialRow:
        try:
            # A seeded run's second repeat must show what the first one's seed leaves open.
            row = self._dispatcher.time(point, task, 0 if stage == SEEDED else repeat, timeout_s)
        except BudgetSpent:
            raise OutOfTime from None
        row = replace(row, repeat=repeat, stage=stage, is_script=bool(self.sweep.script))
        self.store.log(row.id, row.result.log)
        if row.result.measured:
            note_settings(self.store, self.sweep, row.result.read)
        self.store.add([row])
        self._progress.finished(row)
        return row

    def _sound(self, row: TrialRow) -> TrialRow:
        if not row.result.measured:
            log = f"\nIts output is in {self.store.folder}/logs/{row.id}.log" * bool(row.result.log)
            raise OrchestratorError(f"The job cannot be tuned: {row.shown_error}{log}")
        return row

    @staticmethod
    def _trials_to_confirm(changes: int, suggestions: int) -> int:
        arms = 2 + changes * (changes > 1) if changes else 0
        return ROUNDS[0] * (arms + suggestions + (suggestions > 0))


def _rate(row: Row) -> float | str:
    return float(row["whole_run_samples_per_s"]) if row["status"] == "ok" else seeded.failure(row)
