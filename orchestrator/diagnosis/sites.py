"""Finds the lines of source that a point loses or wastes its time in, from its profile."""

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from orchestrator.diagnosis.anatomy import called_function, depth, share_under
from orchestrator.diagnosis.bare_links import BareLinks
from orchestrator.diagnosis.changes import broadcasts_buffers, change_for
from orchestrator.diagnosis.collectives import Collectives
from orchestrator.diagnosis.growth import Growth, callers, growths
from orchestrator.diagnosis.heavy_work import heavy_work
from orchestrator.diagnosis.profiled import ProfiledPoint, StoredSite, place_of
from orchestrator.diagnosis.pruning import pruned
from orchestrator.diagnosis.repeated_data import repeats_data
from orchestrator.spec.line_count import Place
from orchestrator.spec.note import Note
from orchestrator.spec.site import Site

LEAST_LOSS = 0.02
"""The share of a step that a line must lose against perfect scaling to be named."""
LEAST_WASTE = 0.1
"""A line is also named if it spends over this share of a step on anything but training."""
_ONLY_CALLS = 0.75
"""A line only calls another if that holds this share of its time."""
_TRAINING = ("compute", "backward")
_WORK_OF_SETTING = {
    "loader_start": "loader_start",
    "validation": "validation",
    "checkpoint": "checkpoint",
    "input": "input",
    "dispatch": "input",
    "backward": "backward",
}
"""For each role that a stored setting can have, the kind of site whose time it decides."""
_WHOLE_CAUSE = ("loader_start", "dispatch")
"""The settings that alone cause the time of their kind of site, and so are listed before it."""
_COMPUTING = ("sites.computes", "sites.overhead", "sites.in_turns", "sites.on_one_rank")
"""The notes of lines that may be slow for their batch's size."""
_ORDER_BATCHES = ("input", "order")
"""The settings that decide which samples make a batch."""


class _Precedence(IntEnum):
    """Whether a line is listed before or after the line that spends the same seconds."""

    AFTER = -1
    PLAIN = 0
    BEFORE = 1


class _Ranked(NamedTuple):
    site: Site
    precedence: _Precedence = _Precedence.PLAIN

    def weight(self) -> tuple[float, int, float]:
        return self.site.saves_s, self.precedence, self.site.time_s


def sites(profiled: ProfiledPoint, baseline: ProfiledPoint, links: BareLinks) -> tuple[Site, ...]:
    """Return the lines in which a point loses or wastes time, those that would save most first.

    A line that is as slow on the baseline has a `lost_s` of 0. Where work grows with the ranks, the line at which that
    starts is listed too. So is the line that built an object whose settings are at fault, such as a DataLoader.
    """
    # Of two lines with the same seconds, the one that asks for the work stays ahead of the one that does it.
    outermost_first = sorted(profiled.seconds_by_line, key=lambda place: depth(profiled.stacks, place))
    working = {place: _working_line(place, profiled, baseline, links) for place in outermost_first}
    ranked = {place: _Ranked(site) for place, site in working.items() if site}
    ranked |= dict(_only_calling(ranked, profiled))
    grown = growths(profiled, baseline)
    growing = {place for growth in grown for place in growth.lines}
    heavy = list(heavy_work(profiled, baseline))
    if all((site.file, site.line) not in growing for site in heavy):
        ranked = _with_heavy_work(ranked, heavy)
    for growth in reversed(grown):
        changed = dict(_growing(growth, profiled, baseline, ranked))
        ranked = changed | {place: entry for place, entry in ranked.items() if place not in changed}

    known = list(ranked.values())
    for row in profiled.of_kind("setting"):
        setting = _setting(row, profiled, baseline, known)
        if setting and (place_of(row) not in ranked or setting.weight() >= ranked[place_of(row)].weight()):
            ranked[place_of(row)] = setting
    return pruned([entry.site for entry in sorted(ranked.values(), key=_Ranked.weight, reverse=True)], profiled)


def _only_calling(known: dict[Place, _Ranked], profiled: ProfiledPoint) -> Iterator[tuple[Place, _Ranked]]:
    """Yield each line of a loader that only calls another site, put behind that one.

    In a sampler the call is itself the fault, since no row need be read there.
    """
    loading = {place: entry.site for place, entry in known.items() if entry.site.kind == "input"}
    for place, site in loading.items():
        if site.fix == Note("changes.cheaper_sampler"):
            continue
        for inner_place, inner in loading.items():
            if not profiled.is_library(inner.file) and share_under(profiled.stacks, place, inner_place) > _ONLY_CALLS:
                yield place, _Ranked(replace(site, saves_s=min(site.saves_s, inner.saves_s)), _Precedence.AFTER)


def _with_heavy_work(known: dict[Place, _Ranked], heavy: list[Site]) -> dict[Place, _Ranked]:
    """Add the sites of heavy work, in place of any on their lines that would save less."""
    ranked = dict(known)
    for site in heavy:
        place = (site.file or "", site.line or 0)
        if place not in ranked or ranked[place].site.saves_s < site.saves_s:
            ranked.pop(place, None)
            ranked[place] = _Ranked(site)
    return ranked


def _working_line(place: Place, profiled: ProfiledPoint, baseline: ProfiledPoint, links: BareLinks) -> Site | None:
    """Return a site for a line that loses over 2% of the step against perfect scaling, or wastes over 10%."""
    seconds = profiled.seconds_by_line[place]
    ideal = profiled.ideal_seconds(place, baseline)
    lost_s = profiled.lost_s(place, baseline)
    waste = {kind: time_s for kind, time_s in seconds.items() if _is_waste(profiled.row(place, kind), profiled)}
    collectives = Collectives.at(place, profiled, links)
    if collectives and collectives.kind == "no_sync" and "backward" in seconds:  # The baseline may sync as often.
        waste["backward"] = min(seconds["backward"], collectives.spare_s)
    if lost_s > LEAST_LOSS * profiled.run.step_s:
        kind = max(seconds, key=lambda kind: seconds[kind] - ideal.get(kind, 0))
    elif sum(waste.values()) > LEAST_WASTE * profiled.run.step_s:
        kind = max(waste, key=waste.__getitem__)
    else:
        return None

    if kind in ("validation", "checkpoint") and profiled.stacks:  # A trainer's line does much else besides.
        seconds = waste = {kind: seconds[kind]}
        lost_s = max(0.0, seconds[kind] - ideal.get(kind, 0))
    row = profiled.row(place, kind)
    told = [kind] if profiled.stacks else list(seconds)  # Stored answers told the whole line's time.
    what = _what(row, sum(seconds[each] for each in told), sum(ideal.get(each, 0) for each in told), profiled, baseline)
    saves_s = max(lost_s, sum(waste.values()))
    site = Site(*place, profiled.code(place), lost_s, what, sum(seconds.values()), kind, saves_s=saves_s)
    site = replace(site, fix=change_for(site, row, profiled))
    if collectives and kind in ("sync", *_TRAINING) and row.get("stage") != "buffers":
        return _communicating(site, collectives, profiled)
    return site


def _is_waste(row: StoredSite, profiled: ProfiledPoint) -> bool:
    """Return whether a row's time is anything but training. On a GPU, overhead may hide behind the device."""
    if row["kind"] not in _TRAINING or row.get("stage") == "compiling":
        return True
    return row.get("stage") == "overhead" and not profiled.on_gpu


def _what(row: StoredSite, time_s: float, ideal_s: float, profiled: ProfiledPoint, baseline: ProfiledPoint) -> Note:
    stage = row.get("stage")
    if row["kind"] != "compute":
        what = Note("sites.spends", kind=row["kind"], time_s=time_s)
        if stage in ("sampler", "storage", "decoding", "collating", "buffers"):
            what = Note("sites.stage", stage=stage, time_s=time_s)
    elif stage in ("compiling", "replicas_in_turn"):
        what = Note("sites.stage", stage=stage, time_s=time_s)
    elif stage == "overhead":
        inside = called_function(profiled.stacks, place_of(row))
        what = Note("sites.overhead", time_s=time_s, ideal_s=None if profiled is baseline else ideal_s, inside=inside)
    else:
        what = Note("sites.computes", time_s=time_s, ideal_s=ideal_s)

    if row.get("late_rank") is not None:
        return Note("sites.on_one_rank", what=what, rank=int(row["late_rank"]))
    return Note("sites.in_turns", what=what) if row.get("in_turns") else what


def _communicating(site: Site, collectives: Collectives, profiled: ProfiledPoint) -> Site:
    """Describe a line by its collectives, which answer for little more than their bare time."""
    bare_s = collectives.bare_s or 0
    if site.kind == collectives.kind == "backward" and collectives.bare_s is not None:
        # The rest of a backward pass's loss is a wait for ranks or cores, which no change to this line would end.
        measured = profiled.point.step_costs.get("communication")
        sync_s = max(bare_s, measured.seconds if measured else 0)
        site = replace(site, saves_s=min(site.saves_s, sync_s))
    if not collectives.cannot_explain(site.lost_s):
        return replace(site, kind=collectives.kind, what=collectives.what(), fix=collectives.fix())
    if site.kind == "backward":
        what = Note("sites.slower_backward", time_s=site.time_s, bare_s=bare_s)
        return replace(site, kind="compute", what=what, fix=Note("changes.not_the_sync"))
    if site.kind == "sync" and not collectives.by_ddp:
        what = Note("sites.mostly_waits", collectives=collectives.what(), time_s=site.time_s, bare_s=bare_s)
        return replace(site, what=what, lost_s=bare_s, saves_s=bare_s, fix=Note("changes.find_late_rank"))
    return site


def _growing(
    growth: Growth, profiled: ProfiledPoint, baseline: ProfiledPoint, known: dict[Place, _Ranked]
) -> Iterator[tuple[Place, _Ranked]]:
    """Yield a site for the line where growth starts, and put the lines that only bear its cost behind it."""
    bearing = list(growth.lines)
    if growth.by_size:  # A larger forward pass has a larger backward pass.
        bearing += [place for place, entry in known.items() if entry.site.what.code == "sites.slower_backward"]
    lost_s = sum(profiled.lost_s(place, baseline) for place in bearing)
    time_s = sum(sum(profiled.seconds_by_line[place].values()) for place in bearing)
    if lost_s <= LEAST_LOSS * profiled.run.step_s:
        return
    saves_s = min(lost_s, time_s * (1 - 1 / profiled.point.workers)) if growth.repeated else lost_s

    loading = next(
        (known[place].site for place in bearing if place in known and known[place].site.kind == "input"), None
    )
    if loading:  # It is waste on one worker too, and a slow sampler is no faster for being sharded.
        kind, saves_s = "input", max(saves_s, loading.saves_s)
        in_sampler = loading.fix == Note("changes.cheaper_sampler")
        fix = loading.fix if in_sampler else Note("changes.shard_first")
        what = Note("sites.and", first=loading.what, second=growth.what)
    else:
        kind, what = "growing_work", growth.what
        fix = Note("changes.own_share", name=growth.what.values.get("name"), repeated=growth.repeated)
        if growth.repeated and not growth.is_last:
            fix = Note("changes.or_this_gather", name=growth.what["name"])
    start = Site(*growth.start, profiled.code(growth.start), lost_s, what, time_s, kind, saves_s=saves_s, fix=fix)
    yield growth.start, _Ranked(start, _Precedence.BEFORE)

    for place, entry in known.items():
        chain = callers(profiled, place)
        bears = place in bearing or not set(bearing).isdisjoint(chain)
        asks = any(place in callers(profiled, line) for line in bearing)
        if place != growth.start and entry.precedence is not _Precedence.BEFORE and (bears or asks):
            own_s = entry.site.saves_s - (lost_s if asks else entry.site.saves_s)
            behind = replace(entry.site, saves_s=max(own_s, min(entry.site.saves_s, saves_s)), fix=fix)
            yield place, _Ranked(behind)


def _setting(row: StoredSite, profiled: ProfiledPoint, baseline: ProfiledPoint, known: list[_Ranked]) -> _Ranked | None:
    """Return a site for the line that built an object, if the object is at fault. `known` are the working lines."""
    role = row["operation"]
    if role == "repeated_data":
        return _unsharded_loader(row, profiled, baseline)
    if role == "threads":
        return _too_many_threads(row, profiled, baseline)

    if role in _ORDER_BATCHES and profiled.profile.uneven and known:
        worst = max(known, key=_Ranked.weight).site
        if worst.kind == "compute" and worst.what.code in _COMPUTING:
            site = replace(_moved(worst, row), what=Note("sites.uneven_batches", role=role), kind="uneven_batches")
            return _Ranked(replace(site, fix=Note("changes.even_batches")), _Precedence.AFTER)

    working = [entry for entry in known if _is_decided_by(role, entry.site)]
    if not working:
        return None
    worst = max(working, key=_Ranked.weight).site
    if worst.fix == Note("changes.cheaper_sampler") and not profiled.is_library(worst.file):
        return None  # No setting of the loader's mends the user's own sampler.
    site = replace(_moved(worst, row), what=Note("sites.builds", role=role), kind=role)
    if role == "dispatch":
        site = replace(site, fix=Note("changes.no_dispatch"))
    # The user can change this line, and not a library's.
    leads = role in _WHOLE_CAUSE or broadcasts_buffers(worst) or profiled.is_library(worst.file)
    return _Ranked(site, _Precedence.BEFORE if leads else _Precedence.AFTER)


def _is_decided_by(role: str, site: Site) -> bool:
    if broadcasts_buffers(site):
        return role == "backward"
    return site.kind == _WORK_OF_SETTING.get(role)


def _unsharded_loader(row: StoredSite, profiled: ProfiledPoint, baseline: ProfiledPoint) -> _Ranked | None:
    """Return a site for the loader that `row` builds, if the ranks repeat each other's data. Otherwise None."""
    run = profiled.run
    if not repeats_data(run):
        return None
    passes = max(1 / run.distinct_share, profiled.point.workers / baseline.point.workers)
    lost_s = run.step_s * (1 - 1 / passes)
    fix = Note("changes.check_sampler" if profiled.loader.get("distributed_sampler") else "changes.distributed_sampler")
    return _Ranked(_site(row, lost_s, Note("repeated_data.loader"), run.step_s, "repeated_data", fix))


def _too_many_threads(row: StoredSite, profiled: ProfiledPoint, baseline: ProfiledPoint) -> _Ranked | None:
    """Return a site that blames the step's whole loss on the thread count, or None if the loss is 10% or less.

    Too many threads slow every line alike, so no other line stands out.
    """
    lost_s = profiled.run.step_s - profiled.shrink(baseline) * baseline.run.step_s
    if lost_s <= 5 * LEAST_LOSS * profiled.run.step_s:
        return None
    return _Ranked(_site(row, lost_s, Note("sites.threads"), lost_s, "threads", Note("changes.share_cores")))


def _moved(site: Site, row: StoredSite) -> Site:
    return replace(site, file=row["file"], line=row["line"], code=row["code"].strip())


def _site(row: StoredSite, lost_s: float, what: Note, time_s: float, kind: str, fix: Note) -> Site:
    return Site(*place_of(row), row["code"].strip(), lost_s, what, time_s, kind, saves_s=lost_s, fix=fix)
