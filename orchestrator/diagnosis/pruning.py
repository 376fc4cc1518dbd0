"""Takes out of a point's sampled sites what the user could not act on: noise, and lines inside a trainer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from orchestrator.diagnosis.losses import FLOOR
from orchestrator.diagnosis.profiled import ProfiledPoint
from orchestrator.spec.causes import cause_of_site
from orchestrator.spec.note import Note
from orchestrator.spec.site import Site

_CLEAR = 0.1
"""Two profiles of one job differ by less than this share of a step on any line."""
_CAUSES_OF_COMPUTE = {"straggler", "contention", "small_batch", "fewer_threads", "unexplained"}
_OF_THE_STEP = ("compute", "backward", "sync", "input", "uneven_batches")
"""The kinds of site whose causes the diagnostic windows can confirm."""


def pruned(sites: Sequence[Site], profiled: ProfiledPoint) -> tuple[Site, ...]:
    """Return the sites that are worth naming, in their order. A profile without a call tree keeps all."""
    if not profiled.stacks:
        return tuple(sites)
    return tuple(site for site in _outside_trainers(sites, profiled) if _is_established(site, profiled))


def _is_established(site: Site, profiled: ProfiledPoint) -> bool:
    """Return whether a site's cost is large, or the diagnostic windows have found its cause too."""
    clear_s = _CLEAR * profiled.run.step_s
    if site.what.code == "sites.mostly_waits":  # It saves nothing, and is only a lead to the rank that is late.
        return site.time_s > clear_s and not profiled.is_library(site.file)
    if site.fix == Note("changes.not_the_sync"):  # The point's costs keep its loss.
        return site.saves_s > FLOOR * profiled.run.step_s
    if site.kind not in _OF_THE_STEP or max(site.saves_s, site.lost_s) > clear_s:
        return True
    if profiled.is_library(site.file):
        return False
    causes = set(profiled.point.causes)
    if site.kind == "compute":
        return bool(causes & _CAUSES_OF_COMPUTE)
    cause = cause_of_site(site.kind)
    return cause is not None and cause.name in causes


def _outside_trainers(sites: Sequence[Site], profiled: ProfiledPoint) -> Iterator[Site]:
    """Yield the sites, with a trainer's own call of `backward` told at the user's line that has the model wrapped."""
    row = next((row for row in profiled.of_kind("setting") if row["operation"] == "backward"), None)
    if row is None or profiled.is_library(row["file"]):
        yield from sites
        return
    place = (row["file"], row["line"])
    passes = [site for site in sites if profiled.is_library(site.file) and _is_backward_pass(site)]
    there = next((site for site in sites if (site.file, site.line) == place), None)
    is_free = there is None or (there.kind == "backward" and there.fix == Note("changes.sync_less"))
    for site in sites:
        if site not in passes and not (passes and is_free and site is there):
            yield site
        elif is_free and site is passes[0]:
            what = Note("sites.trainer", what=site.what)
            yield replace(site, file=place[0], line=place[1], code=row["code"].strip(), what=what)


def _is_backward_pass(site: Site) -> bool:
    return site.kind == "backward" or site.fix in (Note("changes.not_the_sync"), Note("changes.sync_less"))
