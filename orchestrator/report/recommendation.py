"""The advice in words: the best configuration of each job, and its time and cost."""

from collections.abc import Iterator, Sequence

from orchestrator.analysis.advice import Advice, Configuration, Goal
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import counted, duration, figure, placed
from orchestrator.report import labels
from orchestrator.report.labels import label
from orchestrator.report.verdict import Grid, Line


def recommendation(summary: Summary, advice: Sequence[Advice], goal: Goal, most_jobs: int) -> tuple[Line, ...]:
    """Nothing is said of a job with one curve and no goal: its verdict is the advice."""
    differing = labels.varying(one.job for one in advice)
    asked = [one for one in advice if goal != Goal() or labels.varying(c.key for c in one.configurations)]
    lines = [
        line for one in asked[:most_jobs] for line in _job(one, label(one.job, differing), goal, summary.worker_noun)
    ]
    if len(asked) > most_jobs:
        lines.append(Line(f"and {counted(len(asked) - most_jobs, 'more job')}, which --json lists", "aside"))
    return (*lines, *(Line(note, "aside") for note in dict.fromkeys(note for one in advice for note in one.notes)))


def costs(advice: Advice, goal: Goal, noun: str, most_rows: int) -> Grid:
    """The frontier is kept, whatever else has to be left out."""
    frontier = {id(one) for one in advice.frontier}
    kept = sorted(advice.configurations, key=lambda one: id(one) not in frontier)[:most_rows]
    shown = labels.varying(one.key for one in advice.configurations)
    rows = []
    for one in sorted(kept, key=lambda one: one.time_s or 0):
        late = goal.deadline_s and (one.time_s or 0) > goal.deadline_s
        remark = "misses the deadline" if late else "" if id(one) in frontier else "another is no slower and cheaper"
        price = labels.money(one.cost) if one.cost else figure(one.worker_hours or 0, 3)
        rows.append((named(one, shown, noun), duration(one.time_s or 0), price, remark))
    header = ("configuration", "time", "cost" if goal.price_per_hour else f"{noun}-hours", "")
    return Grid(header, tuple(rows), len(advice.configurations) - len(rows))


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
        if one.global_batch:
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
