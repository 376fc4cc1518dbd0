"""Reads the files of one run, numbers their ranks, and refuses files that are not of one run."""

import multiprocessing
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.quantities import duration
from orchestrator.traces.device import Timeline, timelines
from orchestrator.traces.events import rank_in_name
from orchestrator.traces.idle import pieces
from orchestrator.traces.intervals import Intervals, covering
from orchestrator.traces.waiting import Waiting, find_waiting

_MOST_PROCESSES = 4
_WORTH_PROCESSES_BYTES = 2 * 10**6
_ONE_RUN = "Give the files of one run, or set two runs side by side with `orchestrator compare`."
_CLOCKS_DIFFER_S = 5


@dataclass(frozen=True)
class Rank:
    """One device's timeline, among those of its run."""

    number: int
    timeline: Timeline
    waiting: Waiting
    offset_s: float
    """What to add to its times to get the first rank's."""

    @cached_property
    def pieces(self) -> pd.DataFrame:
        """Its timeline's pieces with their `seconds`. Communication that only waited has the cause `straggler`."""
        table = self.timeline.pieces
        if self.waiting.intervals is not None:
            exposed = table[table["part"] == "communication"]
            split = [table[table["part"] != "communication"]]
            waited = Intervals.of(exposed) & self.waiting.intervals
            for cause, times in (("straggler", waited), ("communication", Intervals.of(exposed) - waited)):
                origins = covering(exposed, times.middles)["origin"].to_numpy()
                split.append(pieces(times.starts, times.ends, "communication", cause, origins))
            table = pd.concat(split, ignore_index=True)
        return table.assign(seconds=table["end"] - table["start"])

    @cached_property
    def costs(self) -> pd.DataFrame:
        """The seconds of a steady step that go to each `cause`, by `origin`."""
        steady = self.timeline.steady
        seconds = steady.seconds_before(self.pieces["end"]) - steady.seconds_before(self.pieces["start"])
        totals = self.pieces.assign(seconds=seconds).groupby(["cause", "origin"], sort=False)["seconds"].sum()
        return (totals * self.timeline.step_s / steady.seconds).reset_index()

    def cost_s(self, cause: str) -> float:
        return float(self.costs["seconds"][self.costs["cause"] == cause].sum())

    @property
    def compute_s(self) -> float:
        """The seconds of a steady step in which it computes."""
        return self.timeline.step_s - float(self.costs["seconds"].sum())


def read_ranks(paths: Sequence[Path], whole_file: bool = False) -> list[Rank]:
    """Return the ranks that these files hold, in order. See `device.timelines` for `whole_file`."""
    by_file = _read_all(paths, whole_file)
    if len(by_file) > 1:  # Each process is a rank, and its device the one that it kept busiest.
        by_file = [_busiest_devices(of_file) for of_file in by_file]
    numbered = _numbered([timeline for of_file in by_file for timeline in of_file])
    found = list(numbered.values())
    _check_world_sizes(found)

    ranks = []
    for (number, timeline), waiting in zip(numbered.items(), find_waiting(found), strict=True):
        if waiting.offset_s is None:
            _check_same_time(found[0], timeline)
        by_clocks_s = timeline.began_s - found[0].began_s
        ranks.append(Rank(number, timeline, waiting, by_clocks_s if waiting.offset_s is None else waiting.offset_s))
    _check_are_ranks(found)
    return ranks


def _read_all(paths: Sequence[Path], whole_file: bool) -> list[list[Timeline]]:
    """Read the files, several at once where that pays. Forking spares the caller's script from being imported again."""
    read = partial(timelines, whole_file=whole_file)
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    processes = min(len(paths), len(os.sched_getaffinity(0)), _MOST_PROCESSES) if can_fork else 1
    if processes < 2 or sum(path.stat().st_size for path in paths) < _WORTH_PROCESSES_BYTES:
        return list(map(read, paths))
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"))
    try:
        return list(pool.map(read, paths))
    finally:
        pool.shutdown(cancel_futures=True)


def _busiest_devices(of_file: list[Timeline]) -> list[Timeline]:
    ordered = sorted(of_file, key=lambda timeline: timeline.kernels["seconds"].sum())
    return list({timeline.rank: timeline for timeline in ordered}.values())


def _numbered(found: list[Timeline]) -> dict[int, Timeline]:
    """Number the timelines by the ranks that their files state or are named for, or else in order."""
    if len({(timeline.path, timeline.rank) for timeline in found}) == 1 and len(found) > 1:
        return dict(enumerate(found))  # One process drives several devices.
    by_rank = defaultdict(list)
    for timeline in found:
        stated = rank_in_name(timeline.path) if timeline.rank is None else timeline.rank
        by_rank[stated].append(replace(timeline, rank=stated))
    if None in by_rank:
        if len(by_rank) > 1:
            raise InputError(f"{by_rank[None][0].path}: states no rank, as the other traces do. {_ONE_RUN}")
        return dict(enumerate(found))
    for rank, (first, *others) in by_rank.items():
        if others:
            raise InputError(f"{first.path} and {others[0].path} are both traces of rank {rank}. {_ONE_RUN}")
    return {rank: by_rank[rank][0] for rank in sorted(rank for rank in by_rank if rank is not None)}


def _check_world_sizes(found: list[Timeline]) -> None:
    by_size = {timeline.world_size: timeline.path for timeline in found if timeline.world_size}
    if len(by_size) > 1:
        (size, path), (other_size, other_path), *_ = by_size.items()
        raise InputError(f"{path} is from a run on {size} ranks, and {other_path} from one on {other_size}. {_ONE_RUN}")


def _check_same_time(first: Timeline, other: Timeline) -> None:
    """Refuse two files that no collective ties together, unless they were at least recorded at the same time."""
    later_s = other.began_s - first.began_s
    apart_s = max(later_s + other.start - first.end, first.start - later_s - other.end)
    if first.path != other.path and apart_s > (_CLOCKS_DIFFER_S if other.world_size else 0):
        raise InputError(
            f"{first.path} and {other.path} were recorded {duration(apart_s)} apart, and share no collective. "
            + _ONE_RUN
        )


def _check_are_ranks(found: list[Timeline]) -> None:
    """Refuse files of which nothing says that they belong together, such as those of two jobs on one machine."""
    first, *others = dict.fromkeys(timeline.path for timeline in found)
    if others and all(timeline.rank is None and timeline.collectives.empty for timeline in found):
        raise InputError(f"{first} and {others[0]} state no rank, and hold no collective. {_ONE_RUN}")
