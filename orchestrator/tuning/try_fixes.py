"""`try_fixes`: each remedy for a point's causes against the unchanged job, in the same rounds."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from orchestrator.diagnosis.summarize import to_try
from orchestrator.measure.tasks import TimeTask
from orchestrator.remedies.remedy import Case, changed
from orchestrator.remedies.table import remedies_for
from orchestrator.results.rows import TrialRow
from orchestrator.results.schema import UNCHANGED
from orchestrator.results.store import Store, read_tables
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.profiles import schedule_for
from orchestrator.runner.progress import Progress
from orchestrator.spec.point import Point
from orchestrator.spec.result import TimeResult
from orchestrator.sweep.model import Sweep
from orchestrator.trial.trial import Task
from orchestrator.tuning.tasks import CandidateTask, EditedTimeTask, SurveyTask

ROUNDS = 3
WATCH_S = 3.0

Entrant = tuple[str, Point, Task[TimeResult]]
"""A remedy's name, its point, and what its trials are told."""


def try_fixes(
    sweep: Sweep,
    store: Store,
    dispatcher: Dispatcher,
    progress: Progress,
    points: Sequence[Point],
    labelled: Callable[[TrialRow], TrialRow],
) -> None:
    rounds = max(ROUNDS, sweep.repeats or 0)
    done = {(row["fix_of"], row["fix"], row["repeat"]) for row in store.fixes.rows()}
    by_id = {point.id: point for point in points}
    trials = []
    for found, causes in to_try(read_tables(store.folder)):
        point = by_id.get(found.point_id or "")
        if not point or _complete(done, point.id, rounds):
            continue
        entrants = list(
            _entrants(sweep, dispatcher, point, causes, found.step_time_s or 1, found.grad_accumulation or 1)
        )
        for repeat in range(rounds if entrants[1:] else 0):
            order = random.Random(f"{sweep.seed} {point.id} {repeat}").sample(entrants, len(entrants))
            trials += [(point.id, repeat, *entrant) for entrant in order if (point.id, entrant[0], repeat) not in done]
    if not trials:
        if not done:
            progress.say(
                "No remedy was tried: no point has a cost that a setting would mend. `orchestrator tune` tries all."
            )
        return
    progress.say("Trying the remedies.")
    progress.expect(len(trials))
    dispatcher.use_for([*points, *(trial[3] for trial in trials)])
    for point_id, repeat, name, point, task in trials:
        row = labelled(replace(dispatcher.time(point, task, repeat), fix=name, fix_of=point_id))
        store.fixes.append([row.columns(store.word)])
        progress.finished(row)


def _complete(done: set[tuple[str, str, int]], point_id: str, rounds: int) -> bool:
    names = {name for of, name, _ in done if of == point_id}
    return bool(names) and all((point_id, name, rounds - 1) in done for name in names)


def _entrants(
    sweep: Sweep, dispatcher: Dispatcher, point: Point, causes: Sequence[str], step_time_s: float, accumulation: int
) -> Iterator[Entrant]:
    """A script's whole run is timed, and a job's too where its loader restarts are the cost."""
    watch = schedule_for(sweep.watch or WATCH_S, step_time_s, accumulation)
    survey = dispatcher.run(point, SurveyTask(watch)).survey
    case, whole = (
        Case(point, survey, step_time_s=step_time_s),
        bool(survey and (sweep.script or "loader_start" in causes)),
    )
    yield UNCHANGED, point, CandidateTask(watch) if whole else TimeTask(seconds=sweep.seconds)
    for remedy, value in remedies_for(case, causes):
        change = remedy.change(case, value)
        lacking = remedy.needs and not all(each.facts.get(remedy.needs) for each in case.built(remedy.about))
        if (
            change
            and not lacking
            and (survey or not change.edits)
            and not dispatcher.obstacle(new := changed(point, [change]))
        ):
            its = replace(watch, accumulation=accumulation * new.grad_accumulation // point.grad_accumulation)
            if whole:
                yield remedy.fix, new, CandidateTask(its, change.edits)
            elif change.edits:
                yield remedy.fix, new, EditedTimeTask(seconds=sweep.seconds, edits=change.edits)
            else:
                yield remedy.fix, new, TimeTask(seconds=sweep.seconds)
