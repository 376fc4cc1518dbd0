"""Profiles each point beside its first trial, and takes the traces of `--trace`."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.analysis.stored_profile import StoredProfile
from orchestrator.backends import framework_of
from orchestrator.diagnosis.summarize import summarize
from orchestrator.errors import OrchestratorError
from orchestrator.measure.tasks import TimeTask
from orchestrator.profiling.pricing import FEWEST_STEPS
from orchestrator.profiling.rare import LONGEST
from orchestrator.profiling.task import ProfileResult, ProfileTask
from orchestrator.profiling.trace import TraceTask
from orchestrator.results.rows import TrialRow
from orchestrator.results.store import Store, read_tables
from orchestrator.runner.device_trace import trace_device
from orchestrator.runner.dispatcher import BudgetSpent, Dispatcher
from orchestrator.runner.progress import Progress
from orchestrator.spec.note import Note
from orchestrator.spec.point import Point
from orchestrator.spec.profile import Calm, Schedule
from orchestrator.spec.result import TimeResult
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.trials import profile_s

ENOUGH_STEPS = 200
CALM_S = 5.0  # for a profile in which nothing stirs
FEWEST_CALM_STEPS = 40  # Fewer show no trend.
HORIZON_STEPS = 128  # One profile of a curve looks so far, since libraries often do work every 100 steps.
EPOCHS = 2.5  # in a profile, so that two of their ends are seen
LONG_PAUSES = 0.1  # of the steady step
MOST_SPARINGS = 3  # times that a profile is taken again, without the branch that ended it
PATIENCE = 0.2  # of the timeout, for one forced branch
_UNFINISHED = "{}-watch.unfinished"


def schedule_for(seconds: float, step_time_s: float, accumulation: int) -> Schedule:
    """Plan a profile of this length, with epochs so short that two of them end within it.

    One epoch must still be enough to price a step, since many scripts train for no more.
    """
    epoch_steps = max(FEWEST_STEPS, math.ceil(seconds / EPOCHS / step_time_s))
    return Schedule(seconds, epoch_steps, accumulation)


class Profiles:
    """Times a sweep's trials, and profiles each point once to find its warm-up and its recurring costs."""

    def __init__(self, sweep: Sweep, store: Store, dispatcher: Dispatcher, progress: Progress) -> None:
        self._sweep = sweep
        self._store = store
        self._dispatcher = dispatcher
        self._progress = progress
        stored = store.whole_runs.rows()
        self._warm_up_steps = {row["point_id"]: row["settled_steps"] for row in stored}
        """The steps of warm-up to wait out, by the id of each point that has been profiled."""
        self._pause_share = {row["point_id"]: _pause_share(row) for row in stored}
        self._spared: dict[str, set[str]] = defaultdict(set)
        """By curve, the counters whose branches ended a profile when they were forced."""
        self._tasks: dict[str, dict[str, tuple[Point, ProfileTask]]] = defaultdict(dict)
        """By curve and point, the profiles that this run has taken."""
        self._held_back: dict[str, tuple[Note, ...]] = {}
        self.interruption: BaseException | None = None
        """What would have ended the sweep during a profile. The caller raises it once the trial's row is stored."""

    def time(self, point: Point, repeat: int, repeats: int) -> TrialRow:
        """Time a trial, and profile the point if it has no profile. Time it again if the warm-up proves longer.

        `repeat` is the trial's number, and `repeats` how many repeats its processes may take.
        """
        row = self._time(point, repeat, repeats)
        measured = row.result.measured
        if measured and point.id not in self._warm_up_steps and profile_s(self._sweep, point):
            try:
                indices = [step.step for step in row.result.steps if step.rank == 0 and not step.warmup]
                timed = range(min(indices, default=0), max(indices, default=0) + 1)
                profile = self._profile(point, repeat, measured.step_time_s, measured.counted_accumulation, timed)
                warm_up_steps = self._warm_up_steps[point.id]
                if warm_up_steps > timed.start:
                    self._progress.say(Note("progress.long_warm_up", steps=warm_up_steps))
                    row = self._time(point, repeat, repeats)
                row = replace(row, result=_with_memory_of(profile, row.result))
            except (BudgetSpent, KeyboardInterrupt, OrchestratorError) as interruption:
                self.interruption = interruption

        warnings = [*self._held_back.pop(point.id, ())]
        if self._pause_share.get(point.id, 0) > LONG_PAUSES:
            warnings.append(Note("trial.pauses_in_whole_run"))
        return replace(row, result=_with_warnings(row.result, warnings)) if warnings else row

    def catch_up(self, points: Sequence[Point]) -> None:
        """Profile the points whose profile was interrupted, and which have had no trial since."""
        logs = self._store.folder.names("logs")
        for point in points:
            first = self._store.row(point, 0)
            if first and first["status"] == "ok" and _UNFINISHED.format(point.id) in logs:
                self._profile(point, 0, first["step_time_s"], first.get("grad_accumulation"))

    def trace(self, points: Sequence[Point]) -> None:
        """Trace the least efficient of these points, and its baseline, unless that has been done."""
        chosen = self._worst_and_baseline(points)
        if not chosen:
            self._progress.say(Note("progress.nothing_to_trace"))
        for point in chosen:
            name = f"traces/{point.id}-{point.workers}-workers.json.gz"
            if self._store.folder.exists(name):
                continue
            result = self._dispatcher.run(point, TraceTask(self._warm_up_steps.get(point.id, 0)))
            self._store.add_trace(name, result.trace)
            if result.trace:
                self._progress.say(Note("progress.traced", folder=str(self._store.folder), name=name))
            else:
                self._progress.say(Note("progress.trace_failed", error=result.error))

    def _worst_and_baseline(self, points: Sequence[Point]) -> list[Point]:
        """Return the least efficient point that can be traced, and its curve's baseline, or an empty list."""
        traceable = {point.id: point for point in points if framework_of(point.backend).tracer}
        curves = summarize(read_tables(self._store.folder)).curves
        pairs = [(point, curve.baseline) for curve in curves for point in curve.measured if point.point_id in traceable]
        if not pairs:
            return []
        worst = min(pairs, key=lambda pair: (pair[0].efficiency or 1, -pair[0].workers))
        point_ids = dict.fromkeys(point.point_id for point in worst if point)
        return [traceable[point_id] for point_id in point_ids if point_id in traceable]

    def _time(self, point: Point, repeat: int, repeats: int) -> TrialRow:
        task = TimeTask(
            seconds=self._sweep.seconds,
            explain=self._sweep.explain,
            repeats=repeats,
            warm_up_steps=self._warm_up_steps.get(point.id, 0),
        )
        return self._dispatcher.time(point, task, repeat)

    def _profile(
        self, point: Point, repeat: int, step_time_s: float, accumulation: int | None, timed: range | None = None
    ) -> ProfileResult:
        """Take the point's profile, and then again any of its curve that did not reach work which another has met."""
        schedule = self._schedule(point, step_time_s, accumulation or point.grad_accumulation)
        task = ProfileTask(schedule, timed, patience_s=PATIENCE * self._sweep.timeout)
        of_curve = self._tasks[point.curve_id]
        of_curve[point.id] = (point, task)
        result = self._take(point, task, repeat)
        if result.whole_run:
            self._trace_device(point, step_time_s)

        for other, its_task in list(of_curve.values()):
            longer = self._reaching_all(other, its_task)
            if longer is not its_task:
                self._progress.say(Note("progress.watching_longer", workers=other.workers))
                self._take(other, longer, repeat)
                of_curve[other.id] = (other, longer)
        return result

    def _schedule(self, point: Point, step_time_s: float, accumulation: int) -> Schedule:
        """Plan the point's profile. Unless the user chose its length, it ends sooner if the job is calm."""
        seconds = profile_s(self._sweep, point)
        if self._sweep.watch:
            return schedule_for(seconds, step_time_s, accumulation)
        others = [self._store.profile(other) for other, _ in self._tasks[point.curve_id].values()]
        has_looked_far = any(row and row["watched_steps"] >= HORIZON_STEPS for row in others)
        calm_steps = FEWEST_CALM_STEPS if has_looked_far else HORIZON_STEPS
        calm_s = min(seconds, max(CALM_S, calm_steps * step_time_s))
        brief = schedule_for(calm_s, step_time_s, accumulation)
        return replace(brief, seconds=seconds, calm=Calm(calm_s, calm_steps), enough_steps=ENOUGH_STEPS)

    def _reaching_all(self, point: Point, task: ProfileTask) -> ProfileTask:
        """Return a task long enough to reach the work that the point's profile has missed, or else the same one."""
        row = self._store.profile(point)
        if not row:
            return task
        profile = StoredProfile.from_row(row)
        steps = [0.0]
        for other, _ in self._tasks[point.curve_id].values():
            other_row = self._store.profile(other)
            if other_row and other.id != point.id:
                steps += profile.steps_to_see(StoredProfile.from_row(other_row), other.workers / point.workers)
        affordable = [count for count in steps if count * profile.step_time_s <= LONGEST * task.schedule.seconds]
        if max(affordable) <= max(profile.steps, task.schedule.least_steps):
            return task
        return replace(task, schedule=replace(task.schedule, least_steps=math.ceil(max(affordable))))

    def _run(self, point: Point, task: ProfileTask, repeat: int) -> ProfileResult:
        """Run a profile. If a forced branch ends it, run it again without forcing that one."""
        spared = self._spared[point.curve_id]
        timeout_s = self._sweep.timeout + 2 * LONGEST * task.schedule.seconds
        for _ in range(MOST_SPARINGS):
            result = self._dispatcher.run(point, replace(task, spared=frozenset(spared)), repeat, timeout_s)
            if not result.forcing or result.status == "oom":
                return result
            spared.update(result.forcing)
            place = result.forcing[0].rpartition(":")[0]
            self._progress.say(Note("progress.branch_spared", place=place, error=_first_line(result.error)))
            self._store.log(f"{point.id}-watch", result.log)
        return self._dispatcher.run(point, replace(task, spared=None), repeat, timeout_s)

    def _take(self, point: Point, task: ProfileTask, repeat: int) -> ProfileResult:
        """Take a profile and store it. A marker in the folder shows while that is unfinished."""
        marker = f"logs/{_UNFINISHED.format(point.id)}"
        self._store.folder.write(marker, b"")
        result = self._run(point, task, repeat)
        self._store.folder.delete(marker)

        self._held_back[point.id] = result.held_back
        whole_run = result.whole_run
        if whole_run:
            self._store.add_profile(point, whole_run, result.sites)
            self._store.add_settings(point, result.settings)
            self._store.add_stacks(point.id, result.stacks)
            self._store.add_line_counts(point.id, result.line_counts)
            self._warm_up_steps[point.id] = whole_run.settled_steps
            self._pause_share[point.id] = _pause_share(whole_run._asdict())
        else:
            self._warm_up_steps.setdefault(point.id, 0)
            if result.status != "oom":  # That becomes the trial's own result.
                error = _first_line(result.error)
                self._progress.say(Note("progress.profile_failed", workers=point.workers, error=error))
            self._store.log(f"{point.id}-watch", result.log)
        return result

    def _trace_device(self, point: Point, step_time_s: float) -> None:
        traced = trace_device(point, step_time_s, self._warm_up_steps[point.id], self._dispatcher, self._progress)
        if traced:
            self._store.add_sites(point.id, traced.sites)
            if not traced.has_kernels:
                self._held_back[point.id] += (Note("trace.clocked"),)


def _with_memory_of(profile: ProfileResult, result: TimeResult) -> TimeResult:
    """Return a trial's result with the profile's peak memory if that is higher, or as `oom` if the profile was."""
    if profile.status == "oom":
        return TimeResult("oom", f"The steps fit, but not the whole run: {profile.error}", log=profile.log)
    measured = result.measured
    if not measured or profile.peak_memory_bytes <= (measured.peak_memory_bytes or 0):
        return result
    return replace(result, measured=replace(measured, peak_memory_bytes=profile.peak_memory_bytes))


def _pause_share(row: Mapping[str, Any]) -> float:
    """Return the pauses that the trials leave out, as a share of the steady step."""
    return float(min(row["other_s"], row["recurring_s"]) / row["step_time_s"])


def _first_line(error: str | None) -> str | None:
    return error.partition("\n")[0] if error else None


def _with_warnings(result: TimeResult, warnings: list[Note]) -> TimeResult:
    """Return the result with these warnings added, to it and to the further repeats that it holds."""
    if not result.measured:
        return result
    distinct = dict.fromkeys([*result.measured.warnings, *warnings])
    measured = replace(result.measured, warnings=tuple(distinct))
    return replace(result, measured=measured, more=[_with_warnings(repeat, warnings) for repeat in result.more])
