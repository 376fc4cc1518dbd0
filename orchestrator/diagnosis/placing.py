"""Moves the time that the diagnostic windows could not place to the cause that the profile found for it."""

from dataclasses import replace

from orchestrator.analysis.answers import Cost, CurvePoint
from orchestrator.diagnosis.losses import FLOOR
from orchestrator.spec.note import Note

_NOTES_OF_CAUSE = {
    "unexplained": ("evidence.unexplained", "evidence.likeliest", "evidence.unsure"),
    "communication": ("evidence.gradient_sync", "evidence.bare_all_reduce", "evidence.transport"),
    "contention": ("evidence.contention",),
    "small_batch": ("evidence.small_batch",),
}


def placed(point: CurvePoint, cost: Cost, held_by: tuple[str, ...]) -> tuple[CurvePoint, Cost]:
    """Take a sampled cost's seconds out of the first of the causes in `held_by` that have them.

    Return the point and the cost, which then add up to the step as before. If those causes hold under half of the cost,
    nothing is moved, and the cost is marked as overlapping.
    """
    taken: dict[str, float] = {}
    for cause in held_by:
        held_s = point.step_costs[cause].seconds if cause in point.step_costs else 0
        part_s = min(held_s, cost.seconds - sum(taken.values()))
        if part_s > 0:
            taken[cause] = part_s
    if not taken or sum(taken.values()) < cost.seconds / 2:
        return point, replace(cost, overlaps=True)
    for cause, seconds in taken.items():
        point = _less(point, cause, seconds)
    return point, replace(cost, seconds=sum(taken.values()))


def _less(point: CurvePoint, cause: str, seconds: float) -> CurvePoint:
    """Return the point with so many seconds less of a cause, and without the evidence that told of all of them."""
    old = point.step_costs[cause]
    low, high = (None if bound is None else bound - seconds for bound in (old.low, old.high))
    rest_s = old.seconds - seconds
    significant = old.significant and rest_s > FLOOR * (point.step_time_s or 0) and (low is None or low > 0)
    rest = replace(old, seconds=rest_s, low=low, high=high, significant=significant)

    evidence = tuple(note for note in point.evidence if note.code not in _NOTES_OF_CAUSE[cause])
    if significant:
        evidence = (Note("evidence.rest", cause=cause, loss_s=rest_s), *evidence)
    costs = tuple(rest if cost is old else cost for cost in point.costs)
    point = replace(point, costs=costs, evidence=evidence)
    parts = point.step_breakdown_s
    if not (parts and cause in parts and "compute" in parts):
        return point
    moved_s = min(seconds, parts[cause])
    parts = parts | {cause: parts[cause] - moved_s, "compute": parts["compute"] + moved_s}
    return replace(point, step_breakdown_s=parts, bottleneck=max(parts, key=parts.__getitem__))
