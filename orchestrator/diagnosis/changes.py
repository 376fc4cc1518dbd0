"""Chooses the change that a site's evidence calls for, and rules out the remedies that it speaks against."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from orchestrator.analysis.answers import CurvePoint, Loading
from orchestrator.diagnosis.profiled import ProfiledPoint, StoredSite
from orchestrator.spec.note import Note
from orchestrator.spec.site import Site

_SHARED = 0.25
"""Work that loses this share of its time against perfect scaling is not split among the ranks, or is fought over."""
_MORE_LOADING_AT_ONCE = ("loader_workers", "prefetch_factor", "more_cpus")
_REMEDY_OF_CHANGE = {
    "changes.no_sync": "no_sync",
    "changes.persistent_workers": "persistent_workers",
    "changes.more_loader_workers": "loader_workers",
}
"""The changes that `try_fixes` can measure, with the names of their remedies."""


def change_for(site: Site, row: StoredSite, profiled: ProfiledPoint) -> Note | None:
    """Return the fix for a line that spends time. `row` is its stored row of the site's kind."""
    stage = row.get("stage")
    if site.kind == "input":
        return _for_loading(Loading(stage, _is_shared(site), profiled.loader))
    if site.kind == "loader_start":
        return Note("changes.persistent_workers" if profiled.has_setting("loader_start") else "changes.start_faster")
    if site.kind == "validation":
        return Note("changes.split_validation" if _is_shared(site) else "changes.validate_less")
    if site.kind == "checkpoint":
        return Note("changes.save_in_background")
    if stage == "buffers":
        return Note("changes.keep_buffers")
    if stage == "compiling":
        return Note("changes.compile_once")
    if site.kind in ("compute", "pause"):
        return _for_work(site, row, profiled)
    if site.kind in ("sync", "backward") and profiled.point.workers > 1:
        return Note("changes.sync_less")
    return None


def loading_of(sites: Sequence[Site], profiled: ProfiledPoint) -> Loading:
    """Return what the costliest of the sites that load data shows, with the loader's settings."""
    for site in sites:
        row = profiled.row((site.file or "", site.line or 0), "input")
        if site.kind == "input" and row:
            return Loading(row.get("stage"), _is_shared(site), profiled.loader)
    return Loading(None, False, profiled.loader)


def moot_remedies(point: CurvePoint) -> set[str]:
    """Return the names of the remedies that a point's profile speaks against, or that its script follows already."""
    loading = point.loading
    if loading is None:
        return set()
    moot: set[str] = set()
    if loading.stage and not _workers_would_help(loading):
        moot.update(_MORE_LOADING_AT_ONCE)
    if loading.stage == "decoding":  # Those who fight over cores want more of them.
        moot.discard("more_cpus")
    if loading.stage == "sampler":
        moot.update(("prepare_data", "pin_memory"))
    if loading.loader and not any(site.kind == "loader_start" for site in point.sites):
        moot.add("persistent_workers")
    if loading.loader.get("num_workers") == 0:
        moot.add("prefetch_factor")
    if loading.loader.get("distributed_sampler"):
        moot.add("shard_data")
    return moot


def broadcasts_buffers(site: Site) -> bool:
    """Return whether a site's time is DDP's broadcast of buffers, which is no gradient sync."""
    return site.fix == Note("changes.keep_buffers")


def without_refuted(site: Site, refuted: Collection[str]) -> Site:
    """Return the site, with its second-best fix or none if a trial has shown that its fix gains nothing."""
    if site.fix and _REMEDY_OF_CHANGE.get(site.fix.code) in refuted:
        return replace(site, fix=site.fix.values.get("otherwise"))
    return site


def _is_shared(site: Site) -> bool:
    return site.lost_s > _SHARED * site.time_s


def _workers_would_help(loading: Loading) -> bool:
    """Return whether more loader workers would shorten this loading.

    Decoding is what they are for. Collating, and reads that other ranks do not slow down, gain only from being taken
    out of the training process. A sampler stays in it.
    """
    if loading.stage in ("storage", "collating"):
        return loading.loader.get("num_workers") == 0 and not loading.shared
    return loading.stage != "sampler" and not loading.shared


def _for_loading(loading: Loading) -> Note:
    if loading.stage == "sampler":
        return Note("changes.cheaper_sampler")
    if loading.stage == "storage":
        change = Note("changes.unshare_storage" if loading.shared else "changes.faster_storage")
    elif loading.stage == "collating":
        change = Note("changes.cheaper_collate")
    elif loading.stage == "decoding":
        change = Note("changes.more_cores" if loading.shared else "changes.decode_once")
    else:
        return Note("changes.load_ahead")
    workers = loading.loader.get("num_workers")
    if workers is not None and _workers_would_help(loading):
        return Note("changes.more_loader_workers", workers=workers, otherwise=change)
    return change


def _for_work(site: Site, row: StoredSite, profiled: ProfiledPoint) -> Note:
    if row.get("stage") == "replicas_in_turn":
        return Note("changes.tf_function")
    if row.get("late_rank") is not None:
        if row["stage"] == "overhead" or site.kind == "pause":
            return Note("changes.off_one_rank", rank=int(row["late_rank"]))
        return Note("changes.look_at_rank", rank=int(row["late_rank"]))
    if row.get("in_turns"):
        return Note("changes.same_steps" if site.kind == "pause" or row["stage"] else "changes.even_batches")
    if site.kind == "pause":
        return Note("changes.less_often")
    if profiled.profile.uneven and _is_shared(site) and not row.get("stage"):
        return Note("changes.even_batches")
    if "contention" in profiled.point.causes:
        return Note("changes.share_less")
    if _is_shared(site):
        return Note("changes.stop_growth")
    return Note("changes.less_often" if row.get("stage") == "overhead" else "changes.share_less")
