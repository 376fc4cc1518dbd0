"""Tunes one point into a results folder: survey it, search, confirm, and write the patch."""

import contextlib
import time
from collections.abc import Collection
from dataclasses import replace

from orchestrator.errors import OrchestratorError
from orchestrator.executors import Executor
from orchestrator.results.folder import Folder
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.loop import opened
from orchestrator.runner.progress import Progress
from orchestrator.spec.note import Word
from orchestrator.sweep.model import Sweep
from orchestrator.tuning.answer import answer
from orchestrator.tuning.bench import Bench
from orchestrator.tuning.search import OutOfTime, Search
from orchestrator.tuning.space import Space, first_point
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
    """The folder stays locked until `held` is closed."""
    budget_s = sweep.budget or DEFAULT_BUDGET_S
    deadline = time.monotonic() + budget_s - spent_s
    dispatcher = Dispatcher(sweep, executor, progress)
    point = first_point(sweep, dispatcher)
    with opened(sweep, folder, dispatcher, [point], progress, retry_failed, held, word, tuning=True) as store:
        dispatcher.deadline = deadline
        dispatcher.use_for([point])
        bench = Bench(sweep, store, dispatcher, progress)
        try:
            diagnosis = bench.diagnose(point, budget_s)
            space = bench.space = Space(sweep, diagnosis, point, allow)
            before = bench.own_rate()
        except OutOfTime:
            raise OrchestratorError(
                f"The budget of {budget_s:g} s ran out before the job was timed. Give more, with --output {folder}"
            ) from None
        progress.say(f"Searching {', '.join(each.name for each in space.dimensions) or 'nothing: no remedy applies'}.")
        search = Search(space.dimensions, bench, sweep.seed)
        search.run()
        if search.best or search.promising:
            progress.say(f"Confirming {', '.join({**search.best, **search.promising})} afresh.")
            bench.begin_confirming(search.best, len(search.promising))
        confirmed = search.confirm()
        bench.begin_suggesting(search.best)
        tuned = answer(search, confirmed, search.confirm_suggestions(), bench, before)
        if not search.finished:
            spent = f"The budget ended the search. The same command with --output {folder} goes on."
            tuned = replace(tuned, warnings=(*tuned.warnings, spent))
        return tuned
