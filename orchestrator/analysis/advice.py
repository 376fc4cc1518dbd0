"""Which configuration to run: the best over backends and batches, and what each costs in time and money."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from orchestrator.analysis.answers import Curve, CurvePoint, is_efficient
from orchestrator.analysis.layouts import job_of
from orchestrator.analysis.summary import Summary
from orchestrator.errors import InputError
from orchestrator.simulated_gpu.gpus import type_named
from orchestrator.spec.note import Note
from orchestrator.units import parse_duration

_TOO_CLOSE = 0.05
"""Throughputs that differ by less than this share may differ only by noise."""
_GPU_AND_LINKS = ("gpu_type", "link", "node_link")

Prices = float | str | Mapping[str, float | str] | None


class Price(NamedTuple):
    """What the whole job takes. A figure is None where the goal does not give enough to work it out."""

    time_s: float | None = None
    worker_hours: float | None = None
    cost: float | None = None


@dataclass(frozen=True)
class Goal:
    """The size, price, deadline and largest global batch that the user gave for the real training job."""

    samples: float | None = None
    price_per_hour: float | dict[str, float] | None = None
    """One for all workers, or one for each type of simulated GPU."""
    deadline_s: float | None = None
    max_global_batch: int | None = None

    @classmethod
    def parse(
        cls,
        samples: float | None = None,
        price_per_hour: Prices = None,
        deadline: str | float | None = None,
        max_global_batch: int | None = None,
    ) -> "Goal":
        """Build a goal from the values of the user's flags. Raise InputError, naming the flag, for a bad one."""
        try:
            deadline_s = parse_duration(deadline) if isinstance(deadline, str) else deadline
        except ValueError as error:
            raise InputError(f"--deadline: {error}") from None
        _check_positive("--deadline", deadline_s)
        price = _parse_prices(price_per_hour)
        for flag, value in (("--price-per-hour", price), ("--deadline", deadline_s)):
            if value is not None and samples is None:
                raise InputError(f"{flag} needs the job's size. Add --samples N: its samples, all epochs together.")
        _check_positive("--samples", samples)
        _check_positive("--max-global-batch", max_global_batch)
        return cls(samples, price, deadline_s, max_global_batch)

    def price(
        self, samples_per_s: float | None, machines: int, start_up_s: float = 0, gpu_type: str | None = None
    ) -> Price:
        """Return the time and cost of the job at this throughput. `machines` counts workers and parameter servers."""
        if not (self.samples and samples_per_s):
            return Price()
        time_s = start_up_s + self.samples / samples_per_s
        worker_hours = machines * time_s / 3600
        per_hour = self.price_per_hour
        if isinstance(per_hour, dict):
            if gpu_type not in per_hour:
                raise InputError(_no_price_for(gpu_type))
            per_hour = per_hour[gpu_type]
        return Price(time_s, worker_hours, worker_hours * per_hour if per_hour else None)


def _no_price_for(gpu_type: str | None) -> str:
    if gpu_type:
        return f"--price-per-hour has no price for {gpu_type}. Give one for each type, as in {gpu_type}=2.5."
    return "--price-per-hour names types of GPU, and these results are not from --gpu-type. Give one number."


def _parse_prices(given: Prices) -> float | dict[str, float] | None:
    """Read one price, or one for each type of GPU, as in `H100=2.5,L40S=0.9`."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, str) and all("=" in part for part in given.split(",")):
        pairs = [part.partition("=")[::2] for part in given.split(",")]
    else:
        return _parse_price(given)
    prices = {type_named(str(name)): _parse_price(price) for name, price in pairs}
    if len(prices) < len(pairs):
        raise InputError("--price-per-hour names a type of GPU twice. Give one price for each.")
    return prices


def _parse_price(given: float | str) -> float:
    try:
        price = float(given)
    except (TypeError, ValueError):
        raise InputError(
            f"--price-per-hour {str(given)[:80]!r}: expected a number, or one for each type, as in H100=2.5,L40S=0.9."
        ) from None
    _check_positive("--price-per-hour", price)
    return price


def _check_positive(flag: str, value: float | None) -> None:
    if value is not None and not 0 < value < 1e30:
        raise InputError(f"{flag} {value}: expected a number above 0 (and below 1e30).")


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
    """At the slow end of the interval of its speed-up, or of its simulated step."""
    worker_hours: float | None = None
    """Parameter servers count as workers."""
    cost: float | None = None


@dataclass(frozen=True)
class Advice:
    """The advice for one job, which is one workload and model on one kind of hardware, however it is run."""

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
    notes: tuple[Note, ...]


def advise(summary: Summary, goal: Goal | None = None) -> tuple[Advice, ...]:
    """Return the advice for each job that has a measured point."""
    curves_by_job: dict[tuple[Any, ...], list[Curve]] = defaultdict(list)
    for curve in summary.curves:
        if curve.measured:
            curves_by_job[curve.unit, *_job(curve).items()].append(curve)
    return tuple(_advise(curves, goal or Goal(), summary.min_efficiency) for curves in curves_by_job.values())


def _job(curve: Curve) -> dict[str, Any]:
    """Return the settings that say which job a measured curve is of. Simulated GPUs are choices for one job."""
    job = job_of(curve.key)
    if curve.measured[0].bound:
        return {name: value for name, value in job.items() if name not in _GPU_AND_LINKS}
    return job


def _advise(curves: list[Curve], goal: Goal, min_efficiency: float) -> Advice:
    """Rank the measured points of one job's curves, and choose the best and the cheapest for the goal."""
    measured = []
    for curve in curves:
        measured += [_configuration(curve, point, goal, min_efficiency) for point in curve.measured]
    largest_batch = goal.max_global_batch or math.inf
    allowed = [option for option in measured if (option.global_batch or 0) <= largest_batch]
    allowed.sort(key=_quickest_then_smallest)
    best = next((option for option in allowed if option.worthwhile), None)
    frontier = _frontier(allowed)
    cheapest = _cheapest_in_time(frontier, goal)

    advice = Advice(_job(curves[0]), curves[0].unit, tuple(allowed), best, frontier, cheapest, notes=())
    notes = _doubts(advice, measured, goal)
    if goal.samples and not _has_whole_runs(curves):
        notes.append(_what_times_leave_out(allowed))
    return replace(advice, notes=tuple(notes))


def _quickest_then_smallest(option: Configuration) -> tuple[float, int]:
    return option.time_s or 1 / option.samples_per_s, option.workers + option.servers


def _frontier(quickest_first: list[Configuration]) -> tuple[Configuration, ...]:
    """Return the Pareto frontier of time and cost: each configuration that is cheaper than all quicker ones."""
    frontier = []
    lowest_cost = math.inf
    for option in quickest_first:
        cost = option.cost or option.worker_hours
        if cost and cost < lowest_cost * (1 - 1e-9):  # Rounding is no saving.
            frontier.append(option)
            lowest_cost = cost
    return tuple(frontier)


def _cheapest_in_time(frontier: tuple[Configuration, ...], goal: Goal) -> Configuration | None:
    deadline_s = goal.deadline_s or math.inf
    in_time = [option for option in frontier if (option.time_s or 0) <= deadline_s]
    return in_time[-1] if in_time else None


def _configuration(curve: Curve, point: CurvePoint, goal: Goal, min_efficiency: float) -> Configuration:
    rate = point.samples_per_s or math.nan
    servers = point.servers or 0
    start_up_parts = [seconds for seconds in (point.setup_s, point.warmup_s) if seconds is not None]
    start_up_s = sum(start_up_parts)
    lowest_rate = None
    if point.step_time_s and point.step_time_high_s:
        lowest_rate = rate * point.step_time_s / point.step_time_high_s
    elif point.speedup and point.speedup_low:
        lowest_rate = rate * point.speedup_low / point.speedup
    pays_off = point.verdict == "faster" and is_efficient(point.efficiency, min_efficiency)
    gpu_type = curve.key.get("gpu_type")
    price = goal.price(rate, point.workers + servers, start_up_s, gpu_type)
    return Configuration(
        key=curve.key,
        workers=point.workers,
        nodes=point.nodes,
        servers=servers,
        global_batch=point.global_batch,
        samples_per_s=rate,
        worthwhile=pays_off or point.verdict == "baseline",
        start_up_s=start_up_s if start_up_parts else None,
        time_s=price.time_s,
        time_high_s=goal.price(lowest_rate, point.workers, start_up_s, gpu_type).time_s,
        worker_hours=price.worker_hours,
        cost=price.cost,
    )


def _doubts(advice: Advice, measured: list[Configuration], goal: Goal) -> list[Note]:
    """Return the reasons why the advised configurations may not be the right ones."""
    allowed = advice.configurations
    notes = []
    if goal.max_global_batch and any(option.global_batch is None for option in allowed):
        notes.append(Note("advice.batch_unknown"))
    if _enlarges_batch(advice.best, measured) or _enlarges_batch(advice.cheapest, measured):
        notes.append(Note("advice.larger_batch"))
    if len({option.key.get("precision") for option in allowed}) > 1:
        notes.append(Note("advice.precisions_differ"))
    if advice.best and any(_rivals(option, advice.best) for option in allowed):
        notes.append(Note("advice.too_close", share=_TOO_CLOSE))
    if advice.cheapest and goal.deadline_s and (advice.cheapest.time_high_s or 0) > goal.deadline_s:
        notes.append(Note("advice.near_deadline"))
    return notes


def _enlarges_batch(chosen: Configuration | None, measured: list[Configuration]) -> bool:
    """Return whether the chosen configuration has a larger global batch than the smallest that was measured."""
    if chosen is None or not chosen.global_batch:
        return False
    return chosen.global_batch > min(option.global_batch for option in measured if option.global_batch)


def _rivals(option: Configuration, best: Configuration) -> bool:
    """Return whether this is another worthwhile way to use several workers, about as fast as the best."""
    if option.key == best.key or not option.worthwhile or option.workers == 1:
        return False
    return 1 / (1 + _TOO_CLOSE) < option.samples_per_s / best.samples_per_s < 1 + _TOO_CLOSE


def _has_whole_runs(curves: list[Curve]) -> bool:
    points = chain.from_iterable(curve.measured for curve in curves)
    return all(point.whole_run for point in points)


def _what_times_leave_out(allowed: list[Configuration]) -> Note:
    if any(option.start_up_s is None for option in allowed):
        return Note("advice.steps_only_no_start_up")
    return Note("advice.steps_only")
