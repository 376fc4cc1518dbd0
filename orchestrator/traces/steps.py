"""Finds where a trace's training steps end on the device, which may be long after they end on the host."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from orchestrator.traces.events import Kind, Trace, matches
from orchestrator.traces.host import STEP_MARK, Host
from orchestrator.traces.intervals import Intervals
from orchestrator.traces.work import loads

_WARM_UP = 2
"""A first step that takes this many times the longest other is still warming up."""


@dataclass(frozen=True)
class Steps:
    """The steps of one device."""

    count: int | None
    """None if the trace marks none."""
    times_s: np.ndarray
    """From the end of each step to the end of the next. The first step lacks its beginning, and so has none."""
    whole: Intervals | None = None
    """The stretch that those times cover."""
    warms_up: bool = False


def find_steps(trace: Trace, work: pd.DataFrame, start: float) -> Steps:
    """Give each step the work that was launched in it. The first step's begins at `start`.

    Steps are the profiler's marks, or else the optimizer's.
    """
    ranges = trace.of_kind(Kind.OPERATOR, Kind.LABEL)
    marks = ranges[matches(ranges["name"], STEP_MARK)]
    if marks.empty:
        updates = ranges[matches(ranges["name"], r"^Optimizer\.step#")]
        marks = updates[updates["name"] == updates["name"].mode().iloc[0]] if len(updates) else updates
    launched = work[work["launched"].notna()]
    step = np.searchsorted(np.sort(marks["end"]), launched["launched"])
    by_step = launched[step < len(marks)].groupby(step[step < len(marks)])
    # A trace that is stopped just after `step()` ends in a mark that holds next to nothing.
    sizes = by_step.size()
    ends = np.maximum.accumulate(by_step["end"].max()[sizes >= 0.05 * sizes.median()].to_numpy())
    if not len(ends):
        return Steps(None, np.empty(0))
    times_s = np.diff(np.unique(ends))
    if not len(times_s):
        return Steps(1, times_s)
    warms_up = bool(ends[0] - start > _WARM_UP * times_s.max())
    return Steps(len(ends), times_s, Intervals.union(ends[:1], ends[-1:]), warms_up)


def first_began(trace: Trace, host: Host) -> float:
    """Return when the first step began on the host, at its mark or with the fetch of its batch, or else infinity."""
    ranges = trace.of_kind(Kind.OPERATOR, Kind.LABEL)
    beginnings = pd.concat([ranges[matches(ranges["name"], STEP_MARK)], loads(trace, {host.main_thread})])
    return float(beginnings["start"].to_numpy().min(initial=np.inf))
