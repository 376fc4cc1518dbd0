"""Splits a sharded or split job's communication by kind, from the windows that leave one kind out."""

import json
from collections.abc import Collection
from dataclasses import replace

from orchestrator.analysis.answers import CurvePoint
from orchestrator.diagnosis.windows import Ladder


def with_traffic(point: CurvePoint, cell: str | None, ladder: Ladder | None) -> CurvePoint:
    """Add the bytes of each kind of communication from the `traffic` cell, and its seconds where they can be told."""
    if not cell:
        return point
    traffic = json.loads(cell)
    total_s = (point.step_breakdown_s or {}).get("communication")
    if ladder and total_s and "replay" in ladder.windows:
        return replace(point, traffic=traffic, communication_s=_seconds_by_kind(traffic, ladder, total_s))
    return replace(point, traffic=traffic)


def _seconds_by_kind(kinds: Collection[str], ladder: Ladder, total_s: float) -> dict[str, float] | None:
    """Divide `total_s` among the kinds of communication, in proportion to the time saved by leaving each out.

    Return None if a kind was not timed that way, or if all the savings come to under a quarter of `total_s`.
    """
    if len(kinds) <= 1:
        return dict.fromkeys(kinds, total_s)
    saved_s = {}
    for kind in kinds:
        window = f"without_{kind}"
        if window not in ladder.windows:
            return None
        gaps = ladder.rungs["replay"] - ladder.by_rank(window).max(axis=1)
        saved_s[kind] = max(0.0, float(gaps.mean()))
    all_saved_s = sum(saved_s.values())
    if all_saved_s < total_s / 4:  # No kind alone saves enough to tell them apart.
        return None
    return {kind: total_s * seconds / all_saved_s for kind, seconds in saved_s.items()}
