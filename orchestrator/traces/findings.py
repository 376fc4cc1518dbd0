"""What is worth telling beside the verdict: habits that the counts give away, and what the trace lacks."""

from collections.abc import Iterator, Sequence

from orchestrator.spec.note import Note
from orchestrator.traces.device import Timeline
from orchestrator.traces.ranks import Rank
from orchestrator.traces.work import CPU

HOST_CAUSES = ("launch", "host_sync", "pause")
MUCH_UNEXPLAINED = 0.1
_MANY_A_STEP = 50
_COLLECTIVES = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
}


def findings(rank: Rank, costly: set[str]) -> Iterator[Note]:
    """Yield the counts that bear on the `costly` causes, as one rank shows them."""
    timeline = rank.timeline
    steps = timeline.steps.count
    syncs = sum(timeline.syncs.values())
    is_host_bound = bool(costly & set(HOST_CAUSES))
    if timeline.calls.items >= _MANY_A_STEP * (steps or 1) and (syncs or is_host_bound):
        waiting = sum(calls for origin, calls in timeline.syncs.items() if _reads_a_number(origin.operator))
        yield Note("trace.many_items", calls=timeline.calls.items, steps=steps, waiting=waiting, syncs=syncs)
    if is_host_bound and timeline.calls.allocations >= (steps or _MANY_A_STEP) > 1 and not timeline.steps.warms_up:
        yield Note("trace.allocates", calls=timeline.calls.allocations, steps=steps)
    unexplained = rank.cost_s("") / timeline.step_s
    if unexplained > MUCH_UNEXPLAINED and timeline.calls.launches:
        yield Note("trace.unexplained", share=unexplained, graphs=timeline.calls.graphs)
    if costly:
        yield from _many_collectives(timeline)
    launches = int(timeline.kernels["calls"].sum())
    if "launch" in costly and launches:
        yield Note("trace.kernels", calls=launches, steps=steps, mean_s=timeline.kernels["seconds"].sum() / launches)


def _reads_a_number(operator: str) -> bool:
    return operator in ("aten::item", "aten::is_nonzero", "aten::_local_scalar_dense")


def _many_collectives(timeline: Timeline) -> Iterator[Note]:
    table = timeline.collectives[timeline.collectives["counted"]]
    names = [f"{origin.operator} {name}" for origin, name in zip(table["origin"], table["name"], strict=True)]
    nouns = {name: _noun(name) for name in set(names)}
    steps = timeline.steps.count
    for noun, seconds in (table["end"] - table["start"]).groupby([nouns[name] for name in names]) if names else ():
        if len(seconds) >= _MANY_A_STEP * (steps or 1):
            median_s = float(seconds.median())
            yield Note("trace.many_collectives", noun=noun, calls=len(seconds), steps=steps, median_s=median_s)


def _noun(name: str) -> str:
    squeezed = name.lower().replace("_", "")
    return next((noun for word, noun in _COLLECTIVES.items() if word in squeezed), "collective")


def lacks(ranks: Sequence[Rank], cause: str | None) -> Iterator[Note]:
    """Yield what the traces leave unknown, each with the way to record it."""
    timelines = [rank.timeline for rank in ranks]
    first = timelines[0]
    if first.device == CPU:
        yield Note("trace.no_kernels") if first.is_blind else Note("trace.on_cpu")
    elif not first.calls.operators:
        yield Note("trace.no_operators")
    if first.steps.count is None:
        yield Note("trace.no_steps")
    elif first.steps.count == 1:
        yield Note("trace.one_step")
    if any(timeline.steps.warms_up for timeline in timelines):
        yield Note("trace.warm_up")
    if not first.has_stacks:
        yield Note("trace.no_stacks")
    elif any(not origin.exact for origin in first.kernels["origin"]):
        yield Note("trace.functions_only")
    if cause in HOST_CAUSES:
        yield Note("trace.overhead", stacks=first.has_stacks)
    yield from _lacking_ranks(ranks)


def _lacking_ranks(ranks: Sequence[Rank]) -> Iterator[Note]:
    first = ranks[0].timeline
    communicating = [rank for rank in ranks if len(rank.timeline.collectives)]
    unmatched = tuple(rank.number for rank in communicating if rank.waiting.intervals is None)
    if communicating and len(ranks) == 1:
        yield Note("trace.one_rank", rank=ranks[0].number, world_size=first.world_size)
    elif unmatched:
        yield Note("trace.unmatched", ranks=unmatched)
    if 1 < len(ranks) < (first.world_size or 0):
        yield Note("trace.some_ranks", ranks=len(ranks), world_size=first.world_size)
