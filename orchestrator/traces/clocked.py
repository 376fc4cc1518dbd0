"""Completes a trace that has no kernels from the device's own clock, so that the same analysers can read it.

The trace is cut into marked ranges, and the device stamped the end of each. Where it was still behind the host, it was
busy until it got there, with what that range launched. Where it had caught up, each of the range's operators stands for
a kernel that takes no time to speak of. What torch reported as a sync becomes a call that waits.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from orchestrator.errors import OrchestratorError
from orchestrator.spec.stamp import Stamp
from orchestrator.traces.events import Kind, Trace, matches
from orchestrator.traces.host import line_marks
from orchestrator.traces.nesting import Nesting
from orchestrator.traces.syncs import RESTART_S

_INSTANT_S = 1e-6
_FIRST_CORRELATION = 1 << 40


def with_clocked_work(trace: Trace, stamps: Sequence[Stamp]) -> Trace:
    """Return the trace with kernels, launches and syncs that agree with the stamps of its marked ranges."""
    ranges = line_marks(trace).sort_values("start")
    if len(ranges) != len(stamps):
        raise OrchestratorError(f"the profiler recorded {len(ranges):,} of {len(stamps):,} marked lines.")
    operators = _outermost_operators(trace)
    begun = np.searchsorted(operators["start"], np.append(ranges["start"], ranges["end"].iloc[-1]))
    calls = list(operators[["thread", "start", "end"]].itertuples(index=False))

    added = _Added()
    reached = float(ranges["start"].iloc[0])
    for marked, stamp, first, last in zip(ranges.itertuples(), stamps, begun[:-1], begun[1:], strict=True):
        inside = calls[first:last]
        if not (stamp.caught_up or stamp.sync):
            until = max(reached + stamp.elapsed_s, marked.end)
            added.kernel(marked.thread, marked.start, reached, until)
            reached = until
            continue
        for call in inside:
            if call.start > reached:
                added.kernel(call.thread, call.start, call.start, call.start + _INSTANT_S)
        if stamp.sync:
            waiting = inside[-1] if inside else marked
            added.sync(stamp.sync, waiting.thread, waiting.start, waiting.end)
            busy_from = max(reached, waiting.start)
            if inside and waiting.end - busy_from > RESTART_S:  # It waited for work of this very range.
                added.kernel(marked.thread, marked.start, busy_from, waiting.end)
        reached = marked.end

    events = pd.concat([trace.events.astype({"name": object, "detail": object}), added.table()], ignore_index=True)
    return replace(trace, events=events)


def _outermost_operators(trace: Trace) -> pd.DataFrame:
    operators = trace.of_kind(Kind.OPERATOR)
    nesting = Nesting(operators[matches(operators["name"], "^aten::")])
    count = len(nesting.events)
    return nesting.events[nesting.outermost(np.ones(count, dtype=bool))[:-1] == np.arange(count)].sort_values("start")


class _Added:
    """The events that stand in for those which the profiler did not record."""

    def __init__(self) -> None:
        self._rows: list[tuple[int, str, int, float, float, int]] = []

    def kernel(self, thread: int, launched: float, start: float, end: float) -> None:
        correlation = _FIRST_CORRELATION + len(self._rows)
        self._rows.append((Kind.RUNTIME, "launch", thread, launched, launched + _INSTANT_S / 10, correlation))
        self._rows.append((Kind.KERNEL, "clocked work", 0, start, end, correlation))

    def sync(self, name: str, thread: int, start: float, end: float) -> None:
        self._rows.append((Kind.RUNTIME, name, thread, start, end, -1))

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self._rows, columns=["kind", "name", "thread", "start", "end", "correlation"]).assign(
            detail=""
        )
