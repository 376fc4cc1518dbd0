"""Gives the search its figures: from the folder where a trial is stored, and else by running it."""

import contextlib
import json
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from orchestrator.analysis.cautions import gist
from orchestrator.errors import OrchestratorError
from orchestrator.remedies import patch
from orchestrator.remedies.remedy import changed
from orchestrator.results.parquet import Row
from orchestrator.results.rows import TrialRow, trial_id
from orchestrator.results.store import Store
from orchestrator.runner.dispatcher import BudgetSpent, Dispatcher
from orchestrator.runner.progress import Progress
from orchestrator.runner.resuming import note_settings
from orchestrator.runner.surveying import Diagnosis, diagnosis, watch_of
from orchestrator.runner.tuning.space import Space
from orchestrator.search.tuning import ROUNDS, Candidate, OutOfTime
from orchestrator.spec.point import Point
from orchestrator.spec.tuning import Tuning, digest
from orchestrator.spec.watch import Watch
from orchestrator.sweep.model import Sweep

SURVEY = "survey.json"
SEEDED_STEPS, SEEDED_EPOCH_STEPS = 16, 8
ROUNDING = 1e-4
_STORED = TypeAdapter(Diagnosis)


class Bench:
    space: Space

    def __init__(self, sweep: Sweep, store: Store, dispatcher: Dispatcher, progress: Progress) -> None:
        self.sweep, self.store, self._dispatcher, self._progress = sweep, store, dispatcher, progress
        self.patching = True
        self.warnings: list[str] = []
        self._usual_s, self._confirming = 0.0, ""

    def diagnose(self, point: Point, budget_s: float) -> Diagnosis:
        """Stored, unless a file has changed by so much as a comment, which moves its lines."""
        if self.store.folder.exists(SURVEY):
            found = _STORED.validate_json(self.store.folder.read(SURVEY))
            home = self.sweep.base_dir / found.survey.folder
            if all(
                not (home / f).is_file() or digest((home / f).read_bytes()) == d
                for f, d in found.survey.digests.items()
            ):
                return found
        first = self._sound(self._run(point, "first", 0))
        trial_s = self.sweep.watch or self.sweep.seconds or min(max(1.0, budget_s / 100), 5.0)
        measured = first.result.measured
        assert measured
        accumulation = measured.counted_accumulation or point.grad_accumulation
        long = watch_of(max(trial_s, min(15.0, budget_s / 30)), measured.step_time_s, accumulation)
        surveyed = self._sound(self._run(point, "survey", 0, watch=long, tuning=Tuning(survey=True)))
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

    def affords(self, candidate: Candidate, best: Candidate) -> bool:
        if trial_id(self._point(candidate), 0, "search") in self.store.rows:
            return True
        left = int(self._dispatcher.left_s() / self._usual_s)
        self._progress.expect(left, at_most=True, within_s=self._dispatcher.left_s())
        return left > self._trials_to_confirm(len(best)) + 3

    def differs(self, candidate: Candidate) -> str | None:
        if not math.isfinite(self._row(candidate, "search", 0).get("loss") or 0) and math.isfinite(
            self._row({}, "search", 0).get("loss") or 0
        ):
            return "the loss is no longer finite"
        plain = {name: value for name, value in candidate.items() if self.space.must_keep_results(name)}
        return self.apart(plain, {}) if plain else None

    def apart(self, candidate: Candidate, other: Candidate, patched: bool = False) -> str | None:
        """How their seeded runs differ, by more than rounding and by more than the job differs from itself."""
        ours, theirs = self._row(candidate, "seeded-patch" if patched else "seeded", 0), self._row(other, "seeded", 0)
        if theirs["status"] != "ok":
            self.warnings.append(f"Losses were not compared, since the seeded run failed: {gist(theirs['error'])}")
            return None
        if ours["status"] != "ok":
            return _why(ours)
        if (distance := _distance(ours, theirs)) <= ROUNDING:
            return None
        again = self._row(other, "seeded", 1)
        if again["status"] == "ok" and distance <= 3 * _distance(again, theirs):
            self.warnings.append("Two seeded runs of the job differ, so only a gross change of results would be seen.")
            return None
        losses = (
            f": loss {ours.get('loss', math.nan):.6g} against {theirs.get('loss', math.nan):.6g}"
            if ours.get("loss") != theirs.get("loss")
            else ""
        )
        return f"changes the results of a seeded run{losses}"

    def begin_confirming(self, best: Candidate) -> None:
        """The patch must do what was done from outside."""
        self._progress.expect(self._trials_to_confirm(len(best)))
        with contextlib.suppress(OutOfTime):
            if self.patch(best).sources and (why := self.apart(best, best, patched=True)):
                self.patching = False
                self.warnings.append(f"The changes are given as lines to add, since the patched copy {why}")
        self._confirming = f"confirm-{self._point(best).id[:6]}"

    def afresh(self, arms: Sequence[Candidate], round_: int) -> list[float | str]:
        order = random.Random(f"{self.sweep.seed} {round_}").sample(range(len(arms)), len(arms))
        rates = {index: _rate(self._row(arms[index], self._confirming, round_)) for index in order}
        return [rates[index] for index in range(len(arms))]

    def patch(self, candidate: Candidate) -> patch.Patch:
        changes = self.space.changes(candidate)
        if not self.patching:
            return patch.Patch(left=[edit for change in changes for edit in change.edits])
        return patch.write(changes, self.space.diagnosis.survey, self.sweep.base_dir)

    def _point(self, candidate: Candidate) -> Point:
        return changed(self.space.case.point, self.space.changes(candidate))

    def _row(self, candidate: Candidate, stage: str, repeat: int) -> Row:
        point, watch = self._point(candidate), self.space.diagnosis.watch
        if stored := self.store.rows.get(trial_id(point, repeat, stage)):
            return stored
        if stage in ("search", "seeded"):
            tuning = Tuning(tuple(edit for change in self.space.changes(candidate) for edit in change.edits))
        else:
            written = self.patch(candidate)
            tuning = Tuning(tuple(written.left), written.sources)
        if "micro_batch" in candidate:
            watch = replace(watch, accumulation=math.prod(self.space.case.micro_batches) // candidate["micro_batch"])
        more: dict[str, Any] = {"tuning": tuning, "watch": watch}
        if stage.startswith("seeded"):
            more |= {
                "watch": Watch(0, SEEDED_EPOCH_STEPS, watch.accumulation),
                "steps": SEEDED_STEPS,
                "seed": self.sweep.seed,
            }
        if candidate and self._usual_s:  # One that hangs must not take the budget with it. Compiling takes its time.
            patience_s = self._dispatcher.left_s() / 2 if "compile" in candidate else 0
            more["timeout_s"] = min(self.sweep.timeout, max(patience_s, 4 * self._usual_s + 15))
        return self.store.rows[self._run(point, stage, repeat, **more).id]

    def _run(self, point: Point, stage: str, repeat: int, **changes: Any) -> TrialRow:
        try:
            row = self._dispatcher.run(point, repeat, explain=False, **changes)
        except BudgetSpent:
            raise OutOfTime from None
        row = replace(row, stage=stage, is_script=bool(self.sweep.script))
        self.store.log(row.id, row.result.log)
        if row.result.measured:
            note_settings(self.store, self.sweep, row.result.read)
        self.store.add([row])
        self._progress.finished(row)
        return row

    def _sound(self, row: TrialRow) -> TrialRow:
        if not row.result.measured:
            log = f"\nIts output is in {self.store.folder}/logs/{row.id}.log" * bool(row.result.log)
            raise OrchestratorError(f"The job cannot be tuned: {row.columns()['error']}{log}")
        return row

    @staticmethod
    def _trials_to_confirm(changes: int) -> int:
        return 1 + ROUNDS[0] * (2 + changes * (changes > 1)) if changes else 0


def _rate(row: Row) -> float | str:
    return float(row["whole_run_samples_per_s"]) if row["status"] == "ok" else _why(row)


def _why(row: Row) -> str:
    outcome = {"oom": "ran out of memory", "timeout": "hung", "skipped": "cannot run"}.get(row["status"], "crashed")
    return f"{outcome}: {gist(row['error'])}"


def _distance(one: Row, other: Row) -> float:
    """Of the last losses, and of most weights: Adam turns rounding into whole steps where a gradient is near zero."""
    found = [0.0]
    if one.get("loss") is not None and other.get("loss") is not None:
        found.append(abs(one["loss"] - other["loss"]) / max(abs(other["loss"]), 0.01))
    ours, theirs = (np.array(json.loads(row.get("weights") or "[]")) for row in (one, other))
    if len(ours) == len(theirs) > 0:
        found.append(10 * np.quantile(abs(ours - theirs), 0.75) / (np.median(abs(theirs)) + 1e-3))
    return float(np.nan_to_num(np.max(found), nan=np.inf))
