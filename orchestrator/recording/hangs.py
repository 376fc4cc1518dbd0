"""Decides whether a start's steps have stopped, from where its ranks last said that they were."""

from typing import Any, NamedTuple

from orchestrator.recording.joining import Joined
from orchestrator.spec.record import Hang, StuckRanks
from orchestrator.trial.hangs import Position, grouped

LEAST_HANG_S = 5
LEAST_HANG_AT_START_S = 60
"""The first step may compile."""
LONGER_THAN_EVER = 1.5


class _Place(NamedTuple):
    state: Any
    file: str | None = None
    line: int | None = None
    code: str | None = None


def hang(joined: Joined, steps_before: int) -> Hang | None:
    """Return the hang that a start is in or ended in, if any.

    There is none while a rank still fetches or computes, as in validation, or while the stop is no longer than one that
    the job got over before, unless it failed.
    """
    stalls = {rank: facts["stall"] for rank, facts in joined.facts.items() if _is_stalled(facts)}
    if not stalls or not all(stall["idle"] for stall in stalls.values()):
        return None
    since_s = max(stall["since_s"] for stall in stalls.values())
    has_failed = any(facts.get("end", {}).get("failed") for facts in joined.facts.values())
    earlier_s = joined.time_s[1:] if len(joined.steps) > 1 else joined.time_s  # The first holds start-up.
    longest_s = 0 if has_failed else earlier_s.max(initial=0)
    if since_s < max(LEAST_HANG_S if len(joined.steps) else LEAST_HANG_AT_START_S, LONGER_THAN_EVER * longest_s):
        return None

    places = {rank: _place(facts, stalls.get(rank)) for rank, facts in joined.facts.items()}
    states = {place.state for place in places.values()}
    if states == {"running", "ended"} and not has_failed:  # Training is over, and one rank is still saving or testing.
        return None
    if states == {"waiting"}:
        places |= {rank: _Place("missing") for rank in range(joined.start.processes) if rank not in places}

    positions = {}
    for rank, place in places.items():
        steps = stalls[rank]["steps"] if rank in stalls else 0
        positions[rank] = Position(place, place.state == "waiting", steps)
    groups = grouped(positions)
    stuck = []
    for group in groups:
        place = group.position.place
        nodes = sorted({joined.facts[rank]["node"] for rank in group.ranks if rank in joined.facts})
        stuck.append(StuckRanks(group.ranks, place.file, place.line, place.code, tuple(nodes), place.state))
    awaited = sorted(rank for group in groups if group.awaited for rank in group.ranks)
    return Hang(since_s, steps_before + int(joined.steps.sum()), tuple(stuck), tuple(awaited))


def _is_stalled(facts: dict[str, Any]) -> bool:
    """Return whether a rank took no step after its last stall, and did not then end well."""
    ended_well = "end" in facts and not facts["end"]["failed"]
    return "stall" in facts and facts["stall"]["steps"] >= facts["rows"] and not ended_well and "stopped" not in facts


def _place(facts: dict[str, Any], stall: dict[str, Any] | None) -> _Place:
    if stall:
        return _Place("waiting" if stall["waiting"] else "running", stall["file"], stall["line"], stall["code"])
    return _Place("ended" if "end" in facts else "silent")
