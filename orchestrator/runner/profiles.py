"""One long look at each point, beside its first trial, and the traces of `--trace`."""

import math
from collections.abc import Sequence
from dataclasses import replace

from orchestrator.analysis.summary import summarize
from orchestrator.analysis.words import counted
from orchestrator.backends import BACKENDS
from orchestrator.errors import OrchestratorError
from orchestrator.results.rows import TrialRow
from orchestrator.results.store import Store, read_tables
from orchestrator.runner.dispatcher import BudgetSpent, Dispatcher
from orchestrator.runner.progress import Progress
from orchestrator.spec.point import Point
from orchestrator.spec.profile import Schedule
from orchestrator.spec.result import TrialResult
from orchestrator.sweep.model import Sweep
from orchestrator.sweep.trials import watch_s

ENOUGH_STEPS = 200
EPOCHS = 2.5  # in a watch, so that two of their ends are seen
FEWEST_EPOCH_STEPS = 6
LONG_PAUSES = 0.1  # of the steady step
_UNFINISHED = "{}-watch.unfinished"
_PAUSING = "Training pauses now and then. The whole run counts that, and samples_per_s leaves it out."


class Watching:
    def __init__(self, sweep: Sweep, store: Store, dispatcher: Dispatcher, progress: Progress) -> None:
        self._sweep, self._store, self._dispatcher, self._progress = sweep, store, dispatcher, progress
        stored = store.whole_runs.rows()
        self._settled = {row["point_id"]: row["settled_steps"] for row in stored}
        self._pausing = {row["point_id"]: row["other_s"] / row["step_time_s"] for row in stored}
        self.interruption: BaseException | None = None
        self._held_back: dict[str, tuple[str, ...]] = {}

    def run(self, point: Point, repeat: int, repeats: int) -> TrialRow:
        """A trial. After a point's first comes its watch, and the trial again if it was timed during a long warm-up.

        What would end the sweep meanwhile is kept in `interruption`, for the caller to raise once the row is stored.
        """
        row = self._dispatcher.run(point, repeat, repeats=repeats, warm_up_steps=self._settled.get(point.id, 0))
        measured = row.result.measured
        if measured and point.id not in self._settled and watch_s(self._sweep, point):
            try:
                settled = self._watch(point, repeat, measured.step_time_s, measured.counted_accumulation)
                if settled > sum(step.warmup for step in row.result.steps if step.rank == 0):
                    self._progress.say(f"The job warms up for {settled:,} steps, which its trials will now wait out.")
                    row = self._dispatcher.run(point, repeat, repeats=repeats, warm_up_steps=settled)
            except (BudgetSpent, KeyboardInterrupt, OrchestratorError) as interruption:
                self.interruption = interruption
        warnings = [*self._held_back.pop(point.id, ())]
        if self._pausing.get(point.id, 0) > LONG_PAUSES:
            warnings.append(_PAUSING)
        return replace(row, result=_with_warnings(row.result, warnings)) if warnings else row

    def catch_up(self, points: Sequence[Point]) -> None:
        """Watch the points whose watch was interrupted, and which have had no trial since."""
        begun = self._store.folder.names("logs")
        for point in points:
            first = self._store.row(point, 0)
            if first and first["status"] == "ok" and _UNFINISHED.format(point.id) in begun:
                self._watch(point, 0, first["step_time_s"], first.get("grad_accumulation"))

    def trace(self, points: list[Point]) -> None:
        """Of the least efficient point, and its baseline."""
        by_id = {point.id: point for point in points if BACKENDS[point.backend].framework == "torch"}
        curves = summarize(read_tables(self._store.folder)).curves
        pairs = [(point, curve.baseline) for curve in curves for point in curve.measured if point.point_id in by_id]
        if not pairs:
            self._progress.say("No trace was taken: that needs a timed point that runs PyTorch.")
            return
        worst = min(pairs, key=lambda pair: (pair[0].overall.efficiency or 1, -pair[0].workers))
        for point in {
            each.point_id: by_id[each.point_id] for each in worst if each and each.point_id in by_id
        }.values():
            if not self._store.folder.exists(name := f"traces/{point.id}-{point.workers}-workers.json.gz"):
                watch = Schedule(1, 10**9, trace=True)
                result = self._dispatcher.run(point, watch=watch, warm_up_steps=self._settled.get(point.id, 0)).result
                self._store.add_trace(name, result.trace)
                self._progress.say(
                    f"Trace: {self._store.folder}/{name}" if result.trace else f"No trace: {result.error}"
                )

    def _watch(self, point: Point, repeat: int, step_time_s: float, accumulation: int | None) -> int:
        """Returns the length of the job's warm-up."""
        sweep = self._sweep
        seconds = watch_s(sweep, point)
        watch = Schedule(
            seconds,
            max(FEWEST_EPOCH_STEPS, math.ceil(seconds / EPOCHS / step_time_s)),
            accumulation or point.grad_accumulation,
            None if sweep.watch else ENOUGH_STEPS,
        )
        timeout_s = sweep.timeout + 2 * seconds
        unfinished = f"logs/{_UNFINISHED.format(point.id)}"
        self._store.folder.write(unfinished, b"")
        result = self._dispatcher.run(point, repeat, watch=watch, explain=False, timeout_s=timeout_s).result
        self._store.folder.delete(unfinished)
        self._settled[point.id] = result.whole_run.settled_steps if result.whole_run else 0
        self._held_back[point.id] = result.held_back
        if not result.whole_run:
            why = (result.error or "the script ended too soon").partition("\n")[0]
            where = counted(point.workers, "worker")
            self._progress.say(f"The whole run on {where} could not be timed, so its steady steps stand in: {why}")
            self._store.log(f"{point.id}-watch", result.log)
            return 0
        self._store.add_watch(point, result)
        self._pausing[point.id] = result.whole_run.other_s / result.whole_run.step_time_s
        return result.whole_run.settled_steps


def _with_warnings(result: TrialResult, warnings: list[str]) -> TrialResult:
    """What only the watch saw is added to the trial, for whoever reads the trials' table alone."""
    if not result.measured:
        return result
    lines = dict.fromkeys([*(result.measured.warnings or "").splitlines(), *warnings])
    measured = replace(result.measured, warnings="\n".join(lines))
    return replace(result, measured=measured, more=[_with_warnings(repeat, warnings) for repeat in result.more])
