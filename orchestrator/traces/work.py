"""Lists what the devices did, each piece of work with its role and the call that launched it."""

import numpy as np
import pandas as pd

from orchestrator.traces.events import Kind, Trace, matches
from orchestrator.traces.host import Host
from orchestrator.traces.intervals import Intervals

CPU = -1
"""The number of the device of a job that trains on its host."""
_COMMUNICATES = (
    r"(?i)^(?!triton_).*?(nccl|rccl|msccl|nvshmem|rocshmem|deep_ep::|cross_device_reduce|multimem_|all_?reduce"
    r"|all_?gather|reduce_?scatter|all_?to_?all|Memcpy PtoP)"
)
"""A compiled kernel is named after all the operators around it, collectives too, and only computes."""
_LAUNCHES_COMMUNICATION = r"^(record_param_comms|nccl:|symm_mem::)"
_LOADS = r"^enumerate\(Data(Loader|Pipe)|utils/data/dataloader\.py\(\d+\): __(next|iter)__"
_SAYS_IT_LOADS = r"(?i)data[ _]?load(ing|er_next)?\b(?![./])|\b(load[ _]?data|(load|next|get|fetch)[ _]batch)\b(?!\.)"
_CLOCKS_DIFFER_S = 1.0


def device_work(trace: Trace, host: Host) -> pd.DataFrame:
    """Return the kernels, copies and fills, in the order of their start.

    Beside an event's columns they have `device`, `role` (compute, communication or copy) and `origin`. `launched` is
    when the launch returned, or NaN if that is not in the file, and `thread` is the thread that made it.
    """
    work = trace.of_kind(Kind.KERNEL, Kind.FILL, Kind.COPY).rename(columns={"thread": "device"})
    calls = trace.of_kind(Kind.RUNTIME)
    calls = calls[calls["correlation"] > 0].drop_duplicates("correlation").set_index("correlation")
    launches = calls[["thread", "start", "end"]].reindex(work["correlation"])
    threads = launches["thread"].fillna(host.main_thread).to_numpy(int)
    times = ((launches["start"] + launches["end"]) / 2).fillna(-np.inf).to_numpy()

    in_collective = (work["kind"] == Kind.KERNEL).to_numpy() & host.inside(threads, times, _LAUNCHES_COMMUNICATION)
    communicates = matches(work["name"], _COMMUNICATES) | matches(work["detail"], ".") | in_collective
    work = work.assign(
        role=np.select([communicates, work["kind"] == Kind.COPY], ["communication", "copy"], "compute"),
        thread=threads,
        launched=launches["end"].to_numpy(),
        origin=host.origins(threads, times),
    )
    has_lost_its_time = work["start"].to_numpy() < times - _CLOCKS_DIFFER_S
    return work[~has_lost_its_time].sort_values("start", kind="stable")


def host_work(trace: Trace, host: Host) -> pd.DataFrame:
    """Return the same table for a job without a GPU, whose work is its operators and Gloo's collectives."""
    operators = host.outermost_operators()
    operators = operators[matches(operators["name"], r"^(?!c10d::|autograd::|torch::autograd)\w+::")]
    loading = Intervals.of(loads(trace, {host.main_thread}))
    is_loading = loading.seconds_before(operators["end"]) > loading.seconds_before(operators["start"])
    work = pd.concat([operators[~is_loading].assign(role="compute"), gloo(trace).assign(role="communication")])
    origins = host.origins(work["thread"].to_numpy(), work["start"].to_numpy(), work["name"].to_numpy(object))
    return work.assign(device=CPU, launched=work["start"], origin=origins, detail="").sort_values("start")


def gloo(trace: Trace) -> pd.DataFrame:
    """Return the collectives that ran on the host."""
    ranges = trace.of_kind(Kind.OPERATOR, Kind.LABEL)
    return ranges[matches(ranges["name"], "^gloo:")]


def loads(trace: Trace, threads: set[int]) -> pd.DataFrame:
    """Return the ranges in which these threads fetched a batch: a DataLoader's, and those whose names say so."""
    ranges = trace.of_kind(Kind.OPERATOR, Kind.LABEL, Kind.PYTHON)
    ranges = ranges[ranges["thread"].isin(threads)]
    return ranges[matches(ranges["name"], _LOADS) | matches(ranges["name"], _SAYS_IT_LOADS)]
