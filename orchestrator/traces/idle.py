"""Lays each gap in a device's work on what the host was doing meanwhile."""

from typing import Any

import numpy as np
import pandas as pd

from orchestrator.traces.events import Kind, Trace, matches
from orchestrator.traces.host import Host, Origin
from orchestrator.traces.intervals import Intervals, covering
from orchestrator.traces.syncs import charged_to_syncs, training_threads
from orchestrator.traces.work import gloo, loads

LONGEST_LAUNCH_S = 1e-3
"""A host that launches nothing for longer is busy with something else."""
_LATENCY_S = 30e-6
"""A kernel starts within this of its launch, or of the end of the one before it."""
_CALLS_A_COLLECTIVE = r"^(c10d::|_c10d_functional::|nccl:|record_param_comms)"
_PROFILES = r"torch/(autograd/profiler|profiler/profiler)\.py\(\d+\): (step|start|stop|_transit_action)$"


def pieces(starts: Any, ends: Any, part: str, cause: str | None, origins: Any) -> pd.DataFrame:
    """Make a table of stretches of a device's time.

    `part` is where they count in a rank's figures, and `cause` what would have to be mended, if that is known.
    """
    columns = {"start": np.asarray(starts), "end": np.asarray(ends), "part": part, "cause": cause or ""}
    table = pd.DataFrame(columns | {"origin": origins})
    return table[table["end"] > table["start"]]


def idle_pieces(trace: Trace, host: Host, work: pd.DataFrame, syncs: pd.DataFrame, gaps: Intervals) -> pd.DataFrame:
    """Cut the gaps into pieces whose `part` is data, host_sync, launch or other. The first that fits has each."""
    threads = training_threads(host, work)
    python = trace.of_kind(Kind.PYTHON)
    profiling = pd.concat([trace.of_kind(Kind.OVERHEAD), python[matches(python["name"], _PROFILES)]])
    ranges = trace.of_kind(Kind.OPERATOR, Kind.LABEL)
    collective_calls = ranges[matches(ranges["name"], _CALLS_A_COLLECTIVE) & ranges["thread"].isin(threads)]
    fetches = loads(trace, threads)
    names_its_loader = matches(fetches["name"], "^enumerate")
    activities = [
        (fetches[names_its_loader], "data", "input"),
        (fetches[~names_its_loader], "data", "input"),
        (profiling, "other", None),
        (gloo(trace), "other", "communication"),
        (collective_calls, "launch", "communication"),
    ]
    found = []
    for events, part, cause in activities:
        during = gaps & Intervals.of(events)
        gaps -= during
        doing = covering(events, during.middles)
        origins = host.origins(doing["thread"].to_numpy(), doing["start"].to_numpy(), doing["name"].to_numpy(object))
        found.append(pieces(during.starts, during.ends, part, cause, origins))
    return pd.concat([*found, *_by_lateness(host, work, syncs, gaps)])


def _by_lateness(host: Host, work: pd.DataFrame, syncs: pd.DataFrame, gaps: Intervals) -> list[pd.DataFrame]:
    """Split each gap into the recovery from a sync, the wait for the next launch, and a rest that is the device's."""
    following = work.iloc[np.minimum(np.searchsorted(work["start"], gaps.ends), len(work) - 1)]
    launched = following["launched"].fillna(-np.inf).to_numpy()
    was_late = launched + _LATENCY_S > gaps.starts
    late_until = np.clip(launched + _LATENCY_S, gaps.starts, gaps.ends)

    last_sync = np.searchsorted(syncs["start"], late_until) - 1
    waits_s = (syncs["end"] - syncs["start"]).tolist()
    recovered = gaps.starts + charged_to_syncs(waits_s, last_sync.tolist(), (late_until - gaps.starts).tolist())
    recovered = np.where(late_until - recovered < 1e-9, late_until, recovered)
    sync_origins = np.append(syncs["origin"].to_numpy(), np.array([Origin()]))[last_sync]

    # Kernels that were queued in time still start a few microseconds apart, which fewer and larger ones would save.
    late_until = np.where(~was_late & (gaps.ends - gaps.starts < _LATENCY_S), gaps.ends, late_until)
    paused = late_until - recovered > LONGEST_LAUNCH_S
    origins = following["origin"].to_numpy()
    pause_origins = _pause_origins(host, following[paused], recovered[paused], late_until[paused])
    return [
        pieces(gaps.starts, recovered, "host_sync", "host_sync", sync_origins),
        pieces(recovered[~paused], late_until[~paused], "launch", "launch", origins[~paused]),
        pieces(recovered[paused], late_until[paused], "other", "pause", pause_origins),
        pieces(late_until, gaps.ends, "other", None, Origin()),
    ]


def _pause_origins(host: Host, following: pd.DataFrame, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Name the call that fills most of each long gap. Where the trace shows none, name the operator that ends it."""
    middles, halves = (starts + ends) / 2, (ends - starts) / 2
    threads = following["thread"].to_numpy()
    threads = np.where(host.long_calls(threads, middles, halves) == "", host.main_thread, threads)
    calls = host.long_calls(threads, middles, halves)
    unseen = np.array([f"Python before {origin.operator or 'a launch'}" for origin in following["origin"]], object)
    return host.origins(threads, middles, np.where(calls == "", unseen, calls))
