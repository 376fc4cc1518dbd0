"""Hands one trial at a time to an executor, holds it to its time, and sets it up again when part of it is lost."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace
from datetime import UTC, datetime
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.backends import lacking
from orchestrator.errors import OrchestratorError
from orchestrator.executors import Busy, Executor, Lost, explained
from orchestrator.node.scratch import check_room
from orchestrator.results.rows import TrialRow
from orchestrator.runner.progress import Progress
from orchestrator.runner.retakes import Retakes
from orchestrator.runner.withholding import Withholding
from orchestrator.secrets import redact
from orchestrator.spec.launch import plain_launch
from orchestrator.spec.point import Point
from orchestrator.spec.result import TrialResult
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import DoesNotFit, place
from orchestrator.sweep.trials import needed_files, started_as, trial_of
from orchestrator.threads import in_background
from orchestrator.trial.trial import Start, Trial

T = TypeVar("T")

GRACE_S = (15.0, 60.0, 240.0)
"""For each attempt: how long past its timeout a trial's result may take. It grows, in case the node is only slow."""
ANSWER_S = 900.0  # for a cluster to start, to describe its nodes, or to import a framework
QUIET_WAIT_S = 45
LEAST_WAIT_S = 600  # for a reservation, unless the sweep's timeout is longer


class BudgetSpent(Exception):
    """The sweep's `budget` is over."""


class Dispatcher:
    def __init__(self, sweep: Sweep, executor: Executor, progress: Progress) -> None:
        self._sweep, self._executor, self._progress = sweep, executor, progress
        self.deadline = math.inf
        """On the monotonic clock. A call that passes it raises `BudgetSpent`."""
        self._points: Sequence[Point] = ()
        self._ready = False
        self._retakes = Retakes(progress)
        self._withholding = Withholding(sweep)
        self._starts: dict[tuple[str, bool], Start] = {}
        """How each script has asked to be started: alone, and on several workers."""
        self.nodes = self._within(ANSWER_S, executor.nodes)
        self.executor_log = executor.log

    def obstacle(self, point: Point) -> str | None:
        try:
            nodes = [share.node for share in place(point, self.nodes).shares if not share.node.imagined]
        except DoesNotFit as why:
            return point.obstacle or str(why)
        needs = {node.address: lacking(point.backend, node.hardware.versions, point.tensor_parallel) for node in nodes}
        if bare := {address: need for address, need in needs.items() if need}:
            return f"{point.backend} needs {min(bare.values())}, which is not installed on {', '.join(bare)}."
        return point.obstacle

    def use_for(self, points: Sequence[Point]) -> None:
        """Trials to come are of these points, which share one device. Nothing is reserved until the first runs."""
        held = {point.id for point in self._points}.issuperset(point.id for point in points)
        self._points, self._ready = points, self._ready and held

    def run(self, point: Point, repeat: int = 0, **changes: Any) -> TrialRow:
        """`changes` are fields of the `Trial`. One that was timed on a disturbed machine may be measured again."""
        trial = replace(trial_of(self._sweep, point, repeat), **changes)
        alike = (f"{trial.script} {trial.backend} {trial.device} {trial.env}", trial.workers > 1)
        row = self._run(point, repeat, started_as(trial, self._starts.get(alike, "typed")))
        if row.result.start_again and alike not in self._starts:
            self._starts[alike] = row.result.start_again
            row = self._run(point, repeat, started_as(trial, row.result.start_again))
        return self._retakes.best(
            row, lambda: self._again(point, repeat, started_as(trial, self._starts.get(alike, "typed")))
        )

    def _again(self, point: Point, repeat: int, trial: Trial) -> TrialRow | None:
        """What would end the sweep must not lose the take in hand. The next trial meets it too."""
        with contextlib.suppress(BudgetSpent, OrchestratorError):
            return self._run(point, repeat, trial)
        return None

    def _run(self, point: Point, repeat: int, trial: Trial) -> TrialRow:
        if trial.watch and trial.keeps_pauses:
            return TrialRow(point, repeat, TrialResult("skipped", "a Ray Train script is not watched."))
        # Following a launch line may take as long as the trial.
        followed = trial.start == "line" or (trial.script and not plain_launch(trial.script, Path(trial.folder)))
        limit_s = trial.timeout_s * (2 if followed else 1)
        for grace_s in GRACE_S:
            if why := self.obstacle(point):
                return TrialRow(point, repeat, TrialResult("skipped", why))
            layout = place(point, self.nodes)
            try:
                if not self._ready:
                    self._prepare()
                started_at, began = datetime.now(UTC), time.monotonic()
                result = self._within(limit_s + grace_s, self._executor.run, replace(trial, layout=layout))
                trial_s = time.monotonic() - began
                return TrialRow(point, repeat, self._withholding.redacted(result), layout, started_at, trial_s)
            except Lost as error:
                cause = redact(str(error).strip())
            check_room()
            full = "OutOfMemoryError" in cause or "low on memory" in cause
            if not full:
                why = cause.partition("\n")[0][:100].rstrip(".:")
                self._progress.say(f"A worker or a node was lost ({why}). Setting up again to repeat the trial.")
            self._ready, self.nodes = False, self._within(ANSWER_S, self._executor.nodes)
            if full:
                return TrialRow(
                    point, repeat, TrialResult("oom", "Ray ended a worker: its node's memory was full."), layout
                )
        raise OrchestratorError(f"The cluster lost the same trial {len(GRACE_S)} times: {cause[-1500:]}")

    def _prepare(self) -> None:
        points = [point for point in self._points if not self.obstacle(point)]
        alike = attrgetter("backend", "workers", "nodes", "tensor_parallel", "cpus_per_worker", "accelerator_type")
        kinds = {(alike(point), str(point.env), str(point.options)): point for point in points}
        trials = [replace(trial_of(self._sweep, point), layout=place(point, self.nodes)) for point in kinds.values()]
        files, limit_s = needed_files(self._sweep), max(self._sweep.timeout, LEAST_WAIT_S)
        for wait_s in (QUIET_WAIT_S, limit_s):
            try:
                self._within(wait_s + ANSWER_S, self._executor.prepare, trials, files, wait_s)
            except Busy:
                if wait_s < limit_s:
                    self._progress.say(f"Other work holds what this sweep needs. Waiting up to {limit_s:g} s for it.")
            else:
                self._ready = True
                return
        raise OrchestratorError(
            f"The cluster's workers were not free within {limit_s:g} s. `ray status` shows what holds them."
        )

    def left_s(self) -> float:
        """Of the budget."""
        return self.deadline - time.monotonic()

    def _within(self, limit_s: float, call: Callable[..., T], *arguments: Any) -> T:
        """A frozen process cannot time itself out, so the clock is kept here."""
        left_s = self.left_s()
        if left_s <= 0:
            raise BudgetSpent
        future = in_background(lambda: call(*arguments))
        if not wait([future], min(limit_s, left_s)).done:
            if left_s < limit_s:
                raise BudgetSpent
            self._executor.restart()
            raise Lost(f"no answer after {limit_s:g} s, as from a frozen or swapping process")
        if error := future.exception():
            raise explained(error) from None
        return future.result()
