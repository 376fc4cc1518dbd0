"""Finds the calls in which the host waited for its device, and the idle time that each answers for."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from orchestrator.traces.events import Kind, Trace, matches
from orchestrator.traces.host import Host

RESTART_S = 250e-6
"""After any sync, however short its wait, the host needs about this long to give the device work again."""
_BLOCKS = r"^(cu|hip)\w*Synchronize|^(cuda|hip)(Free|FreeHost|HostFree|Memcpy|MemcpyWithStream|MemcpyDtoH)(_\w+)?$"
_SAME_SYNC_S = 100e-6


def host_syncs(trace: Trace, host: Host, work: pd.DataFrame) -> pd.DataFrame:
    """Return the syncs of the threads that launch work, in order, each with its `start`, `end` and `origin`."""
    calls = trace.of_kind(Kind.RUNTIME)
    # A copy to pageable memory blocks, though its call is named asynchronous.
    reads = work["correlation"][matches(work["name"], "Device -> Pageable")]
    is_read = calls["correlation"].isin(reads)
    is_trainers = calls["thread"].isin(training_threads(host, work))
    # The profiler itself syncs at its end.
    precedes_work = calls["start"] < work["launched"].max()
    calls = calls.assign(is_read=is_read)[(matches(calls["name"], _BLOCKS) | is_read) & is_trainers & precedes_work]
    calls = calls.sort_values("start")

    # Torch follows a read with a sync of the stream, and the two are one wait.
    follows_closely = calls["start"] - calls["end"].shift() < _SAME_SYNC_S
    continues = calls["is_read"].shift(fill_value=False) & ~calls["is_read"] & follows_closely
    syncs = calls[~continues].assign(end=calls["end"].groupby((~continues).cumsum()).max().to_numpy())
    threads, times = syncs["thread"].to_numpy(), ((syncs["start"] + syncs["end"]) / 2).to_numpy()
    has_operator = np.array([bool(origin.operator) for origin in host.origins(threads, times)], dtype=bool)
    return syncs.assign(origin=host.origins(threads, times, np.where(has_operator, "", syncs["name"].to_numpy(object))))


def training_threads(host: Host, work: pd.DataFrame) -> set[int]:
    """Return the threads that drive training, and none that only prefetches or logs."""
    launches = work["thread"][work["role"] == "compute"].value_counts(normalize=True)
    return {host.main_thread, *launches.index[launches > 0.1]}


def charged_to_syncs(waits_s: Sequence[float], last_sync: Sequence[int], gaps_s: Sequence[float]) -> np.ndarray:
    """Return the seconds of each gap on the device that would vanish without the syncs before it.

    `waits_s` is how long each sync held the host, and `last_sync` is the index of each gap's latest sync, or -1.

    Without a sync, the host would be further ahead by as long as it waited there. That lead would fill the gaps that
    follow, until they had used it up. So a long wait for honest work costs only the little idling that comes after it.
    """
    charged = np.zeros(len(gaps_s))
    lead_s = restart_s = 0.0
    counted = 0
    for index, (sync, gap_s) in enumerate(zip(last_sync, gaps_s, strict=True)):
        if sync >= counted:
            lead_s += sum(waits_s[counted : sync + 1])
            restart_s = RESTART_S
            counted = sync + 1
        from_restart_s = min(gap_s, restart_s)
        from_lead_s = min(gap_s - from_restart_s, lead_s)
        restart_s -= from_restart_s
        lead_s -= from_lead_s
        charged[index] = from_restart_s + from_lead_s
    return charged
