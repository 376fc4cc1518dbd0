"""The advice in words: the best configuration of each job, and its time and cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from orchestrator.analysis import labels
from orchestrator.analysis.advice import Advice, Configuration, Goal, advise
from orchestrator.analysis.labels import label
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import counted, duration, figure, placed
from orchestrator.report.text import Grid, Line
from orchestrator.report.wording import distinct

_MOST_COST_ROWS = 12


@dataclass(frozen=True)
class Recommendation:
    heading: str
    lines: tuple[Line, ...]
    costs: tuple[tuple[str, Grid], ...]
    """A heading and a table for each job, if its size was given."""


def recommendation(summary: Summary, goal: Goal, most_jobs: int) -> Recommendation:
    """Return the lines that name each job's best configuration, and its table of time and cost, for up to `most_jobs`.

    No best is named for a job with one curve and no goal, since its verdict is the advice.
    """
    jobs = advise(summary, goal)
    noun = summary.worker_noun
    differing = labels.varying(advice.job for advice in jobs)
    with_choice = [advice for advice in jobs if goal != Goal() or _varying(advice)]

    lines: list[Line] = []
    for advice in with_choice[:most_jobs]:
        lines += _job_lines(advice, label(advice.job, differing), goal, noun)
    if len(with_choice) > most_jobs:
        lines.append(Line(f"and {counted(len(with_choice) - most_jobs, 'more job')}, which --json lists", "aside"))
    lines += [Line(note, "aside") for note in distinct(chain.from_iterable(advice.notes for advice in jobs))]

    costs = []
    for advice in jobs[:most_jobs]:
        if advice.frontier:
            title = labels.joined("Time and cost", label(advice.job, differing), by=": ")
            costs.append((title, _costs(advice, goal, noun)))
    return Recommendation(_heading(jobs, goal, bool(with_choice)), tuple(lines), tuple(costs))


def _heading(jobs: Sequence[Advice], goal: Goal, names_a_best: bool) -> str:
    if goal.samples:
        units = " or ".join(dict.fromkeys(advice.unit for advice in jobs))
        return labels.plain(f"Advice for {goal.samples:,.0f} {units}")
    return "Advice" if names_a_best else "Note"


def _varying(advice: Advice) -> set[str]:
    return labels.varying(option.key for option in advice.configurations)


def _costs(advice: Advice, goal: Goal, noun: str) -> Grid:
    """Tabulate the configurations' time and cost. If rows are cut, the advised and Pareto-optimal ones stay."""
    frontier = {id(option) for option in advice.frontier}
    advised = (advice.best, advice.cheapest)
    ranked = sorted(advice.configurations, key=lambda option: (option not in advised, id(option) not in frontier))
    shown = _varying(advice)
    rows = []
    for option in sorted(ranked[:_MOST_COST_ROWS], key=lambda option: option.time_s or 0):
        time_s = option.time_s or 0
        row = {
            "configuration": named(option, shown, noun),
            "time": duration(time_s),
            f"{noun}-hours": figure(option.worker_hours or 0, 3),
            "cost": labels.money(option.cost) if option.cost else None,
            "frontier": "yes" if id(option) in frontier else "no",
        }
        if goal.deadline_s:
            row["in time"] = "yes" if time_s <= goal.deadline_s else "no"
        rows.append(row)
    return Grid.of(rows, len(advice.configurations))


def named(option: Configuration, shown: set[str], noun: str) -> str:
    """Name a configuration by its machines and the settings that are `shown`."""
    machines = placed(option.workers, option.nodes, noun)
    if option.servers:
        machines += f" and {counted(option.servers, 'server')}"
    return labels.joined(machines, label(option.key, shown))


def _job_lines(advice: Advice, job: str, goal: Goal, noun: str) -> Iterator[Line]:
    prefix = f"{job}: " if job else ""
    if not advice.configurations:
        yield Line(f"{prefix}nothing measured has a global batch of {goal.max_global_batch:,} or less", "bad")
        return
    quickest = advice.configurations[0]
    if advice.best:
        yield Line(f"{prefix}best is {_described(advice.best, advice, noun)}", "good")
    if quickest is not advice.best:
        yield Line(f"quickest, but not efficient or not proven: {_described(quickest, advice, noun)}", depth=1)
    if advice.cheapest:
        within = f" within {duration(goal.deadline_s)}" if goal.deadline_s else ""
        yield Line(f"cheapest{within}: {_described(advice.cheapest, advice, noun)}", "good", 1)
    elif goal.deadline_s:
        yield Line(f"nothing measured meets the deadline of {duration(goal.deadline_s)}", "bad", 1)


def _described(option: Configuration, advice: Advice, noun: str) -> str:
    """Name a configuration, with its throughput and, if they are known, its time and cost."""
    shown = _varying(advice)
    rate = labels.rate(option.samples_per_s, advice.unit)
    name_has_global_batch = "global_batch" in shown and "global_batch" in option.key
    if option.global_batch and not name_has_global_batch:
        rate += f" at global batch {option.global_batch:,.0f}"
    facts = [rate]
    if option.time_s and option.worker_hours:
        facts.append(duration(option.time_s))
        if option.cost:
            facts.append(f"costs {labels.money(option.cost)}")
        else:
            facts.append(f"{figure(option.worker_hours, 3)} {noun}-hours")
    return f"{named(option, shown, noun)} ({', '.join(facts)})"
