"""Hands one trial at a time to an executor, holds it to its time, and sets it up again when part of it is lost."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Generic, TypeVar

from orchestrator.backends import lacking
from orchestrator.errors import OrchestratorError
from orchestrator.executors import Busy, Executor, Lost, classified
from orchestrator.measure.tasks import TimeTask
from orchestrator.node.scratch import check_room
from orchestrator.results.rows import TrialRow
from orchestrator.runner.progress import Progress
from orchestrator.runner.retakes import Retakes
from orchestrator.runner.withholding import Withholding
from orchestrator.secrets import redact
from orchestrator.spec.launch import Start, plain_launch
from orchestrator.spec.note import Note
from orchestrator.spec.placement import Placement
from orchestrator.spec.point import Point
from orchestrator.spec.result import TimeResult
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import DoesNotFit, place
from orchestrator.sweep.trials import needed_files, trial_of
from orchestrator.threads import in_background
from orchestrator.trial.trial import R_co, Task, Trial

T = TypeVar("T")

GRACE_S = (15.0, 60.0, 240.0)
"""For each attempt, how long past its timeout a trial's result may take. It grows, in case the node is only slow."""
ANSWER_S = 900.0  # for a cluster to start, to describe its nodes, or to import a framework
QUIET_WAIT_S = 45
LEAST_WAIT_S = 600  # for a reservation, unless the sweep's timeout is longer


class BudgetSpent(Exception):
    """The sweep's `budget` is over."""


@dataclass(frozen=True)
class Take(Generic[R_co]):
    """One run of a trial: its result and, unless it was skipped, where and when it ran."""

    result: R_co
    placement: Placement = field(default_factory=Placement)
    started_at: datetime | None = None
    trial_s: float | None = None


class Dispatcher:
    """Runs trials on an executor, with time limits and retries. Sweeps, `tune` and `doctor` all go through it."""

    def __init__(self, sweep: Sweep, executor: Executor, progress: Progress) -> None:
        self._sweep = sweep
        self._executor = executor
        self._progress = progress
        self.deadline = math.inf
        """When the budget ends, by `time.monotonic`. A call that runs past it raises `BudgetSpent`."""
        self._points: Sequence[Point] = ()
        self._ready = False
        self._retakes = Retakes(progress)
        self._withholding = Withholding(sweep)
        self._starts: dict[str, Start] = {}
        """How each script has asked to be started, by `_start_key`."""
        self.nodes = self._within(ANSWER_S, executor.nodes)
        self.executor_log = executor.log

    def obstacle(self, point: Point) -> str | None:
        """Return why the point cannot run on this cluster, or None if it can."""
        try:
            shares = place(point, self.nodes).shares
        except DoesNotFit as why:
            return point.obstacle or str(why)
        missing = {}
        for node in (share.node for share in shares if not share.node.imagined):
            need = lacking(point.backend, node.hardware.versions, point.tensor_parallel)
            if need:
                missing[node.address] = need
        if missing:
            return f"{point.backend} needs {min(missing.values())}, which is not installed on {', '.join(missing)}."
        return point.obstacle

    def use_for(self, points: Sequence[Point]) -> None:
        """Set the points for which to reserve workers when the next trial runs. They must share one kind of device."""
        if not {point.id for point in points} <= {point.id for point in self._points}:
            self._ready = False
        self._points = points

    def trial(self, point: Point, task: Task[R_co], repeat: int = 0, timeout_s: float | None = None) -> Trial[R_co]:
        """Build, without running it, the trial of a task at a point. `timeout_s` overrides the sweep's timeout."""
        trial = trial_of(self._sweep, point, task, repeat)
        return trial.with_resources(timeout_s=timeout_s) if timeout_s else trial

    def run(self, point: Point, task: Task[R_co], repeat: int = 0, timeout_s: float | None = None) -> R_co:
        """Do a task at a point, and return its result."""
        return self.take(point, self.trial(point, task, repeat, timeout_s)).result

    def time(self, point: Point, task: Task[TimeResult], repeat: int = 0, timeout_s: float | None = None) -> TrialRow:
        """Run a timing task and return its `TrialRow`. A disturbed trial may be repeated, and the calmest kept."""
        trial = self.trial(point, task, repeat, timeout_s)

        def row() -> TrialRow:
            take = self.take(point, trial)
            return TrialRow(point, repeat, take.result, take.placement, take.started_at, take.trial_s)

        def another_row() -> TrialRow | None:
            # What would end the sweep must not lose the take in hand. The next trial meets it too.
            with contextlib.suppress(BudgetSpent, OrchestratorError):
                return row()
            return None

        return self._retakes.best(row(), another_row)

    def take(self, point: Point, trial: Trial[R_co]) -> Take[R_co]:
        """Place and run a trial. If its script asks to be launched another way, rerun it so, and later ones too."""
        key = _start_key(trial)
        take = self._attempt(point, _started_as(trial, self._starts.get(key, "typed")))
        if take.result.start_again and key not in self._starts:
            self._starts[key] = take.result.start_again
            take = self._attempt(point, _started_as(trial, take.result.start_again))
        return take

    def left_s(self) -> float:
        """Return the seconds that are left of the budget."""
        return self.deadline - time.monotonic()

    def _attempt(self, point: Point, trial: Trial[R_co]) -> Take[R_co]:
        """Run the trial, and again after setting up anew if a worker or a node is lost."""
        for grace_s in GRACE_S:
            obstacle = trial.task.obstacle(trial.target) or self.obstacle(point)
            if obstacle:
                return Take(trial.task.result_type("skipped", obstacle))
            placement = place(point, self.nodes)
            try:
                return self._execute(trial.with_resources(placement=placement), grace_s)
            except Lost as error:
                cause = redact(str(error).strip())

            check_room()
            out_of_memory = "OutOfMemoryError" in cause or "low on memory" in cause  # Ray's own words
            if not out_of_memory:
                gist = cause.partition("\n")[0][:100].rstrip(".:")
                self._progress.say(Note("progress.worker_lost", cause=gist))
            self._ready = False
            self.nodes = self._within(ANSWER_S, self._executor.nodes)
            if out_of_memory:
                return Take(trial.task.result_type("oom", "Ray ended a worker: its node's memory was full."), placement)
        raise OrchestratorError(f"The cluster lost the same trial {len(GRACE_S)} times: {cause[-1500:]}")

    def _execute(self, trial: Trial[R_co], grace_s: float) -> Take[R_co]:
        """Run a placed trial once, reserving workers first if needed. It may take `grace_s` past its timeout."""
        if not self._ready:
            self._prepare()
        started_at = datetime.now(UTC)
        began = time.monotonic()
        result = self._within(_longest_s(trial) + grace_s, lambda: self._executor.run(trial))
        trial_s = time.monotonic() - began
        return Take(self._withholding.redacted(result), trial.resources.placement, started_at, trial_s)

    def _prepare(self) -> None:
        """Have the executor reserve and import what the announced points need, waiting while the cluster is busy."""
        unlike = {_needs(point): point for point in self._points if not self.obstacle(point)}
        trials = [
            self.trial(point, TimeTask()).with_resources(placement=place(point, self.nodes))
            for point in unlike.values()
        ]
        files = needed_files(self._sweep)
        limit_s = max(self._sweep.timeout, LEAST_WAIT_S)
        for wait_s in (QUIET_WAIT_S, limit_s):
            with contextlib.suppress(Busy):
                self._within(wait_s + ANSWER_S, self._executor.prepare, trials, files, wait_s)
                self._ready = True
                return
            if wait_s < limit_s:
                self._progress.say(Note("progress.cluster_busy", limit_s=limit_s))
        raise OrchestratorError(
            f"The cluster's workers were not free within {limit_s:g} s. `ray status` shows what holds them."
        )

    def _within(self, limit_s: float, call: Callable[..., T], *arguments: Any) -> T:
        """Return `call(*arguments)`, run in a thread. After `limit_s`, restart the executor and raise `Lost`.

        Raise `BudgetSpent` if the deadline comes first. The clock is kept here since a frozen process cannot time out.
        """
        left_s = self.left_s()
        if left_s <= 0:
            raise BudgetSpent
        future = in_background(lambda: call(*arguments))
        if not wait([future], min(limit_s, left_s)).done:
            if left_s < limit_s:
                raise BudgetSpent
            self._executor.restart()
            raise Lost(f"no answer after {limit_s:g} s, as from a frozen or swapping process")
        error = future.exception()
        if error:
            raise classified(error) from None
        return future.result()


def _start_key(trial: Trial[Any]) -> str:
    """Return a key that trials share if they are started in the same way. One worker may differ from several."""
    target, resources = trial.target, trial.resources
    return f"{target.launch_line} {target.backend} {resources.device} {resources.env} {resources.workers > 1}"


def _started_as(trial: Trial[R_co], start: Start) -> Trial[R_co]:
    return replace(trial, target=trial.target.started_as(start))


def _longest_s(trial: Trial[Any]) -> float:
    """Return a trial's time limit: its timeout, doubled if its launch line must first be run to find the script."""
    target = trial.target
    plain = not target.launch_line or plain_launch(target.launch_line, Path(target.folder))
    if plain and not target.always_follow_line:
        return trial.resources.timeout_s
    return 2 * trial.resources.timeout_s


def _needs(point: Point) -> tuple[Any, ...]:
    """Return a key that points share if they need the same reservation and the same imports."""
    reservation = (point.workers, point.nodes, point.cpus_per_worker, point.accelerator_type, point.gpu_type)
    return reservation, point.backend, point.tensor_parallel, str(point.env), str(point.options)
