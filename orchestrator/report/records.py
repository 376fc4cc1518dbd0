"""Tells what happened in recorded runs: hangs, slow ranks, slow-downs, recurring work and lost time."""

from collections.abc import Iterator, Sequence

from orchestrator.analysis.labels import plain
from orchestrator.quantities import counted, duration, figure, placed
from orchestrator.report.text import Line
from orchestrator.report.wording.causes import WORDS
from orchestrator.spec.record import Hang, RecordedRun, Recurring, Slowdown, SlowRank, StuckRanks
from orchestrator.trial.hangs import named

_MOST_RUNS = 4
_MOST_OF_A_KIND = 3
_MOST_GROUPS = 6
_MOST_NODES = 3
_LEAST_SHARE = 0.01
_STATES = {"finished": "", "failed": ", and failed", "unfinished": " so far, or until it was killed"}
_NO_PLACE = {
    "ended": "exited",
    "silent": "no word: frozen, killed, or on a node that is lost",
    "missing": "no file in this record",
}


def headline(records: Sequence[RecordedRun]) -> str | None:
    """Return the opening sentence's conclusion, if the latest run hangs or a lone run was held up."""
    run = records[-1]
    if run.hang:
        stopped = f"no step has ended for {duration(run.hang.since_s)}"
        awaited = run.hang.waiting_for
        return f"{stopped}, and the other ranks wait for {named(awaited)}" if awaited else stopped
    if len(records) > 1:
        return None
    if run.slow_ranks:
        slow = run.slow_ranks
        return f"each step waits {duration(slow[0].late_s)} for {_ranks_on([one.rank for one in slow], _nodes(slow))}"
    if run.slowdowns:
        slowdown = run.slowdowns[0]
        return f"steps became {figure(slowdown.after_s / slowdown.before_s)}x as long from step {slowdown.step:,}"
    return None


def next_steps(records: Sequence[RecordedRun]) -> list[Line]:
    """Return what to do about the latest run's hang or slow node, if it has one."""
    hang = records[-1].hang if records else None
    if hang and hang.waiting_for:
        group = hang.ranks[0]
        place = f"{group.file}:{group.line}" if group.file else "its node and its log"
        return [Line(plain(f"Look at {_ranks_on(group.ranks, group.nodes)} first: {place}."))]
    if hang and len(hang.ranks) == 1 and hang.ranks[0].state == "waiting" and len(hang.ranks[0].ranks) > 1:
        return [Line("All ranks wait at one line, so look at the network and the GPUs: NCCL_DEBUG=INFO tells more.")]
    if records and records[-1].slow_ranks and records[-1].nodes > 1:
        node = records[-1].slow_ranks[0].node
        return [
            Line(plain(f"Run without {node}. If the same rank is slow on another node, it is the code or the data."))
        ]
    return []


def lines(records: Sequence[RecordedRun], every_run: bool = False) -> list[Line]:
    """Return a paragraph for each run. Of many, those with most to tell are chosen."""
    by_news = sorted(records, key=lambda run: (not run.hang, not run.slow_ranks, not run.slowdowns, -run.workers))
    shown = by_news if every_run else by_news[:_MOST_RUNS]
    said = [line for run in records if run in shown for line in _run(run)]
    if len(shown) < len(records):
        said.append(Line(f"and {counted(len(records) - len(shown), 'more run')}, which -v and --json list", "aside"))
    return [Line(plain(line.text), line.kind, line.depth) for line in said]


def _run(run: RecordedRun) -> Iterator[Line]:
    extent = f"{counted(run.steps, 'step')} in {duration(run.wall_s)}{_STATES[run.state]}"
    yield Line(f"{run.output}, {placed(run.workers, run.nodes)}: {extent}")
    if run.hang:
        yield from _hang(run.hang, "hang: ")
    yield from _slow_ranks(run.slow_ranks)
    for slowdown in run.slowdowns[:_MOST_OF_A_KIND]:
        yield from _slowdown(slowdown)
    for work in run.recurring:
        if work.share >= _LEAST_SHARE:
            yield Line(_recurring(work), depth=1)
    if run.steps:
        yield Line(f"start-up: {duration(run.startup_s)}", "aside", 1)
    if run.restarts:
        lost_s = sum(restart.lost_s for restart in run.restarts)
        cost = f"{duration(lost_s)} without training, {lost_s / run.wall_s:.0%} of the run"
        yield Line(f"{counted(len(run.restarts), 'restart')}: {cost}", depth=1)
        earlier_hangs = [restart.hang for restart in run.restarts if restart.hang]
        if earlier_hangs:
            yield from _hang(earlier_hangs[-1], "hang before a restart: ")


def _hang(hang: Hang, heading: str) -> Iterator[Line]:
    yield Line(f"{heading}no step for {duration(hang.since_s)} after step {hang.step:,}", "bad", 1)
    for group in hang.ranks[:_MOST_GROUPS]:
        awaited = "; the others wait for this" if group.ranks[0] in hang.waiting_for else ""
        yield Line(f"{_ranks_on(group.ranks, group.nodes)}: {_where(group)}{awaited}", depth=2)
        yield from _code(group.code, 3)
    if len(hang.ranks) > _MOST_GROUPS:
        yield Line(f"and {counted(len(hang.ranks) - _MOST_GROUPS, 'more place')}, which --json lists", "aside", 2)


def _where(group: StuckRanks) -> str:
    if group.file is None:
        return _NO_PLACE.get(group.state, "nowhere in Python")
    return f"{'waiting ' if group.state == 'waiting' else ''}at {group.file}:{group.line}"


def _slow_ranks(slow_ranks: Sequence[SlowRank]) -> Iterator[Line]:
    """Yield a line for each node's slow ranks, since a node's ranks are mostly slow together."""
    nodes = _nodes(slow_ranks)
    for node in nodes[:_MOST_OF_A_KIND]:
        on_node = [slow for slow in slow_ranks if slow.node == node]
        worst = on_node[0]
        place = f", at {worst.file}:{worst.line}" if worst.file else ""
        late = f"{duration(worst.late_s)} late in a step of {duration(worst.step_s)}{place}"
        yield Line(f"slow: {_ranks_on([slow.rank for slow in on_node], [node])}, {late}", "bad", 1)
        yield from _code(worst.code, 2)
    if len(nodes) > _MOST_OF_A_KIND:
        yield Line(f"and {counted(len(nodes) - _MOST_OF_A_KIND, 'more node')}, which --json lists", "aside", 1)


def _slowdown(slowdown: Slowdown) -> Iterator[Line]:
    when = f"from step {slowdown.step:,}, {duration(slowdown.at_s)} into the run"
    if slowdown.until_step:
        when += f", until step {slowdown.until_step:,}"
    said = f"slow-down {when}: {duration(slowdown.before_s)} a step became {duration(slowdown.after_s)}"
    if slowdown.ranks:
        said += f", on {_ranks_on(slowdown.ranks, slowdown.nodes)}"
    if slowdown.file:
        said += f", at {slowdown.file}:{slowdown.line}"
    yield Line(said, "bad", 1)
    yield from _code(slowdown.code, 2)


def _recurring(work: Recurring) -> str:
    period = f"every {counted(round(work.every_steps), 'step')}" if work.every_steps else "once"
    place = f", at {work.file}:{work.line}" if work.file else ""
    return f"{WORDS[work.cause].label}: {duration(work.each_s)} {period}, {work.share:.0%} of training's time{place}"


def _nodes(slow_ranks: Sequence[SlowRank]) -> list[str]:
    return list(dict.fromkeys(slow.node for slow in slow_ranks))


def _ranks_on(ranks: Sequence[int], nodes: Sequence[str]) -> str:
    if not nodes:
        return named(ranks)
    return f"{named(ranks)} on {', '.join(nodes) if len(nodes) <= _MOST_NODES else counted(len(nodes), 'node')}"


def _code(code: str | None, depth: int) -> Iterator[Line]:
    if code:
        yield Line(code, "code", depth)
