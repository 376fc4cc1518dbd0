"""Tunes one point into a results folder: survey it, search, confirm, and write the patch."""

import contextlib
import time
from collections.abc import Collection

from orchestrator.errors import OrchestratorError
from orchestrator.executors import Executor
from orchestrator.results.folder import Folder
from orchestrator.runner.dispatcher import BudgetSpent, Dispatcher
from orchestrator.runner.loop import opened
from orchestrator.runner.progress import Progress
from orchestrator.spec.note import Note, Word
from orchestrator.sweep.model import Sweep
from orchestrator.tuning.answer import answer
from orchestrator.tuning.bench import Baseline, Bench
from orchestrator.tuning.confirmation import Confirmation, trials_to_confirm
from orchestrator.tuning.point import first_point
from orchestrator.tuning.records import TuneRecords
from orchestrator.tuning.search import Search
from orchestrator.tuning.space import Space
from orchestrator.tuning.survey import diagnose
from orchestrator.tuning.tuned import Tuned

DEFAULT_BUDGET_S = 600.0


def tune_sweep(
    sweep: Sweep,
    folder: Folder,
    executor: Executor,
    progress: Progress,
    allow: Collection[str],
    held: contextlib.ExitStack,
    word: Word,
    retry_failed: bool = False,
    spent_s: float = 0,
) -> Tuned:
    """Tune a sweep's one point, within its budget less `spent_s`. The folder stays locked until `held` is closed."""
    budget_s = sweep.budget or DEFAULT_BUDGET_S
    deadline = time.monotonic() + budget_s - spent_s
    dispatcher = Dispatcher(sweep, executor, progress)
    point = first_point(sweep, dispatcher)
    with opened(sweep, folder, dispatcher, [point], progress, retry_failed, held, word, tuning=True) as store:
        dispatcher.deadline = deadline
        dispatcher.use_for([point])
        records = TuneRecords(sweep, store, progress)
        try:
            diagnosis = diagnose(sweep, point, dispatcher, records, progress, budget_s)
            space = Space.of_sweep(sweep, point, diagnosis, allow)
            bench = Bench(sweep, space, diagnosis.schedule, records, dispatcher, progress)
            baseline = bench.baseline()
        except BudgetSpent:
            raise OrchestratorError(
                f"The budget of {budget_s:g} s ran out before the job was timed. Give more, with --output {folder}"
            ) from None
        return _search_and_confirm(bench, baseline, folder, progress)


def _search_and_confirm(bench: Bench, baseline: Baseline, folder: Folder, progress: Progress) -> Tuned:
    names = tuple(dimension.name for dimension in bench.space.dimensions)
    progress.say(Note("progress.searching", remedies=names))
    standings = Search(bench.space.dimensions, bench, bench.sweep.seed).run()

    if standings.best or standings.promising:
        progress.say(Note("progress.confirming", remedies=tuple({**standings.best, **standings.promising})))
        progress.expect(trials_to_confirm(standings))
    confirmation = Confirmation(standings, bench)
    confirmed = confirmation.confirm_best()
    suggested = confirmation.confirm_suggestions()
    return answer(bench, folder, baseline, standings, confirmed, suggested)
