"""Which configuration to run: the best over backends and batches, and what each costs in time and money."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.analysis.answers import Curve, CurvePoint, is_efficient
from orchestrator.analysis.layouts import job_of
from orchestrator.analysis.summary import Summary
from orchestrator.errors import InputError
from orchestrator.units import parse_duration

_TOO_CLOSE = 1.05

ACCURACY = (
    "More samples a second is not sooner to accuracy: past some size, a larger global batch teaches no more per step. "
    "Check that the model still converges, and bound the batch with `analyze --max-global-batch`."
)


@dataclass(frozen=True)
class Goal:
    """What the user has said of the real job."""

    samples: float | None = None
    price_per_hour: float | None = None
    deadline_s: float | None = None
    max_global_batch: int | None = None

    @classmethod
    def parse(
        cls,
        samples: float | None = None,
        price_per_hour: float | None = None,
        deadline: str | float | None = None,
        max_global_batch: int | None = None,
    ) -> "Goal":
        try:
            deadline_s = parse_duration(deadline) if isinstance(deadline, str) else deadline
        except ValueError as error:
            raise InputError(f"--deadline: {error}") from None
        given = {"--price-per-hour": price_per_hour, "--deadline": deadline_s}
        for flag, value in (given | {"--samples": samples, "--max-global-batch": max_global_batch}).items():
            if value is not None and not 0 < value < 1e30:
                raise InputError(f"{flag} {value}: expected a number above 0 (and below 1e30).")
            if value is not None and flag in given and samples is None:
                raise InputError(f"{flag} needs the job's size. Add --samples N: its samples, all epochs together.")
        return cls(samples, price_per_hour, deadline_s, max_global_batch)

    def priced(self, samples_per_s: float | None, machines: int, start_up_s: float = 0) -> dict[str, Any]:
        """`time_s`, `worker_hours` and `cost` of the job on so many workers and servers, as far as they are known."""
        time_s = start_up_s + self.samples / samples_per_s if self.samples and samples_per_s else None
        hours = time_s and machines * time_s / 3600
        return {
            "time_s": time_s,
            "worker_hours": hours,
            "cost": hours and self.price_per_hour and hours * self.price_per_hour,
        }


@dataclass(frozen=True)
class Configuration:
    """One measured way to run the job. Times and costs are None until the job's size is given."""

    key: dict[str, Any]
    workers: int
    nodes: int | None
    servers: int
    global_batch: float | None
    samples_per_s: float
    worthwhile: bool
    """A baseline, or faster than its baseline with at least the minimum efficiency."""
    start_up_s: float | None = None
    time_s: float | None = None
    """Start-up included."""
    time_high_s: float | None = None
    """At the low end of its speed-up's interval."""
    worker_hours: float | None = None
    """Parameter servers count as workers."""
    cost: float | None = None


@dataclass(frozen=True)
class Advice:
    """For one job: one workload and model on one kind of hardware, however it is run."""

    job: dict[str, Any]
    unit: str
    configurations: tuple[Configuration, ...]
    """Those within the largest global batch, the quickest first."""
    best: Configuration | None
    """The quickest that is worthwhile."""
    frontier: tuple[Configuration, ...]
    """Those that no other beats in both time and cost, the quickest first."""
    cheapest: Configuration | None
    """Of those that meet the deadline, if there is one."""
    notes: tuple[str, ...]


def advise(summary: Summary, goal: Goal | None = None) -> tuple[Advice, ...]:
    jobs: dict[tuple[Any, ...], list[Curve]] = defaultdict(list)
    for curve in summary.curves:
        if curve.measured:
            jobs[curve.unit, *job_of(curve.key).items()].append(curve)
    return tuple(_advise(curves, goal or Goal(), summary.min_efficiency) for curves in jobs.values())


def _advise(curves: list[Curve], goal: Goal, min_efficiency: float) -> Advice:
    every = [_configuration(curve, point, goal, min_efficiency) for curve in curves for point in curve.measured]
    allowed = [one for one in every if (one.global_batch or 0) <= (goal.max_global_batch or math.inf)]
    allowed.sort(key=lambda one: (one.time_s or 1 / one.samples_per_s, one.workers + one.servers))
    frontier: list[Configuration] = []
    for one in allowed:
        if one.worker_hours and (not frontier or one.worker_hours < (frontier[-1].worker_hours or 0) * (1 - 1e-9)):
            frontier.append(one)
    in_time = [one for one in frontier if (one.time_s or 0) <= (goal.deadline_s or math.inf)]
    best = next((one for one in allowed if one.worthwhile), None)
    cheapest = in_time[-1] if in_time else None
    notes = _notes(
        every, allowed, best, cheapest, goal, all(point.whole_run for curve in curves for point in curve.measured)
    )
    return Advice(job_of(curves[0].key), curves[0].unit, tuple(allowed), best, tuple(frontier), cheapest, tuple(notes))


def _configuration(curve: Curve, point: CurvePoint, goal: Goal, min_efficiency: float) -> Configuration:
    point = point.overall
    rate, servers = point.samples_per_s or math.nan, point.servers or 0
    known = [seconds for seconds in (point.setup_s, point.warmup_s) if seconds is not None]
    slow_rate = rate * point.speedup_low / point.speedup if point.speedup and point.speedup_low else None
    efficient = point.verdict == "faster" and is_efficient(point.efficiency, min_efficiency)
    return Configuration(
        key=curve.key,
        workers=point.workers,
        nodes=point.nodes,
        servers=servers,
        global_batch=point.global_batch,
        samples_per_s=rate,
        worthwhile=efficient or point.verdict == "baseline",
        start_up_s=sum(known) if known else None,
        time_high_s=goal.priced(slow_rate, point.workers, sum(known))["time_s"],
        **goal.priced(rate, point.workers + servers, sum(known)),
    )


def _notes(
    every: list[Configuration],
    allowed: list[Configuration],
    best: Configuration | None,
    cheapest: Configuration | None,
    goal: Goal,
    watched: bool,
) -> Iterator[str]:
    if goal.max_global_batch and any(one.global_batch is None for one in allowed):
        yield "Where the global batch is not known, --max-global-batch could not be applied."
    chosen = [one for one in (best, cheapest) if one]
    batches = [one.global_batch for one in every if one.global_batch]
    if any(one.global_batch and one.global_batch > min(batches) for one in chosen):
        yield ACCURACY
    if len({one.key.get("precision") for one in allowed}) > 1:
        yield "These differ in precision, and throughput does not show what that does to accuracy."
    if best and any(
        one.key != best.key
        and one.worthwhile
        and one.workers > 1
        and 1 / _TOO_CLOSE < one.samples_per_s / best.samples_per_s < _TOO_CLOSE
        for one in allowed
    ):
        yield "Where another configuration is within 5% of the best, the choice between them may be noise."
    if cheapest and goal.deadline_s and (cheapest.time_high_s or 0) > goal.deadline_s:
        yield "The cheapest is close to the deadline: at the slow end of its interval it misses it."
    if goal.samples:
        unknown = any(one.start_up_s is None for one in allowed)
        if not watched:
            start_up = ", and start-up, which was not given" if unknown else ""
            yield f"Times leave out checkpoints and validation{start_up}."
