"""Matches collectives across ranks, to tell the time spent waiting for a later rank from the time of the transfer.

A collective ends at almost the same moment on all its ranks. The rank that came last was in it for the shortest time,
which is the transfer's. The others waited for the rest. Durations need no common clock, but matching does: files begin
and end at different collectives, and machines' clocks differ. So the clocks' offsets are found first.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from orchestrator.traces.device import Timeline
from orchestrator.traces.events import matches
from orchestrator.traces.intervals import Intervals

_ENDS_DIFFER_S = 200e-6
_ENDS_DIFFER = 0.1
"""Of the collective's duration, where that is more."""
_SERIES_TRIED = 3
_SHIFTS_TRIED = 300
_SAMPLE = 400
_FEWEST_TO_MOVE_A_CLOCK = 3
_LEAST_MATCHED = 0.5

_Series = dict[tuple[str, str], pd.DataFrame]
"""A rank's collectives, by kernel and process group, in the order of their ends."""


@dataclass(frozen=True)
class Waiting:
    """What the matching found for one rank."""

    offset_s: float | None
    """What to add to its times to get the first rank's. None if no collective ties the two."""
    intervals: Intervals | None
    """When it waited. None if too few of its collectives were found on other ranks."""
    kept_waiting_s: float
    """How long the others waited in the collectives to which it came last, on average over them."""


def find_waiting(timelines: Sequence[Timeline]) -> list[Waiting]:
    series = [_series(timeline) for timeline in timelines]
    offsets_s = _offsets(timelines, series)
    members = defaultdict(list)
    for rank, of_rank in enumerate(series):
        for key in of_rank if rank in offsets_s else ():
            members[key].append(rank)

    matched: list[list[pd.DataFrame]] = [[] for _ in timelines]
    kept_waiting_s = np.zeros(len(timelines))
    for key, ranks in members.items():
        if len(ranks) < 2:
            continue
        tables = _same_collectives([series[rank][key] for rank in ranks], [offsets_s[rank] for rank in ranks])
        durations = np.array([table["end"] - table["start"] for table in tables])
        waits = durations - durations.min(axis=0)
        in_spans = np.ones(len(tables[0]), dtype=bool)
        for rank, table, waits_s in zip(ranks, tables, waits, strict=True):
            matched[rank].append(table.assign(waited_until=table["start"] + waits_s))
            in_spans &= table["end"].to_numpy() > timelines[rank].steady.starts[0]
        last = np.array(ranks)[durations.argmin(axis=0)]
        np.add.at(kept_waiting_s, last[in_spans], waits.sum(axis=0)[in_spans] / (len(ranks) - 1))
    return [
        Waiting(offsets_s.get(rank), _waited(timeline, matched[rank]), float(kept_waiting_s[rank]))
        for rank, timeline in enumerate(timelines)
    ]


def _series(timeline: Timeline) -> _Series:
    collectives = timeline.collectives[["name", "detail", "start", "end"]].sort_values("end")
    collectives = collectives[~matches(collectives["name"], "^Memcpy")]  # A copy to a peer has no counterpart there.
    return {key: table[["start", "end"]] for key, table in collectives.groupby(["name", "detail"])}


def _offsets(timelines: Sequence[Timeline], series: Sequence[_Series]) -> dict[int, float]:
    """Tie each rank's clock to the first's, directly or through another rank with which it shares a process group."""
    offsets_s = {0: 0.0}
    tied = [0]
    tried: dict[int, set[tuple[str, str]]] = defaultdict(set)
    for known in tied:
        for rank in sorted(set(range(len(timelines))) - offsets_s.keys()):
            shared = sorted(series[known].keys() & series[rank].keys() - tried[rank])
            tried[rank].update(shared)
            commonest = sorted(shared, key=lambda key: -len(series[known][key]))[:_SERIES_TRIED]
            by_clocks_s = timelines[rank].began_s - timelines[known].began_s
            fits = (_offset(series[known][key], series[rank][key], by_clocks_s) for key in commonest)
            offset_s = next((fit for fit in fits if fit is not None), None)
            if offset_s is not None:
                offsets_s[rank] = offsets_s[known] + offset_s
                tied.append(rank)
    return offsets_s


def _offset(ours: pd.DataFrame, theirs: pd.DataFrame, by_clocks_s: float) -> float | None:
    """Return what to add to their times so that their collectives end with ours, or None if nothing does that.

    The machines' clocks are believed if they fit. Otherwise one series slides along the other, to where the differences
    between their ends vary least.
    """
    our_ends, their_ends = ours["end"].to_numpy(), theirs["end"].to_numpy()
    shorter = min(len(our_ends), len(their_ends))
    quicker_s, slower_s = sorted((table["end"] - table["start"]).mean() for table in (ours, theirs))
    differences = our_ends[_nearest(our_ends, their_ends + by_clocks_s)] - their_ends
    agreeing = differences[np.abs(differences - by_clocks_s) < _tolerance_s(slower_s)]
    spacing_s = np.median(np.diff(our_ends)) if len(our_ends) > 1 else np.inf
    # Among collectives that follow each other closely, one is always near by chance.
    if len(agreeing) > _LEAST_MATCHED * shorter and np.median(np.abs(agreeing - by_clocks_s)) < spacing_s / 10:
        return float(np.median(agreeing))

    fits = []
    from_the_end = len(our_ends) - len(their_ends)
    for shift in {base + step for base in (0, from_the_end) for step in range(-_SHIFTS_TRIED, _SHIFTS_TRIED)}:
        first, last = max(0, -shift), min(len(their_ends), len(our_ends) - shift)
        if last - first >= max(_LEAST_MATCHED * shorter, _FEWEST_TO_MOVE_A_CLOCK):
            sample = np.arange(first, last, 1 + (last - first) // _SAMPLE)
            differences = our_ends[sample + shift] - their_ends[sample]
            offset_s = float(np.median(differences))
            spread_s = round(float(np.quantile(np.abs(differences - offset_s), 0.8)), 6)
            fits.append((spread_s, abs(offset_s - by_clocks_s), offset_s))
    # Two runs of one job also fit roughly, so moving a clock takes a closer fit than believing it.
    return min(fits)[2] if fits and min(fits)[0] < _tolerance_s(quicker_s) else None


def _same_collectives(tables: list[pd.DataFrame], offsets_s: list[float]) -> list[pd.DataFrame]:
    """Keep the collectives that end together on all these ranks, so that each row is the same one in every table."""
    ends = [table["end"].to_numpy() + offset_s for table, offset_s in zip(tables, offsets_s, strict=True)]
    longest_s = (tables[0]["end"] - tables[0]["start"]).to_numpy()
    rows = [_nearest(of_rank, ends[0]) for of_rank in ends]
    for table, row in zip(tables, rows, strict=True):
        longest_s = np.maximum(longest_s, (table["end"] - table["start"]).to_numpy()[row])
    everywhere = np.ones(len(ends[0]), dtype=bool)
    for of_rank, row in zip(ends, rows, strict=True):
        is_mutual = _nearest(ends[0], of_rank[row]) == np.arange(len(row))
        everywhere &= is_mutual & (np.abs(of_rank[row] - ends[0]) < 2 * _tolerance_s(longest_s))
    return [table.iloc[row[everywhere]] for table, row in zip(tables, rows, strict=True)]


def _waited(timeline: Timeline, matched: list[pd.DataFrame]) -> Intervals | None:
    if not matched:
        return None
    table = pd.concat(matched)
    communicating = timeline.communicating
    if (Intervals.of(table) & communicating).seconds < _LEAST_MATCHED * communicating.seconds:
        return None
    return Intervals.union(table["start"], table["waited_until"]) & communicating


def _tolerance_s(duration_s: np.ndarray | float) -> np.ndarray:
    return np.maximum(_ENDS_DIFFER_S, _ENDS_DIFFER * np.asarray(duration_s))


def _nearest(ordered: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the index of the entry that is nearest to each time."""
    return np.searchsorted((ordered[:-1] + ordered[1:]) / 2, times)
