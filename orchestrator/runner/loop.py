"""Runs a sweep into a results folder: its trials, the links that they used, and then the remedies."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from orchestrator.analysis.words import counted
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
from orchestrator.runner import links
from orchestrator.runner.dispatcher import BudgetSpent, Dispatcher
from orchestrator.runner.profiles import Profiles
from orchestrator.runner.progress import Progress
from orchestrator.runner.resuming import note_settings, open_store
from orchestrator.search.adaptive import adaptive
from orchestrator.search.grid import grid
from orchestrator.search.layouts import best_layout
from orchestrator.search.rounds import LOOKS, Request, expected_trials, has_layouts, looks
from orchestrator.spec.launch import without_variables
from orchestrator.spec.link import Rehearsal
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.point import Point
from orchestrator.spec.result import TimeResult
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.points import expand
from orchestrator.sweep.trials import profile_s, resources_at, target_at

MOST_IN_ONE_START = 3
BROKEN = ("failed", "timeout")
_ABOUT_WORKERS = re.compile(r"world|rank|process|worker|gpu|device|distrib|mesh|shard|parallel|divi", re.IGNORECASE)

FollowUp = Callable[[Sweep, Store, Dispatcher, Progress, Sequence[Point]], None]
"""More trials to run once the points of one device have been measured, while its workers are still held."""


def run_sweep(
    sweep: Sweep,
    folder: Folder,
    executor: Executor,
    progress: Progress,
    retry_failed: bool,
    held: contextlib.ExitStack,
    rehearsals: Sequence[Rehearsal | None] = (None,),
    follow_up: FollowUp | None = None,
) -> None:
    """The folder stays locked until `held` is closed."""
    dispatcher = Dispatcher(sweep, executor, progress)
    # First, since a cluster that cannot be used, or lacks the GPUs asked for, should leave no folder behind.
    points = expand(sweep, dispatcher.nodes)
    points = [replace(point, rehearsal=links) for links in rehearsals for point in points]
    with opened(sweep, folder, dispatcher, points, progress, retry_failed, held) as store:
        dispatcher.deadline = time.monotonic() + (sweep.budget or float("inf"))
        try:
            _Loop(sweep, store, dispatcher, progress).run(points, follow_up)
        except BudgetSpent:
            progress.say(f"The budget of {sweep.budget:g} s is spent. The same command with --output {folder} goes on.")


@contextlib.contextmanager
def opened(
    sweep: Sweep,
    folder: Folder,
    dispatcher: Dispatcher,
    points: Sequence[Point],
    progress: Progress,
    retry_failed: bool,
    held: contextlib.ExitStack,
    tuning: bool = False,
) -> Iterator[Store]:
    _refuse_without_a_guard(sweep, dispatcher.nodes, points)
    held.enter_context(locked(folder))
    progress.say(f"Writing to {folder}")
    store = open_store(folder, sweep, dispatcher.nodes, points, retry_failed, tuning)
    try:
        yield store
    except KeyboardInterrupt:
        if holds_results(folder):
            progress.say(f"Interrupted. Finished trials are kept: to go on, run again with --output {folder}")
        raise
    finally:
        with contextlib.suppress(OrchestratorError):  # On a full disk, the error that led here says more.
            store.log("ray", dispatcher.executor_log())


def _refuse_without_a_guard(sweep: Sweep, nodes: Sequence[ClusterNode], points: Sequence[Point]) -> None:
    """Each trial would refuse too. This says so before there is a results folder."""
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
    def __init__(self, sweep: Sweep, store: Store, dispatcher: Dispatcher, progress: Progress) -> None:
        self.sweep, self.store, self.dispatcher, self.progress = sweep, store, dispatcher, progress
        self.profiles = Profiles(sweep, store, dispatcher, progress)
        self.memory = MemoryPlanner(sweep, dispatcher.nodes, self._estimate, progress.say)
        self.largest: dict[str, Point] = {}
        self.shared_a_start = False
        self.can_run = any(row["status"] == "ok" for row in store.rows.values())

    def run(self, points: Sequence[Point], follow_up: FollowUp | None) -> None:
        points = self._runnable(points)
        fitted = []
        for alike in _by_device(points):
            self.dispatcher.use_for(alike)
            fitted += self.memory.fitted(alike)
        points = self._runnable(fitted)
        ids = {point.id for point in points}
        stored = sum(row["point_id"] in ids for row in self.store.rows.values())
        if stored:
            self.progress.say(f"Resuming after {stored} trials.")
        if self.sweep.script and not any(profile_s(self.sweep, point) for point in points):
            self.progress.say("With `explain` off only the first steps are seen: a warm-up may pass for steady.")
        fewest, most = expected_trials(points, self.sweep.repeats, self.sweep.search)
        self.progress.expect(max(0, fewest - stored), within_s=self.dispatcher.left_s())
        done = stored
        for alike in _by_device(points):
            self.dispatcher.use_for(alike)
            search = grid if self.sweep.search == "grid" else best_layout if has_layouts(alike) else adaptive
            for request in search(alike, self.store, repeats=self.sweep.repeats, seed=self.sweep.seed):
                if done == max(fewest, stored) < most:
                    self._announce_more(done, most)
                self._measure(request, alike)
                done += 1
            alike = [self.largest.get(point.id, point) for point in alike]
            self.profiles.catch_up(alike)
            if self.sweep.trace:
                self.profiles.trace(alike)
            if follow_up:
                follow_up(self.sweep, self.store, self.dispatcher, self.progress, alike)

    def _runnable(self, points: Sequence[Point]) -> list[Point]:
        """The others are stored as skipped."""
        obstacles = {point.id: self.dispatcher.obstacle(point) for point in points}
        skipped = [p for p in points if obstacles[p.id] and not self.store.row(p, 0)]
        self.store.add([self._labelled(TrialRow(p, 0, TimeResult("skipped", obstacles[p.id]))) for p in skipped])
        return [point for point in points if not obstacles[point.id]]

    def _estimate(self, point: Point, task: MemoryTask) -> MemoryResult:
        self.progress.say(f"Estimating the memory of {counted(len(task.configurations), 'point')}.")
        result = self.dispatcher.run(point, task)
        self.store.log("memory", result.log)
        return result

    def _trial(self, request: Request) -> TrialRow:
        """A batch of `max` shrinks until its first trial fits, and stays so."""
        point, repeat = self.largest.get(request.point.id, request.point), request.repeat
        first = self.store.row(point, 0) if point.max_batch else None
        if first:
            point = self.largest[point.id] = self.memory.at_batch(point, first["batch_per_worker"])
        row = self.profiles.time(point, repeat, self._repeats_at_once(request))
        while point.max_batch and not first and row.result.status == "oom" and point.batch_per_worker > 1:
            self.progress.say(f"A batch of {point.batch_per_worker} ran out of memory. Trying a smaller one.")
            point = self.largest[point.id] = self.memory.at_batch(point, int(BACK_OFF * point.batch_per_worker))
            row = self.profiles.time(point, repeat, 1)
        return row

    def _announce_more(self, done: int, most: int) -> None:
        bounded = self.sweep.search != "adaptive"
        extent = "at most" if bounded else "or, if the job is noisy, more"
        self.progress.say(
            f"Some answers are still open, so the sweep goes on, to about {most} trials {extent}. "
            "Ctrl-C keeps what is measured; `repeats` and `budget` set limits."
        )
        self.progress.expect(most - done, at_most=bounded, within_s=self.dispatcher.left_s())

    def _measure(self, request: Request, points: Sequence[Point]) -> None:
        point, repeat = request.point, request.repeat
        skipped = request.skip and TrialRow(point, repeat, TimeResult("skipped", request.skip))
        row = self._labelled(skipped or self._trial(request))
        rows = [row] + [
            replace(row, repeat=repeat + later, result=result, start_id=row.id, trial_s=None)
            for later, result in enumerate(row.result.more, 1)
        ]
        self.store.log(row.id, row.result.log or (f"{row.result.error}\n" if row.result.error else ""))
        if row.result.measured:
            note_settings(self.store, self.sweep, row.result.read)
        self.store.add(rows)
        if row.result.more and not self.shared_a_start:
            self.shared_a_start = True
            self.progress.say(
                "The script is slow to start, so one start serves several repeats. The intervals allow for it."
            )
        for each in rows:
            self.progress.finished(each)
        if self.profiles.interruption:
            raise self.profiles.interruption
        if row.result.status == "ok":
            self.can_run = True
            self._measure_link(point)
            self._measure_solo(row)
        elif row.result.status in BROKEN and not self.can_run:
            self._stop_if_hopeless(row, points)

    def _repeats_at_once(self, request: Request) -> int:
        """Of a script: up to the next time that its curve is judged, and none that is stored already."""
        last = self.sweep.repeats or next((look for look in LOOKS if look > request.repeat), 0)
        later = range(request.repeat + 1, min(last, request.repeat + MOST_IN_ONE_START) if self.sweep.script else 0)
        return 1 + len(list(takewhile(lambda repeat: not self.store.row(request.point, repeat), later)))

    def _labelled(self, row: TrialRow) -> TrialRow:
        return replace(row, looks=looks(self.sweep.repeats), is_script=bool(self.sweep.script))

    def _measure_link(self, point: Point) -> None:
        """Once for each placement and transport, beside its first trial, so that a sweep cut short has it too."""
        placement = (point.device, links.transport_of(point), point.workers, point.nodes)
        if point.workers == 1 or point.rehearsal or placement in self.store.probed:
            return
        self.store.probed.add(placement)
        result = links.measure_link(self.dispatcher, point)
        self.store.log("links", f"{result.error}\n" if result.error else "")
        self.store.add_links(result.links)

    def _measure_solo(self, row: TrialRow) -> None:
        """Strong scaling is explained against one worker at this smaller batch, which some backends cannot run."""
        point, windows = row.point, {each.window for each in row.result.diagnostics}
        if point.scaling == "weak" or point.workers == 1 or "replay" not in windows or "solo" in windows:
            return
        if point.tensor_parallel > 1:  # No one worker does a share of a layer.
            return
        alone = point.changed(workers=1, nodes=1, global_batch=point.global_batch // point.workers)
        found = self.dispatcher.time(
            alone, TimeTask(seconds=self.sweep.seconds, explain=True), row.repeat
        ).result.diagnostics
        self.store.add_diagnostics(row.id, [each._replace(window="solo") for each in found if each.window == "replay"])

    def _stop_if_hopeless(self, row: TrialRow, points: Sequence[Point]) -> None:
        """Nothing has run yet. The job cannot run at all if the point least like this one fails in the same way."""
        settings = row.point.columns().items()
        other = max(points, key=lambda p: (sum(item not in settings for item in p.columns().items()), -p.workers))
        # A script is slow to start. It gets a second start only if that would give it something else to work with.
        ours, theirs = ((target_at(self.sweep, p).launch_line, p.env, p.backend) for p in (row.point, other))
        same = self.sweep.script and ours == theirs
        if other is not row.point and (not same or _ABOUT_WORKERS.search(_own_words(row.result))):
            result = self.dispatcher.run(other, TimeTask(seconds=self.sweep.seconds))
            if result.status not in BROKEN or _signature(result) != _signature(row.result):
                self.can_run = result.status == "ok"
                return
        headline, _, details = row.columns()["error"].partition("\n")
        repeats_itself = "Traceback" in details and headline.rpartition(": ")[2][:80] in details
        shown = details if repeats_itself else f"{headline}\n{details}".strip()
        log = f"{self.store.folder}/logs/{row.id}.log"
        raise OrchestratorError(f"The job cannot run, so the sweep stops here.\n{shown}\nIts output is in {log}")


def _by_device(points: Sequence[Point]) -> list[list[Point]]:
    """A worker group has one kind."""
    return [[p for p in points if p.device == device] for device in dict.fromkeys(point.device for point in points)]


def _signature(result: TimeResult) -> str:
    """What two trials that fail alike share: the error's first line, less the rank and any figures."""
    return re.sub(r"^[\w ]+ on \S+: |\d+", "", (result.error or "").partition("\n")[0])


def _own_words(result: TimeResult) -> str:
    """An error, less the paths of its traceback."""
    return re.sub(r'File ".*', "", result.error or "")
