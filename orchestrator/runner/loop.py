"""Runs a sweep into a results folder: its trials, the links that they used, and then the remedies."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from orchestrator.errors import OrchestratorError
from orchestrator.executors import Executor
from orchestrator.guard import plan
from orchestrator.measure.tasks import TimeTask
from orchestrator.memory.planner import BACK_OFF, MemoryPlanner
from orchestrator.memory.task import MemoryResult, MemoryTask
from orchestrator.results.folder import Folder
from orchestrator.results.lock import locked
from orchestrator.results.rows import TrialRow
from orchestrator.results.store import Store, holds_results
from orchestrator.runner import hopeless, links
from orchestrator.runner.dispatcher import BudgetSpent, Dispatcher
from orchestrator.runner.profiles import Profiles
from orchestrator.runner.progress import Progress
from orchestrator.runner.resuming import note_settings, open_store, with_stored_threads
from orchestrator.runner.so_far import SoFar
from orchestrator.search.adaptive import adaptive
from orchestrator.search.grid import grid
from orchestrator.search.layouts import best_layout
from orchestrator.search.rounds import LOOKS, Request, expected_trials, has_layouts, looks
from orchestrator.spec.launch import without_variables
from orchestrator.spec.link import Rehearsal
from orchestrator.spec.note import Note, Word
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.spec.result import TimeResult
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.points import expand
from orchestrator.sweep.trials import profile_s, resources_at, target_at

MOST_IN_ONE_START = 3

FollowUp = Callable[[Sweep, Store, Dispatcher, Progress, Sequence[Point]], None]
"""More trials to run once the points of one device have been measured, while its workers are still held."""


def run_sweep(
    sweep: Sweep,
    folder: Folder,
    executor: Executor,
    progress: Progress,
    retry_failed: bool,
    held: contextlib.ExitStack,
    word: Word,
    rehearsals: Sequence[Rehearsal | None] = (None,),
    follow_ups: Sequence[FollowUp] = (),
) -> None:
    """Run those of the sweep's trials that the folder lacks. The folder stays locked until `held` is closed.

    `word` turns a note into a sentence. Every point is measured once under each of `rehearsals`.
    """
    dispatcher = Dispatcher(sweep, executor, progress)
    # First, since a cluster that cannot be used, or lacks the GPUs asked for, should leave no folder behind.
    points = expand(sweep, dispatcher.nodes)
    points = [point.rehearsed(links) for links in rehearsals for point in points]
    points = with_stored_threads(points, folder)
    with opened(sweep, folder, dispatcher, points, progress, retry_failed, held, word) as store:
        dispatcher.deadline = time.monotonic() + (sweep.budget or float("inf"))
        try:
            _Loop(sweep, store, dispatcher, progress).run(points, follow_ups)
        except BudgetSpent:
            progress.say(Note("progress.budget_spent", budget_s=sweep.budget, folder=str(folder)))


@contextlib.contextmanager
def opened(
    sweep: Sweep,
    folder: Folder,
    dispatcher: Dispatcher,
    points: Sequence[Point],
    progress: Progress,
    retry_failed: bool,
    held: contextlib.ExitStack,
    word: Word,
    tuning: bool = False,
) -> Iterator[Store]:
    """Lock the folder and yield its store. On exit, save the executor's log, and after Ctrl-C say how to resume."""
    _refuse_without_a_guard(sweep, dispatcher.nodes, points)
    held.enter_context(locked(folder))
    progress.say(Note("progress.writing", folder=str(folder)))
    store = open_store(folder, sweep, dispatcher.nodes, points, retry_failed, tuning, word)
    try:
        yield store
    except KeyboardInterrupt:
        if holds_results(folder):
            progress.say(Note("progress.interrupted", folder=str(folder)))
        raise
    finally:
        with contextlib.suppress(OrchestratorError):  # On a full disk, the error that led here says more.
            store.log("ray", dispatcher.executor_log())


def _refuse_without_a_guard(sweep: Sweep, nodes: Sequence[ClusterNode], points: Sequence[Point]) -> None:
    """Raise if the user's code would run and no node has a guard, unless the user has switched the guard off.

    Each trial would refuse too, but only after the results folder was made.
    """
    bare = sorted({node.address for node in nodes if not node.hardware.file_guard})
    if not bare or len(bare) < len({node.address for node in nodes}):  # The trials may never come to those.
        return
    for point in points:
        target = target_at(sweep, point)
        on_the_line, _ = without_variables(target.launch_line)
        choice = (resources_at(sweep, point).env | on_the_line).get(plan.CHOICE, "")
        if target.is_users_code and choice.strip().lower() != "none":
            raise OrchestratorError(plan.refusal(", ".join(bare)))


class _Loop:
    """Asks a search for trial after trial, and stores each result before it asks again."""

    def __init__(self, sweep: Sweep, store: Store, dispatcher: Dispatcher, progress: Progress) -> None:
        self.sweep = sweep
        self.store = store
        self.dispatcher = dispatcher
        self.progress = progress
        self.profiles = Profiles(sweep, store, dispatcher, progress)
        self.memory = MemoryPlanner(sweep, dispatcher.nodes, self._estimate, progress.say)
        self.largest: dict[str, Point] = {}
        """For each point whose batch is `max`, the point at the batch that really fitted."""
        self.shared_a_start = False
        self.can_run = any(row["status"] == "ok" for row in store.rows.values())

    def run(self, points: Sequence[Point], follow_ups: Sequence[FollowUp]) -> None:
        """Measure the points, one kind of device at a time, each followed by its traces and by `follow_ups`."""
        points = self._runnable(self._fitted(self._runnable(points)))
        fewest, most = expected_trials(points, self.sweep.repeats, self.sweep.search)
        done = self._announce_start(points, fewest)
        first_extra = max(fewest, done)
        for alike in _by_device(points):
            self.dispatcher.use_for(alike)
            so_far = SoFar(alike, self.sweep.search, self.store, self.progress)
            for request in self._requests(alike):
                if done == first_extra and done < most:
                    self._announce_more(done, most)
                self._measure(request, alike)
                so_far.tell()
                done += 1
            alike = [self.largest.get(point.id, point) for point in alike]
            self.profiles.catch_up(alike)
            if self.sweep.trace:
                self.profiles.trace(alike)
            for follow_up in follow_ups:
                follow_up(self.sweep, self.store, self.dispatcher, self.progress, alike)

    def _requests(self, points: Sequence[Point]) -> Iterator[Request]:
        """Return the trials to run: from `grid` if the sweep says so, else `best_layout` for layouts, or `adaptive`."""
        if self.sweep.search == "grid":
            return grid(points, self.store, repeats=self.sweep.repeats, seed=self.sweep.seed)
        search = best_layout if has_layouts(points) else adaptive
        return search(points, self.store, repeats=self.sweep.repeats, seed=self.sweep.seed)

    def _runnable(self, points: Sequence[Point]) -> list[Point]:
        """Return the points that can run, and store the others as skipped."""
        runnable, skipped = [], []
        for point in points:
            obstacle = self.dispatcher.obstacle(point)
            if not obstacle:
                runnable.append(point)
            elif not self.store.row(point, 0):
                skipped.append(self._labelled(TrialRow(point, 0, TimeResult("skipped", obstacle))))
        self.store.add(skipped)
        return runnable

    def _fitted(self, points: Sequence[Point]) -> list[Point]:
        """Return the points with memory estimates, `max` batches chosen, and an obstacle on any that cannot fit."""
        fitted = []
        for alike in _by_device(points):
            self.dispatcher.use_for(alike)
            fitted += self.memory.fitted(alike)
        return fitted

    def _announce_start(self, points: Sequence[Point], fewest: int) -> int:
        """Say what lies ahead, and return how many of the points' trials are stored already."""
        point_ids = {point.id for point in points}
        stored = sum(row["point_id"] in point_ids for row in self.store.rows.values())
        if stored:
            self.progress.say(Note("progress.resuming", trials=stored))
        if self.sweep.script and not any(point.priced_gpu or profile_s(self.sweep, point) for point in points):
            self.progress.say(Note("progress.not_profiled"))
        self.progress.expect(max(0, fewest - stored), within_s=self.dispatcher.left_s())
        return stored

    def _estimate(self, point: Point, task: MemoryTask) -> MemoryResult:
        self.progress.say(Note("progress.estimating_memory", points=len(task.configurations)))
        result = self.dispatcher.run(point, task)
        self.store.log("memory", result.log)
        return result

    def _trial(self, request: Request) -> TrialRow:
        """Time the requested trial. A `max` batch is reduced until its first trial fits, and later ones reuse it."""
        point = self.largest.get(request.point.id, request.point)
        repeat = request.repeat
        first = self.store.row(point, 0) if point.max_batch else None
        if first:
            point = self.largest[point.id] = self.memory.at_batch(point, first["batch_per_worker"])
        row = self.profiles.time(point, repeat, self._repeats_at_once(request))
        while point.max_batch and not first and row.result.status == "oom" and point.batch_per_worker > 1:
            self.progress.say(Note("progress.smaller_batch", batch=point.batch_per_worker))
            point = self.largest[point.id] = self.memory.at_batch(point, int(BACK_OFF * point.batch_per_worker))
            row = self.profiles.time(point, repeat, 1)
        return row

    def _announce_more(self, done: int, most: int) -> None:
        bounded = self.sweep.search != "adaptive"
        self.progress.say(Note("progress.more_trials", trials=most, bounded=bounded))
        self.progress.expect(most - done, at_most=bounded, within_s=self.dispatcher.left_s())

    def _measure(self, request: Request, points: Sequence[Point]) -> None:
        """Run and store a trial. After a success, time its link and solo worker; after a failure, maybe give up."""
        if request.skip:
            row = TrialRow(request.point, request.repeat, TimeResult("skipped", request.skip))
        else:
            row = self._trial(request)
        self._store(self._labelled(row))
        if self.profiles.interruption:
            raise self.profiles.interruption
        if row.result.status == "ok":
            self.can_run = True
            self._measure_link(request.point)
            self._measure_solo(row)
        elif row.result.status in hopeless.BROKEN and not self.can_run:
            self._stop_if_hopeless(row, points)

    def _store(self, row: TrialRow) -> None:
        """Store a trial's log and its row, and a row for each further repeat that its processes took."""
        rows = [row]
        for later, result in enumerate(row.result.more, 1):
            rows.append(replace(row, repeat=row.repeat + later, result=result, start_id=row.id, trial_s=None))
        if row.result.log:
            self.store.log(row.id, row.result.log)
        elif row.result.error:
            self.store.log(row.id, f"{row.result.error}\n")
        if row.result.measured:
            note_settings(self.store, self.sweep, row.result.read)
        self.store.add(rows)

        if row.result.more and not self.shared_a_start:
            self.shared_a_start = True
            self.progress.say(Note("progress.shared_start"))
        for stored in rows:
            self.progress.finished(stored)

    def _repeats_at_once(self, request: Request) -> int:
        """Return how many repeats one launch of a script may time, or 1 for a job.

        They end at the search's next decision, at a repeat that is stored already, or at `MOST_IN_ONE_START`.
        """
        if not self.sweep.script:
            return 1
        next_look = self.sweep.repeats or next((look for look in LOOKS if look > request.repeat), 0)
        most = min(next_look - request.repeat, MOST_IN_ONE_START)
        count = 1
        while count < most and not self.store.row(request.point, request.repeat + count):
            count += 1
        return count

    def _labelled(self, row: TrialRow) -> TrialRow:
        """Return the row with its `looks` and `is_script` filled in from the sweep."""
        return replace(row, looks=looks(self.sweep.repeats), is_script=bool(self.sweep.script))

    def _measure_link(self, point: Point) -> None:
        """Time and store a bare all-reduce for the point's placement and transport, unless that has been done."""
        placement = (point.device, links.transport_of(point), point.workers, point.nodes)
        if point.workers == 1 or point.rehearsal or placement in self.store.probed:
            return
        self.store.probed.add(placement)
        result = links.measure_link(self.dispatcher, point)
        self.store.log("links", f"{result.error}\n" if result.error else "")
        self.store.add_links(result.links)

    def _measure_solo(self, row: TrialRow) -> None:
        """Time one worker at this point's smaller batch, where its backend could not do so within the trial.

        Strong scaling is explained against that.
        """
        point = row.point
        windows = {timed.window for timed in row.result.diagnostics}
        if point.scaling == "weak" or point.workers == 1 or "replay" not in windows or "solo" in windows:
            return
        if point.tensor_parallel > 1:  # No one worker does a share of a layer.
            return
        alone = point.changed(workers=1, nodes=1, global_batch=point.global_batch // point.workers)
        result = self.dispatcher.time(alone, TimeTask(seconds=self.sweep.seconds, explain=True), row.repeat).result
        solo = [timed._replace(window="solo") for timed in result.diagnostics if timed.window == "replay"]
        self.store.add_diagnostics(row.id, solo)

    def _stop_if_hopeless(self, failed: TrialRow, points: Sequence[Point]) -> None:
        """Try the point least like the failed one, and end the sweep if it fails alike or there is none to try."""
        other = hopeless.second_chance(self.sweep, failed, points)
        if other:
            result = self.dispatcher.run(other, TimeTask(seconds=self.sweep.seconds))
            if not hopeless.fail_alike(failed.result, result):
                self.can_run = result.status == "ok"
                return
        hopeless.give_up(failed, self.store.folder)


def _by_device(points: Sequence[Point]) -> list[list[Point]]:
    """Group the points by device, since a worker group holds only one kind."""
    groups: dict[str, list[Point]] = {}
    for point in points:
        groups.setdefault(point.device, []).append(point)
    return list(groups.values())
