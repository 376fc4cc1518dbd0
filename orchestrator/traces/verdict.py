"""Gives the verdict on the traces of one run."""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

from orchestrator.secrets import redact
from orchestrator.traces.answer import RankFigures, TraceAnswer, TraceCost
from orchestrator.traces.files import latest_capture
from orchestrator.traces.findings import MUCH_UNEXPLAINED, findings, lacks
from orchestrator.traces.ranks import Rank, read_ranks
from orchestrator.traces.sites import LEAST_SHARE, kernels_by_line, kernels_by_operator, sites
from orchestrator.traces.work import CPU

FLOOR = 0.05
"""The share of a step below which a cost is no cause."""
_CAUSES = ("input", "host_sync", "launch", "pause", "copy", "communication", "straggler")
_IDLE_PARTS = ("data", "host_sync", "launch", "other")
_MOST_LISTED = 20
_MOST_FOR_A_RANK = 5


def analyze(paths: Sequence[Path], whole_file: bool = False) -> TraceAnswer:
    """Read one trace for each rank, and say where a step's time goes. See `device.timelines` for `whole_file`."""
    paths, notes = latest_capture(paths)
    ranks = read_ranks(paths, whole_file)
    first = ranks[0].timeline
    step_s = fmean(rank.timeline.step_s for rank in ranks)
    straggler = _straggler(ranks, step_s)
    is_blind = any(rank.timeline.is_blind for rank in ranks)
    costs = () if is_blind else _costs(ranks, straggler, step_s)
    cause = None if is_blind else _cause(ranks, costs, step_s)

    # The others wait for the straggler, so only what it spends makes the step longer.
    deciding = [straggler] if straggler and cause == "straggler" else ranks
    held_up_by = _held_up_by(straggler, ranks) if straggler else None
    costly = {cost.cause for cost in costs if cost.share >= FLOOR}
    if held_up_by and cause == "straggler":
        costly.add(held_up_by)
    gpus = dict.fromkeys(rank.timeline.gpu for rank in ranks if rank.timeline.gpu)
    return TraceAnswer(
        name=redact(Path(os.path.commonpath([path.absolute() for path in paths])).name),
        cause=cause,
        straggler=straggler.number if straggler else None,
        held_up_by=held_up_by,
        on_gpu=first.device != CPU,
        gpu=redact(" and ".join(gpus)) or None,
        world_size=first.world_size,
        steps=first.steps.count,
        step_s=step_s,
        compute_s=fmean(rank.compute_s for rank in ranks),
        costs=costs,
        sites=() if is_blind else sites(deciding, _MOST_LISTED),
        kernels=kernels_by_operator(ranks, _MOST_LISTED),
        lines=kernels_by_line(ranks, _MOST_LISTED),
        findings=tuple(findings(deciding[0], costly)),
        ranks=tuple(map(_figures, ranks)),
        warnings=(*notes, *lacks(ranks, held_up_by if cause == "straggler" else cause)),
        timelines=tuple(ranks),
    )


def _costs(ranks: Sequence[Rank], straggler: Rank | None, step_s: float) -> tuple[TraceCost, ...]:
    """Return what each cause takes of the mean rank's step, the largest first. Waiting is that of those who wait."""
    costs = []
    for cause in _CAUSES:
        paying = [rank for rank in ranks if cause != "straggler" or rank is not straggler]
        share = fmean(rank.cost_s(cause) / rank.timeline.step_s for rank in paying)
        if share >= LEAST_SHARE:
            costs.append(TraceCost(cause, share * step_s, share, 1 / max(1 - share, LEAST_SHARE)))
    return tuple(sorted(costs, key=lambda cost: -cost.share))


def _cause(ranks: Sequence[Rank], costs: Sequence[TraceCost], step_s: float) -> str | None:
    largest_s = costs[0].time_s if costs else 0.0
    unexplained_s = fmean(rank.cost_s("") for rank in ranks)
    if unexplained_s > max(largest_s, MUCH_UNEXPLAINED * step_s):
        return None
    if largest_s < FLOOR * step_s:
        return None if ranks[0].timeline.device == CPU else "compute"
    # Ranks that communicate for very unequal times probably wait, though that could not be shown.
    unmatched_s = [rank.cost_s("communication") for rank in ranks if rank.waiting.intervals is None]
    if costs[0].cause == "communication" and unmatched_s and max(unmatched_s) > 2 * min(unmatched_s):
        return None
    return costs[0].cause


def _straggler(ranks: Sequence[Rank], step_s: float) -> Rank | None:
    """Return the rank that causes clearly more than its share of the waiting, if that is worth naming."""
    if len(ranks) < 2:
        return None
    worst, second, *_ = sorted(ranks, key=lambda rank: -rank.waiting.kept_waiting_s)
    waited_s = fmean(rank.cost_s("straggler") for rank in ranks if rank is not worst)
    total_s = sum(rank.waiting.kept_waiting_s for rank in ranks)
    stands_out = worst.waiting.kept_waiting_s > max(total_s / 3, 3 * second.waiting.kept_waiting_s)
    return worst if stands_out and waited_s >= FLOOR * step_s else None


def _held_up_by(straggler: Rank, ranks: Sequence[Rank]) -> str | None:
    """Return the cause on which the straggler spends most beyond the usual rank, if that explains much of the wait."""
    others = [rank for rank in ranks if rank is not straggler]
    excess_s = {"compute": straggler.compute_s - median(rank.compute_s for rank in others)}
    for cause in ("input", "host_sync", "launch", "pause", "copy"):
        excess_s[cause] = straggler.cost_s(cause) - median(rank.cost_s(cause) for rank in others)
    cause = max(excess_s, key=excess_s.__getitem__)
    return cause if excess_s[cause] > fmean(rank.cost_s("straggler") for rank in others) / 4 else None


def _figures(rank: Rank) -> RankFigures:
    timeline, pieces = rank.timeline, rank.pieces
    by_part = pieces.groupby("part")["seconds"].sum()
    idle_by = {part: float(by_part.get(part, 0)) for part in _IDLE_PARTS}
    waited = rank.waiting.intervals
    return RankFigures(
        rank=rank.number,
        device=None if timeline.device == CPU else timeline.device,
        span_s=timeline.span.seconds,
        compute_s=max(0.0, timeline.span.seconds - float(by_part.sum())),
        exposed_communication_s=float(by_part.get("communication", 0)),
        exposed_copy_s=float(by_part.get("copy", 0)),
        idle_s=sum(idle_by.values()),
        communication_s=timeline.communicating.seconds,
        waiting_s=None if waited is None else waited.seconds,
        exposed_waiting_s=None if waited is None else float(pieces["seconds"][pieces["cause"] == "straggler"].sum()),
        idle_by=idle_by,
        steps=timeline.steps.count,
        host_syncs=sum(timeline.syncs.values()),
        collectives=int(timeline.collectives["counted"].sum()),
        kernels=kernels_by_operator([rank], _MOST_FOR_A_RANK),
        sites=sites([rank], _MOST_FOR_A_RANK),
    )
