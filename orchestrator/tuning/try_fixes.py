"""`try_fixes`, as a preset of `tune`'s bench: no search, but each remedy for a point's causes alone, against the job.

Unlike `tune`, it also tries the remedies that change the global batch or the hardware. It patches no file and makes no
seeded run. `diagnosis.gains` works out the gains from `fixes.parquet`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.analysis.answers import CurvePoint
from orchestrator.diagnosis.summarize import to_try
from orchestrator.remedies.case import Case
from orchestrator.remedies.remedy import SIDE_EFFECTS
from orchestrator.remedies.table import REMEDIES, remedies_of
from orchestrator.results.parquet import Row
from orchestrator.results.rows import TrialRow
from orchestrator.results.schema import UNCHANGED
from orchestrator.results.store import Store, read_tables
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.profiles import schedule_for
from orchestrator.runner.progress import Progress
from orchestrator.spec.note import Note
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep
from orchestrator.tuning.bench import Bench
from orchestrator.tuning.candidates import Candidate
from orchestrator.tuning.confirmation import FIRST_ROUNDS
from orchestrator.tuning.space import Space
from orchestrator.tuning.survey import diagnose_briefly

PROFILE_S = 3.0
_STAGE = "fixes"


class _FixRecords:
    """The trials of one point's remedies in `fixes.parquet`, where a remedy's name stands in place of a stage."""

    def __init__(self, sweep: Sweep, store: Store, progress: Progress, point: Point) -> None:
        self.names: dict[str, str] = {}
        """Each remedy's name, by the id of the point that it makes."""
        self._is_script = bool(sweep.script)
        self._table = store.fixes
        self._word = store.word
        self._progress = progress
        self._fix_of = point.id
        self._rows = {(row["fix"], row["repeat"]): row for row in store.fixes.rows() if row["fix_of"] == point.id}

    def find(self, point: Point, stage: str, repeat: int) -> Row | None:
        return self._rows.get((self.names[point.id], repeat))

    def add(self, trial: TrialRow, stage: str) -> Row:
        name = self.names[trial.point.id]
        trial = replace(trial, fix=name, fix_of=self._fix_of, is_script=self._is_script)
        row = trial.columns(self._word)
        self._table.append([row])
        self._rows[name, trial.repeat] = row
        self._progress.finished(trial)
        return row

    def is_complete(self, rounds: int) -> bool:
        """Tell whether some remedies were tried, and each has its last round."""
        return bool(self._rows) and all((name, rounds - 1) in self._rows for name, _ in self._rows)

    def count_missing(self, rounds: int) -> int:
        """Return how many trials are still needed for every candidate to have `rounds` of them."""
        stored = [name for name, repeat in self._rows if repeat < rounds and name in self.names.values()]
        return rounds * len(self.names) - len(stored)


class _Comparison(NamedTuple):
    """One point's bench, and the candidates to time on it."""

    bench: Bench
    arms: list[Candidate]
    records: _FixRecords


def try_fixes(sweep: Sweep, store: Store, dispatcher: Dispatcher, progress: Progress, points: Sequence[Point]) -> None:
    """If the sweep asks for it, measure the remedies at those of these points that have a cost.

    It is a follow-up of `run_sweep`, so the points have been timed, and share one device.
    """
    if not sweep.try_fixes:
        return
    rounds = max(FIRST_ROUNDS, sweep.repeats or 0)
    by_id = {point.id: point for point in points}
    comparisons = []
    for measured, causes in to_try(read_tables(store.folder)):
        point = by_id.get(measured.point_id or "")
        if not point:
            continue
        records = _FixRecords(sweep, store, progress, point)
        if records.is_complete(rounds):
            continue
        bench = _bench(sweep, point, measured, causes, records, dispatcher, progress)
        fixes = _fixes(bench.space, dispatcher)
        if fixes:
            arms: Mapping[str, Candidate] = {UNCHANGED: {}, **fixes}
            records.names = {bench.space.point(arm).id: name for name, arm in arms.items()}
            comparisons.append(_Comparison(bench, list(arms.values()), records))

    if comparisons:
        _run(comparisons, rounds, points, dispatcher, progress)
    elif not list(store.fixes.rows()):
        progress.say(Note("progress.no_remedy_to_try"))


def _bench(
    sweep: Sweep,
    point: Point,
    measured: CurvePoint,
    causes: Sequence[str],
    records: _FixRecords,
    dispatcher: Dispatcher,
    progress: Progress,
) -> Bench:
    """Survey a point, and return a bench for the remedies of its causes.

    A script's whole run is timed, and a job's too where the restarts of its loader are a cost.
    """
    step_time_s = measured.step_time_s or 1
    survey_schedule = schedule_for(sweep.watch or PROFILE_S, step_time_s, measured.grad_accumulation or 1)
    diagnosis = diagnose_briefly(point, dispatcher, survey_schedule)
    case = diagnosis.case(point) if diagnosis else Case(point, step_time_s=step_time_s)
    schedule = None
    if diagnosis and (sweep.script or "loader_start" in causes):
        schedule = diagnosis.schedule
    space = Space(case, remedies_of(causes), allow=SIDE_EFFECTS)
    return Bench(sweep, space, schedule, records, dispatcher, progress)


def _fixes(space: Space, dispatcher: Dispatcher) -> dict[str, Candidate]:
    """Return, by its name among the fixes, the likeliest value of each remedy that works alone and fits the cluster."""
    fixes: dict[str, Candidate] = {}
    for dimension in space.dimensions:
        candidate = {dimension.name: dimension.values[0]}
        if not dimension.needs and not dispatcher.obstacle(space.point(candidate)):
            fixes[REMEDIES[dimension.name].fix] = candidate
    return fixes


def _run(
    comparisons: Sequence[_Comparison], rounds: int, points: Sequence[Point], dispatcher: Dispatcher, progress: Progress
) -> None:
    """Reserve workers for all the candidates, and time each comparison's candidates in `rounds` rounds."""
    progress.say(Note("progress.trying_remedies"))
    progress.expect(sum(comparison.records.count_missing(rounds) for comparison in comparisons))
    to_reserve = list(points)
    for bench, arms, _ in comparisons:
        to_reserve += [bench.space.point(arm) for arm in arms]
    dispatcher.use_for(to_reserve)
    for bench, arms, _ in comparisons:
        for number in range(rounds):
            bench.run_round(arms, _STAGE, number)
