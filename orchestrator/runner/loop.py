"""Runs a sweep into a results folder: its trials, then the links that they used, then the remedies."""

import contextlib
import random
import re
import time
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.analysis.remedies import to_try
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.executors import BudgetSpent
from orchestrator.executors.ray.executor import Cluster
from orchestrator.node.combine import Outcome
from orchestrator.results.folder import Folder
from orchestrator.results.parquet import Row
from orchestrator.results.schema import UNCHANGED
from orchestrator.results.store import Store, holds_results, read_environment, read_tables
from orchestrator.runner import links
from orchestrator.runner import resuming as identity
from orchestrator.runner.dispatcher import Stand
from orchestrator.runner.progress import Progress
from orchestrator.runner.trials import Attempt, row_of, trial_of
from orchestrator.search import grid as plan
from orchestrator.search.adaptive import adaptive
from orchestrator.secrets import redact
from orchestrator.spec.point import Point
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.points import expand

FIX_ROUNDS = 3
BROKEN = ("failed", "timeout")


def check_folder(folder: Folder) -> None:
    if not holds_results(folder) and (names := folder.names()):
        raise InputError(
            f"{folder} holds other files ({', '.join(names[:3])}) and no results. Give --output a new or empty folder."
        )


def run_sweep(sweep: Sweep, folder: Folder, cluster: Cluster, progress: Progress, retry_failed: bool) -> None:
    """The caller holds the folder's lock."""
    began = time.monotonic()
    store = Store(folder)
    stand = Stand(sweep, cluster, progress)
    points = expand(sweep, stand.nodes)
    _open(store, sweep, stand, points, retry_failed)
    cluster.deadline = began + (sweep.budget or float("inf"))
    try:
        _Sweeping(sweep, store, stand, progress).run(points)
    except BudgetSpent:
        progress.say(f"The budget of {sweep.budget:g} s is spent. The same command with --output {folder} goes on.")
    finally:
        with contextlib.suppress(OrchestratorError):  # On a full disk, the error that led here says more.
            store.log("ray", redact(cluster.log()))


def _open(store: Store, sweep: Sweep, stand: Stand, points: Sequence[Point], retry_failed: bool) -> None:
    environment = identity.environment(sweep, stand.nodes, stand.hardware)
    if stored := read_environment(store.folder):
        differences = identity.differences(stored, environment)
        if differences and any(row["status"] == "ok" for row in store.rows.values()):
            raise InputError(
                f"{store.folder} cannot be resumed: {'; '.join(differences)}. Give another --output, and see what "
                "changed with `orchestrator compare`."
            )
        if differences:  # Nothing was measured, and the job has been mended since.
            store.forget(lambda row: True)
        else:
            environment = identity.merged(stored, environment)
    again = ("skipped", "oom", *BROKEN) if retry_failed else ("skipped",)  # What did not fit then may fit now.
    ids = {point.id for point in points}
    store.forget(lambda row: row["point_id"] in ids and row["status"] in again)
    store.begin(sweep.to_yaml(), environment)


class _Sweeping:
    def __init__(self, sweep: Sweep, store: Store, stand: Stand, progress: Progress) -> None:
        self.sweep, self.store, self.stand, self.progress = sweep, store, stand, progress
        self.looks = plan.looks(sweep.repeats)
        self.can_run = any(row["status"] == "ok" for row in store.rows.values())

    def run(self, points: Sequence[Point]) -> None:
        obstacles = {point.id: self.stand.obstacle(point) for point in points}
        skipped = [p for p in points if obstacles[p.id] and not self.store.row(p, 0)]
        self.store.add_rows([self._row(p, 0, Attempt(Outcome("skipped", obstacles[p.id]))) for p in skipped])
        points = [point for point in points if not obstacles[point.id]]
        ids = {point.id for point in points}
        stored = sum(row["point_id"] in ids for row in self.store.rows.values())
        if stored:
            self.progress.say(f"Resuming after {stored} trials.")
        fewest, most = plan.expected_trials(points, self.sweep.repeats, self.sweep.search)
        self.progress.expect(max(0, fewest - stored))
        done = stored
        for device in dict.fromkeys(point.device for point in points):  # A worker group has one kind.
            alike = [point for point in points if point.device == device]
            self.stand.use_for(alike)
            search = adaptive if self.sweep.search == "adaptive" else plan.grid
            for request in search(alike, self.store, repeats=self.sweep.repeats, seed=self.sweep.seed):
                if done == max(fewest, stored) < most:
                    self._announce_more(done, most)
                self._measure(request, alike)
                done += 1
            if self.sweep.try_fixes:
                self._try_fixes(alike)

    def _announce_more(self, done: int, most: int) -> None:
        bounded = self.sweep.search != "adaptive"
        extent = "at most" if bounded else "or, if the job is noisy, more"
        self.progress.say(
            f"Some answers are still open, so the sweep goes on, to about {most} trials {extent}. "
            "Ctrl-C keeps what is measured; `repeats` and `budget` set limits."
        )
        self.progress.expect(most - done, at_most=bounded)

    def _measure(self, request: plan.Request, points: Sequence[Point]) -> None:
        point, repeat = request.point, request.repeat
        if request.skip:
            attempt = Attempt(Outcome("skipped", request.skip))
        else:
            attempt = self.stand.run(point, trial_of(self.sweep, point, repeat))
        outcome, row = attempt.outcome, self._row(point, repeat, attempt)
        if outcome.log or outcome.error:
            self.store.log(row["trial_id"], redact(outcome.log or f"{outcome.error}\n"))
        self.store.add(row, outcome.steps, outcome.diagnostics)
        self.progress.finished(row)
        if outcome.status == "ok":
            self.can_run = True
            self._measure_link(point)
            self._measure_solo(point, row, outcome)
        elif outcome.status in BROKEN and not self.can_run:
            self._stop_if_hopeless(point, row, points)

    def _row(self, point: Point, repeat: int, attempt: Attempt) -> Row:
        row = row_of(point, repeat, self.looks, attempt, self.stand.hardware)
        if self.sweep.script and self.sweep.precision == ("fp32",) and attempt.outcome.status != "ok":
            row["precision"] = None  # It was neither chosen nor observed.
        return row

    def _measure_link(self, point: Point) -> None:
        """Once for each placement and transport, beside its first trial, so that a sweep cut short has it too."""
        placement = (point.device, links.transport_of(point), point.workers, point.nodes)
        if point.workers == 1 or placement in self.store.probed:
            return
        self.store.probed.add(placement)
        rows, error = links.measure_link(self.stand, point, trial_of(self.sweep, point))
        if error:
            self.store.log("links", redact(f"{error}\n"))
        self.store.links.append(rows)

    def _measure_solo(self, point: Point, row: Row, outcome: Outcome) -> None:
        """Strong scaling is explained against one worker at this smaller batch, which some backends cannot run."""
        windows = {each["window"] for each in outcome.diagnostics}
        if point.scaling == "weak" or point.workers == 1 or "replay" not in windows or "solo" in windows:
            return
        alone = replace(point, workers=1, nodes=1, global_batch=point.global_batch // point.workers)
        found = self.stand.run(alone, trial_of(self.sweep, alone, row["repeat"])).outcome.diagnostics
        solo = [each | {"window": "solo"} for each in found if each["window"] == "replay"]
        self.store.add_diagnostics(row["trial_id"], solo)

    def _stop_if_hopeless(self, point: Point, row: Row, points: Sequence[Point]) -> None:
        """Nothing has run yet. The job cannot run at all if the point least like this one fails in the same way."""
        settings = point.columns().items()
        other = max(
            points, key=lambda p: (len([1 for item in p.columns().items() if item not in settings]), -p.workers)
        )
        if other is not point:
            outcome = self.stand.run(other, replace(trial_of(self.sweep, other), explain=False)).outcome
            if outcome.status not in BROKEN or _signature(redact(outcome.error or "")) != _signature(row["error"]):
                self.can_run = outcome.status == "ok"
                return
        headline, _, details = row["error"].partition("\n")
        shown = details if "Traceback" in details else f"{headline}\n{details}".strip()
        log = f"{self.store.folder}/logs/{row['trial_id']}.log"
        raise OrchestratorError(f"The job cannot run, so the sweep stops here.\n{shown}\nIts output is in {log}")

    def _try_fixes(self, points: Sequence[Point]) -> None:
        """Each remedy against the unchanged job, in the same rounds."""
        rounds = max(FIX_ROUNDS, self.sweep.repeats or 0)
        done = {(row["fix_of"], row["fix"], row["repeat"]) for row in self.store.fixes.rows()}
        trials = []
        for point, remedies in to_try(read_tables(self.store.folder), {point.id: point for point in points}):
            fixed = [(remedy.name, remedy.apply(point)) for remedy in remedies]
            fixed = [(name, changed) for name, changed in fixed if not self.stand.obstacle(changed)]
            entrants = [(UNCHANGED, point), *fixed] if fixed else []
            for repeat in range(rounds):
                order = random.Random(f"{self.sweep.seed} {point.id} {repeat}").sample(entrants, len(entrants))
                trials += [(point.id, name, repeat, p) for name, p in order if (point.id, name, repeat) not in done]
        if not trials:
            return
        self.progress.say("Trying the remedies.")
        self.progress.expect(len(trials))
        self.stand.use_for([*points, *(changed for *_, changed in trials)])
        for point_id, name, repeat, changed in trials:
            attempt = self.stand.run(changed, replace(trial_of(self.sweep, changed, repeat), explain=False))
            row = {**self._row(changed, repeat, attempt), "fix": name, "fix_of": point_id, "looks": 1}
            self.store.fixes.append([row])
            self.progress.finished(row)


def _signature(error: str) -> str:
    """What two trials that fail alike share: the error's first line, less the rank and any figures."""
    return re.sub(r"^[\w ]+ on \S+: |\d+", "", error.partition("\n")[0])
