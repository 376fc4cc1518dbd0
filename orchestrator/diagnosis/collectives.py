"""Describes the collectives that a line calls, and says how much of its time they can answer for."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.analysis.answers import CurveFinding
from orchestrator.diagnosis.bare_links import BareLinks
from orchestrator.diagnosis.profiled import ProfiledPoint, StoredSite, place_of
from orchestrator.profiling.stacks import INTERVAL_S
from orchestrator.spec.line_count import Place
from orchestrator.spec.note import Note

_SLOWER_IN_A_JOB = 4
"""In a job a collective also copies its tensors, and shares the link and the cores. It may take this many bare ones."""
_EACH_RANK_ADDS_A_PART = ("all_gather", "reduce_scatter")


@dataclass(frozen=True)
class Collectives:
    """The collectives of one line."""

    calls: list[StoredSite]
    bare_s: float | None
    """What they take a step with no rank late. None if the link was not timed, or their sizes are unknown."""

    @classmethod
    def at(cls, place: Place, profiled: ProfiledPoint, links: BareLinks) -> "Collectives | None":
        calls = [row for row in profiled.of_kind("collective") if place_of(row) == place]
        if not calls:
            return None
        times_s = [_bare_s(row, profiled, links) for row in calls]
        return cls(calls, None if None in times_s else sum(filter(None, times_s)))

    @property
    def by_ddp(self) -> bool:
        return any(row["operation"] == "DDP" for row in self.calls)

    @property
    def a_step(self) -> float:
        return float(sum(row["calls"] for row in self.calls))

    @property
    def kind(self) -> str:
        """The kind of their site. It is `no_sync` if DDP all-reduces several times a step."""
        if not self.by_ddp:
            return "sync"
        return "no_sync" if self._ddp_calls()["calls"] > 1.5 else "backward"

    @property
    def spare_s(self) -> float:
        """The bare time of all but one call a step."""
        return (self.bare_s or 0) * (1 - 1 / max(1.0, self.a_step))

    def cannot_explain(self, lost_s: float) -> bool:
        """Return whether a loss is far beyond their bare time, and the waits that samples cannot tell from it."""
        if self.bare_s is None:
            return False
        return lost_s > max(_SLOWER_IN_A_JOB * self.bare_s, max(1.0, self.a_step) * INTERVAL_S)

    def what(self) -> Note:
        if self.kind == "no_sync":
            ddp = self._ddp_calls()
            return Note("sites.no_sync", calls=ddp["calls"], total_bytes=ddp["bytes"])
        return Note("sites.collectives", collectives=tuple(map(_note, self.calls)))

    def fix(self) -> Note:
        if self.kind == "no_sync":
            return Note("changes.no_sync")
        if self.by_ddp:
            return Note("changes.sync_less")
        if any("object" in row["operation"] for row in self.calls):
            return Note("changes.no_objects")
        return Note("changes.join_collectives" if self.a_step > 1.5 else "changes.rarer_collective")

    def _ddp_calls(self) -> StoredSite:
        return next(row for row in self.calls if row["operation"] == "DDP")


def unpriced_syncs(profiled: ProfiledPoint, links: BareLinks) -> Iterator[CurveFinding]:
    """Yield a finding for each line that syncs on every micro-batch and is no site, since nothing timed the link."""
    point = profiled.point
    named = {(site.file, site.line) for site in point.sites}
    for place, seconds in profiled.seconds_by_line.items():
        collectives = Collectives.at(place, profiled, links)
        if collectives and collectives.kind == "no_sync" and collectives.bare_s is None and place not in named:
            share = min(1.0, sum(seconds.values()) / profiled.run.step_s)
            note = Note("findings.repeated_sync", place=place, what=collectives.what(), share=share)
            yield CurveFinding("repeated_sync", note, *point.scale)


def _note(row: StoredSite) -> Note:
    if row["operation"] == "DDP":
        return Note("sites.gradients", total_bytes=row["bytes"])
    return Note("sites.calls", operation=row["operation"], calls=row["calls"], total_bytes=row["bytes"])


def _bare_s(row: StoredSite, profiled: ProfiledPoint, links: BareLinks) -> float | None:
    """Price a row's calls as the all-reduces that send as much."""
    if "object" in row["operation"] or not profiled.stacks:  # Pickles have no known size, and waits need the stacks.
        return None
    message_bytes = row["bytes"] / row["calls"]
    if row["operation"].startswith(_EACH_RANK_ADDS_A_PART):
        message_bytes *= profiled.point.workers / 2
    bare = links.all_reduce(profiled.point, "gpu" if profiled.on_gpu else "cpu", None, message_bytes)
    return bare and row["calls"] * bare.seconds
