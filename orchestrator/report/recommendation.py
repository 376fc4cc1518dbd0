"""The advice in words: the best configuration of each job, and its time and cost."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.analysis import labels
from orchestrator.analysis.advice import Advice, Configuration, Goal, advise
from orchestrator.analysis.labels import label
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import counted, duration, figure, placed
from orchestrator.report.text import Grid, Line

_MOST_COST_ROWS = 12


@dataclass(frozen=True)
class Recommendation:
    heading: str
    lines: tuple[Line, ...]
    costs: tuple[tuple[str, Grid], ...]
    """A heading and a table for each job, if its size was given."""


def recommendation(summary: Summary, goal: Goal, most_jobs: int) -> Recommendation:
    """No best is named for a job with one curve and no goal: its verdict is the advice."""
    advice, noun = advise(summary, goal), summary.worker_noun
    differing = labels.varying(one.job for one in advice)
    asked = [one for one in advice if goal != Goal() or labels.varying(c.key for c in one.configurations)]
    lines = [line for one in asked[:most_jobs] for line in _job(one, label(one.job, differing), goal, noun)]
    if len(asked) > most_jobs:
        lines.append(Line(f"and {counted(len(asked) - most_jobs, 'more job')}, which --json lists", "aside"))
    lines += [Line(note, "aside") for note in dict.fromkeys(note for one in advice for note in one.notes)]
    costs = tuple(
        (": ".join(filter(None, ["Time and cost", label(one.job, differing)])), _costs(one, goal, noun))
        for one in advice[:most_jobs]
        if one.frontier
    )
    units = " or ".join(dict.fromkeys(one.unit for one in advice))
    heading = f"Advice for {goal.samples:,.0f} {units}" if goal.samples else "Advice" if asked else "Note"
    return Recommendation(labels.plain(heading), tuple(lines), costs)


def _costs(advice: Advice, goal: Goal, noun: str) -> Grid:
    """What is advised and the frontier are kept, whatever else has to be left out."""
    frontier = {id(one) for one in advice.frontier}
    ranked = sorted(
        advice.configurations, key=lambda one: (one not in (advice.best, advice.cheapest), id(one) not in frontier)
    )
    shown = labels.varying(one.key for one in advice.configurations)
    rows = []
    for one in sorted(ranked[:_MOST_COST_ROWS], key=lambda one: one.time_s or 0):
        late = goal.deadline_s and (one.time_s or 0) > goal.deadline_s
        rows.append(
            {
                "configuration": named(one, shown, noun),
                "time": duration(one.time_s or 0),
                f"{noun}-hours": figure(one.worker_hours or 0, 3),
                "cost": one.cost and labels.money(one.cost),
                "frontier": "yes" if id(one) in frontier else "no",
                "in time": goal.deadline_s and ("no" if late else "yes"),
            }
        )
    return Grid.of(rows, len(advice.configurations))


def named(one: Configuration, shown: set[str], noun: str) -> str:
    servers = f" and {counted(one.servers, 'server')}" if one.servers else ""
    return ", ".join(filter(None, [placed(one.workers, one.nodes, noun) + servers, label(one.key, shown)]))


def _job(advice: Advice, job: str, goal: Goal, noun: str) -> Iterator[Line]:
    prefix = f"{job}: " if job else ""
    if not advice.configurations:
        yield Line(f"{prefix}nothing measured has a global batch of {goal.max_global_batch:,} or less", "bad")
        return
    shown = labels.varying(one.key for one in advice.configurations)

    def told(one: Configuration) -> str:
        facts = [labels.rate(one.samples_per_s, advice.unit)]
        if one.global_batch and "global_batch" not in shown & set(one.key):
            facts[0] += f" at global batch {one.global_batch:,.0f}"
        if one.time_s and one.worker_hours:
            price = f"costs {labels.money(one.cost)}" if one.cost else f"{figure(one.worker_hours, 3)} {noun}-hours"
            facts += [duration(one.time_s), price]
        return f"{named(one, shown, noun)} ({', '.join(facts)})"

    quickest = advice.configurations[0]
    if advice.best:
        yield Line(f"{prefix}best is {told(advice.best)}", "good")
    if quickest is not advice.best:
        yield Line(f"quickest, but not efficient or not proven: {told(quickest)}", depth=1)
    if goal.deadline_s and not advice.cheapest:
        yield Line(f"nothing measured meets the deadline of {duration(goal.deadline_s)}", "bad", 1)
    elif advice.cheapest:
        within = f" within {duration(goal.deadline_s)}" if goal.deadline_s else ""
        yield Line(f"cheapest{within}: {told(advice.cheapest)}", "good", 1)
