"""The test stand: runs one trial at a time on the cluster, and sets itself up again when part of that is lost."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime

from orchestrator.backends import BACKENDS
from orchestrator.errors import OrchestratorError
from orchestrator.executors import Busy, Lost
from orchestrator.executors.ray.executor import Cluster
from orchestrator.node.combine import Outcome
from orchestrator.node.hardware import Hardware
from orchestrator.runner.progress import Progress
from orchestrator.runner.resuming import needed_files
from orchestrator.runner.trials import Attempt, trial_of
from orchestrator.spec.point import Point
from orchestrator.spec.trial import Trial
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.placement import ClusterNode, DoesNotFit, Placement, place, reservation
from orchestrator.sweep.script_kind import detect

ATTEMPTS = 3
QUIET_WAIT_S = 45
LEAST_WAIT_S = 600  # for a reservation, unless the sweep's timeout is longer


class Stand:
    def __init__(self, sweep: Sweep, cluster: Cluster, progress: Progress) -> None:
        self._sweep, self._cluster, self._progress = sweep, cluster, progress
        self.nodes: list[ClusterNode] = []
        self.hardware: dict[str, Hardware] = {}
        self._points: Sequence[Point] = ()
        self._ready = False
        self._own_trainer = bool(sweep.script and detect(sweep.script, sweep.base_dir).own_trainer)
        self.look()

    def look(self) -> None:
        """Find out which nodes there are now."""
        self.nodes = [node for node in self._cluster.nodes() if node.cpus]
        self.hardware |= self._cluster.survey([node for node in self.nodes if node.id not in self.hardware])

    def obstacle(self, point: Point) -> str | None:
        try:
            shares = place(point, self.nodes).shares
        except DoesNotFit as why:
            return point.obstacle or str(why)
        framework = BACKENDS[point.backend].framework
        if bare := [share.node.address for share in shares if not self.hardware[share.node.id].versions[framework]]:
            return f"{point.backend} needs {framework}, which is not installed on {', '.join(bare)}."
        return point.obstacle

    def use_for(self, points: Sequence[Point]) -> None:
        """Trials to come are of these points, which share one device. Nothing is reserved until the first runs."""
        self._points, self._ready = points, False

    def run(self, point: Point, trial: Trial) -> Attempt:
        for _ in range(ATTEMPTS):
            if why := self.obstacle(point):
                return Attempt(Outcome("skipped", why))
            placement = place(point, self.nodes)
            try:
                if trial.script and self._own_trainer:
                    return self._on_own_trainer(trial, placement)
                if not self._ready:
                    self._set_up()
                started_at, began = datetime.now(UTC), time.monotonic()
                return Attempt(self._cluster.measure(trial, placement), placement, started_at, time.monotonic() - began)
            except Lost as error:
                cause = str(error).strip()
            self._ready = False
            self.look()
            if "OutOfMemoryError" in cause or "low on memory" in cause:
                return Attempt(Outcome("oom", "Ray ended a worker: its node's memory was full."), placement)
            self._progress.say("A worker or a node was lost. Setting up again to repeat the trial.")
        raise OrchestratorError(f"The cluster lost the same trial {ATTEMPTS} times. Ray says: {cause[-1500:]}")

    def _on_own_trainer(self, trial: Trial, placement: Placement) -> Attempt:
        self._ready = False  # Any standing group makes way.
        folder, files = self._sweep.base_dir.absolute(), needed_files(self._sweep)
        started_at, began = datetime.now(UTC), time.monotonic()
        outcome = self._cluster.measure_own_trainer(trial, placement, folder, files)
        return Attempt(outcome, placement, started_at, time.monotonic() - began)

    def _set_up(self) -> None:
        points = [point for point in self._points if not self.obstacle(point)]
        self._reserve([place(point, self.nodes) for point in points])
        kinds = {(point.backend, point.cpus_per_worker, *point.env.items()): point for point in points}
        trials = [trial_of(self._sweep, point) for point in kinds.values()]
        self._cluster.prepare(self._sweep.base_dir.absolute(), needed_files(self._sweep), trials)
        self._ready = True

    def _reserve(self, placements: Sequence[Placement]) -> None:
        """All of it or none, so two sweeps cannot each hold half of what the other needs."""
        wanted, limit_s = reservation(placements), max(self._sweep.timeout, LEAST_WAIT_S)
        try:
            self._cluster.reserve(wanted, QUIET_WAIT_S)
        except Busy:
            self._progress.say(f"Other work holds what this sweep needs. Waiting up to {limit_s:g} s for it.")
            try:
                self._cluster.reserve(wanted, limit_s)
            except Busy:
                raise OrchestratorError(
                    f"The cluster's workers were not free within {limit_s:g} s. `ray status` shows what holds them."
                ) from None
