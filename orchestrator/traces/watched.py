"""Reads the short trace that a watch takes of one rank, for what stack samples cannot show."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from orchestrator.spec.note import Note
from orchestrator.spec.site import Site
from orchestrator.spec.stamp import Stamp
from orchestrator.traces.clocked import with_clocked_work
from orchestrator.traces.device import Timeline, timelines_of
from orchestrator.traces.events import Kind, read
from orchestrator.traces.findings import HOST_CAUSES
from orchestrator.traces.frames import Frame
from orchestrator.traces.host import Origin
from orchestrator.traces.intervals import Intervals
from orchestrator.traces.ranks import Rank
from orchestrator.traces.sites import LEAST_SHARE, kernels_by_line, site
from orchestrator.traces.waiting import Waiting

_MOST_SYNCS = 20
_MOST_LINES = 5


def watched_sites(path: Path, stamps: Sequence[Stamp], step_s: float) -> tuple[list[Site], bool]:
    """Return a rank's sites, and whether the profiler recorded kernels. `step_s` is the step when it is not traced.

    They are each line's host syncs, one site for all the launches, and the lines whose kernels take longest.
    """
    [trace] = read(path)
    has_kernels = not trace.of_kind(Kind.KERNEL).empty
    found = timelines_of(trace if has_kernels else with_clocked_work(trace, stamps))
    timeline = max(found, key=lambda timeline: timeline.kernels["seconds"].sum())
    rank = Rank(0, _quicker_steps(timeline), Waiting(0, None, 0), 0)
    scale = _untraced_share(rank, step_s)

    sites = []
    calls = _by_line(timeline.syncs)
    idle_s = _by_line(_seconds(rank, "host_sync"))
    for frame in sorted(calls, key=lambda frame: -sum(idle_s[frame].values()))[:_MOST_SYNCS]:
        origin = max(calls[frame], key=lambda origin: (idle_s[frame].get(origin, 0), calls[frame][origin]))
        calls_a_step = sum(calls[frame].values()) / (timeline.steps.count or 1)
        sites.append(site("host_sync", origin, scale * sum(idle_s[frame].values()), calls_a_step))

    launching_s = {frame: sum(by_origin.values()) for frame, by_origin in _by_line(_seconds(rank, "launch")).items()}
    total_s = scale * sum(launching_s.values())
    if total_s > LEAST_SHARE * step_s:
        frame = max(launching_s, key=lambda frame: (frame is not None, launching_s[frame]))
        what = Note("trace.launch_bound", time_s=total_s, here_s=scale * launching_s[frame] if frame else None)
        sites.append(replace(site("launch", Origin(frame=frame), total_s, None), what=what))

    for line in kernels_by_line([rank], _MOST_LINES):
        if line.time_s > LEAST_SHARE * step_s:
            what = Note("trace.device_time", time_s=line.time_s)
            sites.append(Site(line.file, line.line, "", 0.0, what, line.time_s, "compute", "trace"))
    return sites, has_kernels


def _quicker_steps(timeline: Timeline) -> Timeline:
    """Keep the quicker half of the steps, since one stall among so few would outweigh the rest."""
    times_s = timeline.steps.times_s
    if not len(times_s):
        return timeline
    ends = timeline.steady.starts[0] + np.cumsum(times_s)
    kept = times_s <= np.median(times_s)
    steady = Intervals.union((ends - times_s)[kept], ends[kept])
    return replace(timeline, steady=steady, steps=replace(timeline.steps, times_s=times_s[kept]))


def _untraced_share(rank: Rank, step_s: float) -> float:
    """Return how much of the idle time that the host causes is left without the tracing, which slows only the host."""
    traced_s = rank.timeline.step_s
    by_host_s = sum(rank.cost_s(cause) for cause in HOST_CAUSES)
    if traced_s <= step_s or not by_host_s:
        return step_s / traced_s
    return max(0.0, 1 - (traced_s - step_s) / by_host_s)


def _seconds(rank: Rank, cause: str) -> dict[Origin, float]:
    costs = rank.costs[rank.costs["cause"] == cause]
    return dict(zip(costs["origin"], costs["seconds"], strict=True))


def _by_line(amounts: dict[Origin, float] | dict[Origin, int]) -> dict[Frame | None, dict[Origin, float]]:
    by_line: dict[Frame | None, dict[Origin, float]] = defaultdict(dict)
    for origin, amount in amounts.items():
        by_line[origin.frame][origin] = amount
    return by_line
