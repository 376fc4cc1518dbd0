"""Adds the costs that a point's profile found to those of its diagnostic windows, and ranks them together."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from orchestrator.analysis.answers import Cost, Curve, CurvePoint
from orchestrator.analysis.stored_profile import StoredProfile
from orchestrator.diagnosis import repeated_data
from orchestrator.diagnosis.anatomy import anatomy_findings, phases
from orchestrator.diagnosis.bare_links import BareLinks
from orchestrator.diagnosis.changes import loading_of
from orchestrator.diagnosis.collectives import unpriced_syncs
from orchestrator.diagnosis.losses import FLOOR
from orchestrator.diagnosis.placing import placed
from orchestrator.diagnosis.profiled import ProfiledPoint
from orchestrator.diagnosis.sites import sites
from orchestrator.results.blame import counts_of, stacks_of
from orchestrator.results.tables import Tables, with_none
from orchestrator.spec.causes import CAUSES, RECURRING, SAMPLED, cause_of_site
from orchestrator.spec.note import Note
from orchestrator.spec.site import Site

_LEAST_CHECKPOINT_BYTES = 10**5
"""The size of a smaller checkpoint explains nothing."""


class _ExplainedCost(NamedTuple):
    cost: Cost
    evidence: Note


class _UnplacedCost(NamedTuple):
    explained: _ExplainedCost
    held_by: tuple[str, ...]
    """The causes under which the diagnostic windows have counted its time."""


def with_profile_costs(profiles: Mapping[str, StoredProfile], tables: Tables, curves: list[Curve]) -> list[Curve]:
    """Add phases, sites, and the profile's costs, to every point that has a whole run."""
    if not profiles:
        return curves
    site_rows = {point_id: rows.to_dict("records") for point_id, rows in with_none(tables.sites).groupby("point_id")}
    links = BareLinks(tables.links)
    diagnosed = []
    for curve in curves:
        profiled = []
        on_gpu = curve.key.get("device") == "gpu"
        for point in curve.points:
            if point.whole_run and point.point_id:
                rows = site_rows.get(point.point_id, [])
                stacks = stacks_of(tables.stacks, point.point_id)
                counts = counts_of(tables.line_counts, point.point_id)
                profile = profiles[point.point_id]
                profiled.append(ProfiledPoint(point, point.whole_run, profile, rows, stacks, counts, on_gpu))
        diagnosed.append(_diagnose_curve(curve, profiled, links) if profiled else curve)
    return diagnosed


def _diagnose_curve(curve: Curve, profiled_points: list[ProfiledPoint], links: BareLinks) -> Curve:
    baseline = profiled_points[0]
    diagnosed = {}
    for profiled in profiled_points:
        point = replace(profiled.point, sites=sites(profiled, baseline, links))
        point = replace(point, loading=loading_of(point.sites, profiled))
        if profiled is not baseline:
            point = _with_costs(replace(profiled, point=point), baseline)
        diagnosed[point.scale] = replace(point, phases=phases(profiled.stacks, point))
    curve = replace(curve, points=tuple(diagnosed.get(point.scale, point) for point in curve.points))
    largest = replace(profiled_points[-1], point=diagnosed[profiled_points[-1].point.scale])
    of_largest = (*unpriced_syncs(largest, links), *anatomy_findings(largest.point, largest.stacks, largest.on_gpu))
    return replace(curve, findings=(*repeated_data.in_an_epoch(curve), *curve.findings, *of_largest))


def _with_costs(profiled: ProfiledPoint, baseline: ProfiledPoint) -> CurvePoint:
    """Merge the profile's costs into a point that has its sites."""
    point = profiled.point
    explained = [*_recurring(profiled, baseline), *_repeated(profiled, baseline)]
    for (cost, note), held_by in (*_sampled(profiled, baseline), *_growing(profiled)):
        point, placed_cost = placed(point, cost, held_by)
        explained.append(_ExplainedCost(placed_cost, note))
    uneven = _uneven_steps(profiled)
    if uneven:  # The windows are too short for such steps, so the profile decides.
        overruled = tuple(replace(cost, significant=False) for cost in point.costs)
        point = replace(point, costs=overruled, causes=(), evidence=())
        if not any(cost.significant and cost.cause == uneven.cost.cause for cost, _ in explained):
            explained.insert(0, uneven)
    point = _with_own_collectives(point)

    costs = (*point.costs, *(cost for cost, _ in explained))
    point = replace(point, costs=tuple(_with_line(cost, point) for cost in costs))
    evidence = {cost.cause: note for cost, note in explained if cost.significant}
    return _ranked(point, evidence) if evidence else point


def _ranked(point: CurvePoint, profile_evidence: dict[str, Note]) -> CurvePoint:
    """Order all significant causes by size, and put the evidence of the largest first."""
    significant = sorted((cost for cost in point.costs if cost.significant), key=lambda cost: -cost.seconds)
    causes = tuple(cost.cause for cost in significant)
    from_profile = tuple(profile_evidence[cause] for cause in causes if cause in profile_evidence)
    if not point.causes:  # The windows named nothing, so what they say is beside the point.
        evidence = from_profile
    elif causes[0] in profile_evidence:
        evidence = from_profile + point.evidence
    else:
        evidence = point.evidence + from_profile
    return replace(point, cause=causes[0], causes=causes, evidence=evidence)


def _recurring(profiled: ProfiledPoint, baseline: ProfiledPoint) -> Iterator[_ExplainedCost]:
    """Yield the cost of each kind of work between steps: the part that does not shrink as workers are added."""
    for cause in RECURRING:
        time_s = profiled.profile.recurring_by_cause[cause.name]
        ideal_s = profiled.shrink(baseline) * baseline.profile.recurring_by_cause[cause.name]
        if time_s or ideal_s:
            ideal_error_s = profiled.shrink(baseline) * baseline.profile.error_s(cause.name)
            half_width = math.hypot(profiled.profile.error_s(cause.name), ideal_error_s)
            cost = _cost(profiled, cause.name, time_s - ideal_s)
            cost = replace(cost, low=cost.seconds - half_width, high=cost.seconds + half_width)
            yield _ExplainedCost(cost, _share_of_run(profiled, cause.name, time_s))


def _sampled(profiled: ProfiledPoint, baseline: ProfiledPoint) -> Iterator[_UnplacedCost]:
    """Yield the cost of each cause that only stack samples show."""
    for cause in SAMPLED:
        time_s = _sampled_s(profiled, cause.name)
        if time_s:
            cost = _cost(profiled, cause.name, time_s - profiled.shrink(baseline) * _sampled_s(baseline, cause.name))
            yield _UnplacedCost(_ExplainedCost(cost, _share_of_run(profiled, cause.name, time_s)), ("unexplained",))


def _sampled_s(profiled: ProfiledPoint, kind: str) -> float:
    return sum(seconds.get(kind, 0) for seconds in profiled.seconds_by_line.values())


def _growing(profiled: ProfiledPoint) -> Iterator[_UnplacedCost]:
    """Yield the cost of work that grows with the ranks.

    Counts or stacks may show that it does. Otherwise it is the loss that no window took away, if one line has it.
    """
    point = profiled.point
    site = point.sites[0] if point.sites else None
    if site is None or site.kind not in ("growing_work", "compute"):
        return
    held_by: tuple[str, ...] = ("unexplained",)
    if site.kind == "growing_work":
        held_by = ("unexplained", "small_batch", "contention")
    elif site.fix == Note("changes.tf_function"):  # No window can part a strategy's replicas from their sync.
        held_by = ("unexplained", "communication", "contention")
    elif "unexplained" not in point.causes or site.fix != Note("changes.stop_growth"):
        return
    cost = replace(_cost(profiled, "growing_work", site.lost_s), file=site.file, line=site.line)
    yield _UnplacedCost(_ExplainedCost(cost, _of_site(site)), held_by)


def _repeated(profiled: ProfiledPoint, baseline: ProfiledPoint) -> Iterator[_ExplainedCost]:
    lost_s = repeated_data.lost_s(profiled.run, baseline.run)
    if lost_s:
        cost = replace(_cost(profiled, "repeated_data", lost_s), significant=True, overlaps=True)
        yield _ExplainedCost(cost, Note("repeated_data.cause"))


def _uneven_steps(profiled: ProfiledPoint) -> _ExplainedCost | None:
    """Return the cost of waiting for the rank with the longest step, if steps vary and the windows missed that."""
    point = profiled.point
    if not (profiled.profile.uneven and point.sites) or point.cause == "straggler":
        return None
    worst = max(point.sites, key=lambda site: site.lost_s)
    if worst.kind not in ("compute", "uneven_batches", "pause") or worst.lost_s <= 2 * FLOOR * profiled.run.step_s:
        return None
    cause = "pause" if worst.kind == "pause" else "straggler"
    cost = replace(_cost(profiled, cause, worst.lost_s), file=worst.file, line=worst.line, overlaps=True)
    return _ExplainedCost(cost, Note("evidence.uneven_steps", lost_s=worst.lost_s))


def _with_own_collectives(point: CurvePoint) -> CurvePoint:
    """Replace the evidence with a note on the costliest line, if that line's collectives are the main cause.

    That is so where the script calls collectives itself, or DDP broadcasts buffers or syncs on every micro-batch.
    """
    working = [site for site in point.sites if site.what.code != "sites.builds"]
    if point.cause != "communication" or not working or working[0].kind not in ("sync", "no_sync"):
        return point
    if working[0].what.code == "sites.mostly_waits":
        return point
    return replace(point, evidence=(_of_site(working[0]),))


def _of_site(site: Site) -> Note:
    return Note("evidence.site", file=site.file, line=site.line, what=site.what, lost_s=site.lost_s)


def _cost(profiled: ProfiledPoint, cause: str, lost_s: float) -> Cost:
    significant = lost_s > FLOOR * profiled.run.step_s
    return Cost(profiled.point.point_id, cause, lost_s, None, None, "samples", significant=significant)


def _with_line(cost: Cost, point: CurvePoint) -> Cost:
    """Give a cost the line of the costliest site that has its cause, unless it has a line already."""
    if cost.file is None:
        for site in point.sites:
            if cause_of_site(site.kind) is CAUSES[cost.cause]:
                return replace(cost, file=site.file, line=site.line)
    return cost


def _share_of_run(profiled: ProfiledPoint, cause: str, time_s: float) -> Note:
    profile = profiled.profile
    saved_bytes = profile.checkpoint_bytes or 0
    return Note(
        "evidence.share_of_run",
        cause=cause,
        share=time_s / profiled.run.step_s,
        epoch_s=time_s * profile.epoch_steps if profile.epoch_steps else None,
        saved_bytes=saved_bytes if cause == "checkpoint" and saved_bytes > _LEAST_CHECKPOINT_BYTES else None,
    )
