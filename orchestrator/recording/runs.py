"""Reads the starts of a record one by one, and puts those of each run together."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np

from orchestrator.recording import pricing
from orchestrator.recording.hangs import hang
from orchestrator.recording.joining import Joined, join
from orchestrator.recording.lines import WAITS, Line, Sampled, sampled
from orchestrator.recording.slow_ranks import slow_ranks
from orchestrator.recording.slowdowns import parts_of, slowdowns
from orchestrator.recording.starts import starts_in
from orchestrator.spec.causes import RECURRING
from orchestrator.spec.record import Hang, RecordedRun, Recurring, Restart, Slowdown, SlowRank, Stretch

STRETCHES = 120
LEAST_STEPS_IN_STRETCH = 3
LEAST_RECURRING_SHARE = 0.001
CLOCK_ERROR_S = 1.0


@dataclass(eq=False)
class Run:
    """The starts of one job at one size, in order, with what was found in each."""

    starts: list[Joined] = field(default_factory=list)
    folders: set[Path] = field(default_factory=set)
    price: pricing.Price = field(default_factory=pricing.Price)
    samples: Sampled = field(default_factory=Sampled)
    """Those of the start with the most steps."""
    between_steps: Counter[Line] = field(default_factory=Counter)
    hangs: list[Hang | None] = field(default_factory=list)
    slow_ranks: list[SlowRank] = field(default_factory=list)
    slowdowns: list[Slowdown] = field(default_factory=list)

    @property
    def main(self) -> Joined:
        """The start with the most steps, which describes the job."""
        return max(self.starts, key=lambda joined: len(joined.steps))

    @property
    def steps(self) -> int:
        return sum(int(joined.steps.sum()) for joined in self.starts)

    @property
    def began_at(self) -> float:
        return float(self.starts[0].about["launched_at"])

    @property
    def nodes(self) -> int:
        return len({facts["node"] for facts in self.main.facts.values()})

    def is_continued_by(self, joined: Joined) -> bool:
        """Return whether this is a restart, and neither another job nor a copy that ran beside this one."""
        last = self.starts[-1]
        same_job = last.start.job == joined.start.job and last.start.processes == joined.start.processes
        both_trained = len(self.main.steps) and len(joined.steps)
        same_size = not both_trained or _size(self.main) == _size(joined)
        follows = joined.start.opened_at > _last_step_at(last) - CLOCK_ERROR_S
        return bool(same_job and same_size and follows and self.folders & joined.start.folders)

    def add(self, joined: Joined) -> None:
        steps_before = self.steps
        self.starts.append(joined)
        self.folders |= joined.start.folders
        self.hangs.append(hang(joined, steps_before))
        price = pricing.price(joined)
        if not price.totals:
            return
        self.price = pricing.total([self.price, price])
        parts = parts_of(joined)
        samples = sampled(joined, [part.steps for part in parts] if len(parts) > 1 else [])
        self.slow_ranks += slow_ranks(joined, samples)
        self.slowdowns += slowdowns(joined, parts, samples, steps_before, self.began_at)
        self.between_steps.update(samples.between_steps)
        source = self.samples.source | samples.source
        if joined is self.main:
            self.samples = samples
        self.samples.source = source

    def recurring_lines(self) -> dict[Line, float]:
        """Return the seconds that each line adds to every step, by the cause of the work between steps that it does."""
        lines = {}
        for (place, kind), seconds in self.between_steps.items():
            if kind == "input" and self.price.totals["loader_start"]:
                cause = "loader_start"
            else:
                cause = kind if kind in ("validation", "checkpoint") else "pause"
            if kind not in WAITS and self.price.totals[cause]:
                lines[place, cause] = min(seconds, self.price.totals[cause]) / self.price.totals["steps"]
        return lines


def runs_in(folders: Sequence[Path]) -> list[Run]:
    """Return the runs that these folders hold. A process that neither trained nor hung, such as a helper, is none."""
    runs: list[Run] = []
    for start in starts_in(folders):
        joined = join(start)
        if start.processes == 1 and not len(joined.steps) and (start.forks_trainers or not _has_news(joined)):
            continue
        run = next((run for run in runs if run.is_continued_by(joined)), None)
        if run is None:
            run = Run()
            runs.append(run)
        run.add(joined)
    return runs


def _has_news(joined: Joined) -> bool:
    return "stopped" in joined.about or hang(joined, 0) is not None


def _size(joined: Joined) -> tuple[Any, ...]:
    return joined.about["workers"], joined.about.get("parameters")


def _last_step_at(joined: Joined) -> float:
    return float(joined.time_of_day(joined.end_s[-1])) if len(joined.end_s) else joined.start.opened_at


def _at_speed_at(joined: Joined) -> float:
    """Return when training would have begun, had its warm-up steps been usual ones."""
    if not joined.plain.any():
        return _last_step_at(joined)
    usual_s = np.median(joined.training_s[joined.plain][:100])
    return float(joined.time_of_day(joined.end_s[joined.warm_up - 1] - joined.warm_up * usual_s))


def told(run: Run, point_id: str, output: str) -> RecordedRun:
    """Return what the answer says of a run."""
    last = run.starts[-1]
    heard_s = [last.about.get(name, {}).get("at_s", 0) for name in ("end", "stall")]
    ended_at = max(_last_step_at(last), last.time_of_day(max(heard_s)))
    worst_first = sorted(run.slow_ranks, key=lambda slow: -slow.late_s)
    distinct = {(slow.rank, slow.node): slow for slow in reversed(worst_first)}
    return RecordedRun(
        output=output,
        job=last.start.job,
        point_id=point_id,
        workers=run.main.about["workers"],
        nodes=run.nodes,
        state=_state(last),
        steps=run.steps,
        wall_s=ended_at - run.began_at,
        startup_s=max(_at_speed_at(run.starts[0]) - run.began_at, 0),
        **_waits(run),
        restarts=tuple(_restarts(run)),
        recurring=tuple(_recurring(run)),
        slow_ranks=tuple(sorted(distinct.values(), key=lambda slow: -slow.late_s)),
        slowdowns=tuple(sorted(run.slowdowns, key=lambda slowdown: -slowdown.lost_s)),
        hang=run.hangs[-1],
        timeline=tuple(stretch for joined in run.starts for stretch in _stretches(joined, run)),
    )


def _waits(run: Run) -> dict[str, Any]:
    """Return the time in which ranks exchange gradients or wait. It is unknown without a backward pass to go by."""
    main = run.main
    if not run.samples.whole or not main.mean["lead_s"].any() or main.about.get("pipeline_parallel", 1) > 1:
        return {}
    waiting_s = fmean(work.step_s - work.own_s for work in run.samples.whole.values())
    return {"backward_and_sync_s": waiting_s, "straggler_s": min(run.price.a_step("straggler_s"), waiting_s)}


def _state(joined: Joined) -> Literal["finished", "failed", "unfinished"]:
    endings = [facts.get("end") for facts in joined.facts.values()]
    if any(ending and ending["failed"] for ending in endings):
        return "failed"
    return "finished" if all(endings) else "unfinished"


def _restarts(run: Run) -> list[Restart]:
    restarts = []
    steps = 0
    for before, after, hung in zip(run.starts, run.starts[1:], run.hangs, strict=False):
        steps += int(before.steps.sum())
        stopped_at = _last_step_at(before)
        restarts.append(Restart(stopped_at - run.began_at, steps, max(_at_speed_at(after) - stopped_at, 0), hung))
    return restarts


def _recurring(run: Run) -> list[Recurring]:
    price = run.price
    lines = run.recurring_lines()
    found = []
    for cause in RECURRING:
        seconds = price.totals[cause.name]
        if seconds > LEAST_RECURRING_SHARE * price.totals["whole_s"]:
            of_cause = {line: line_s for line, line_s in lines.items() if line[1] == cause.name}
            line = run.samples.culprit(of_cause, 0.3 * price.a_step(cause.name))
            times = price.times[cause.name]
            share = seconds / price.totals["whole_s"]
            place = line[0] if line else (None, None)
            found.append(Recurring(cause.name, times, price.period(cause.name), seconds / times, share, *place))
    return sorted(found, key=lambda work: -work.share)


def _stretches(joined: Joined, run: Run) -> list[Stretch]:
    """Return a start's throughput in stretches of about equal time. A step that takes longer is one by itself."""
    if len(joined.steps) < 2:
        return []
    end_s = joined.end_s
    count = max(1, min(round(STRETCHES * joined.steps.sum() / run.steps), len(end_s) // LEAST_STEPS_IN_STRETCH))
    after = np.searchsorted(end_s, np.linspace(end_s[0], end_s[-1], count + 1)).clip(max=len(end_s) - 1)
    is_long = joined.time_s[after] > (end_s[-1] - end_s[0]) / count
    edges = np.unique(np.concatenate([after, np.maximum(after[is_long] - 1, 0)]))
    samples = np.diff(np.cumsum(joined.samples)[edges])
    at_s = joined.time_of_day(end_s[edges]) - run.began_at
    rates = samples / np.maximum(np.diff(at_s), 1e-9)
    return [Stretch(*values) for values in zip(at_s[:-1].tolist(), at_s[1:].tolist(), rates.tolist(), strict=True)]
