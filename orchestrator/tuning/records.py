"""Where a bench keeps its trials, so that none is run twice."""

from dataclasses import replace
from typing import Protocol

from orchestrator.results.parquet import Row
from orchestrator.results.rows import TrialRow, trial_id
from orchestrator.results.store import Store
from orchestrator.runner.progress import Progress
from orchestrator.runner.resuming import note_settings
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep


class TrialRecords(Protocol):
    """A table of trials. A *stage* names what a trial was run for, such as the search or a confirmation."""

    def find(self, point: Point, stage: str, repeat: int) -> Row | None:
        """Return a stored trial, or None if it has yet to be run."""

    def add(self, trial: TrialRow, stage: str) -> Row:
        """Store a finished trial, and return it as it was stored."""


class TuneRecords:
    """The trials of `tune`, which it keeps in `trials.parquet` with their logs."""

    def __init__(self, sweep: Sweep, store: Store, progress: Progress) -> None:
        self.folder = store.folder
        self._sweep = sweep
        self._store = store
        self._progress = progress

    def find(self, point: Point, stage: str, repeat: int) -> Row | None:
        return self._store.rows.get(trial_id(point, repeat, stage))

    def add(self, trial: TrialRow, stage: str) -> Row:
        trial = replace(trial, stage=stage, is_script=bool(self._sweep.script))
        self._store.log(trial.id, trial.result.log)
        if trial.result.measured:
            note_settings(self._store, self._sweep, trial.result.read)
        self._store.add([trial])
        self._progress.finished(trial)
        return self._store.rows[trial.id]
