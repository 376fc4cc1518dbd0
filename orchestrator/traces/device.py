"""Reduces a trace to one timeline for each device: all the time in which it did not compute, cut into pieces."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from orchestrator.errors import InputError
from orchestrator.traces.events import Kind, Trace, matches, read
from orchestrator.traces.host import Host, Origin
from orchestrator.traces.idle import idle_pieces, pieces
from orchestrator.traces.intervals import Intervals, covering
from orchestrator.traces.steps import Steps, find_steps, first_began
from orchestrator.traces.syncs import host_syncs
from orchestrator.traces.work import CPU, device_work, host_work

_STRAY = 0.01
"""A device with less of the busiest one's events only holds a stray tensor."""


@dataclass(frozen=True)
class Calls:
    """How often the host made the calls that are worth counting."""

    items: int
    allocations: int
    """Of device memory, by the driver and not from torch's cache."""
    operators: int
    graphs: int
    launches: int


@dataclass(frozen=True)
class Timeline:
    """One device's time. All times are in seconds from `began_s`."""

    path: Path
    rank: int | None
    world_size: int | None
    device: int
    gpu: str | None
    began_s: float
    start: float
    end: float
    steady: Intervals
    """The part of the span that the verdict rests on: its whole steps, or else what follows any earlier work."""
    steps: Steps
    pieces: pd.DataFrame
    """See `idle.pieces`. They do not overlap, and the rest of the span is compute."""
    kernels: pd.DataFrame
    """The `seconds` and `calls` of the compute kernels, by `origin` and `name`."""
    collectives: pd.DataFrame
    """All the communication in the file. `counted` marks what belongs to the span."""
    syncs: dict[Origin, int]
    calls: Calls
    has_stacks: bool

    @property
    def is_blind(self) -> bool:
        """Whether the job had a GPU whose kernels the trace lacks, so that nothing is known of what it did."""
        return self.device == CPU and bool(self.gpu or self.calls.launches)

    @property
    def span(self) -> Intervals:
        return Intervals.union([self.start], [self.end])

    @property
    def communicating(self) -> Intervals:
        return Intervals.of(self.collectives[self.collectives["counted"]]) & self.span

    @property
    def step_s(self) -> float:
        """The mean step, or all the steady time if no steps are marked."""
        return self.steady.seconds / (len(self.steps.times_s) or 1)


def timelines(path: Path, whole_file: bool = False) -> list[Timeline]:
    """Read a file, and return a timeline for each device that worked.

    Its span covers the work whose launch is in the file, since nothing is known of the host before that. With
    `whole_file` it covers all work.
    """
    return [timeline for trace in read(path) for timeline in timelines_of(trace, whole_file)]


def timelines_of(trace: Trace, whole_file: bool = False) -> list[Timeline]:
    host = Host(trace)
    work = device_work(trace, host)
    if work.empty:
        work = host_work(trace, host)
    if work.empty:
        raise InputError(f"{trace.path}: the trace holds no kernel and no operator. Record some steps of training.")
    sizes = work["device"].value_counts().sort_index()
    devices = sizes.index[sizes >= _STRAY * sizes.max()]
    return [_timeline(trace, host, work[work["device"] == device], whole_file) for device in devices]


def _timeline(trace: Trace, host: Host, work: pd.DataFrame, whole_file: bool) -> Timeline:
    launched = work[work["launched"].notna()]
    bounding = work if whole_file or launched.empty else launched
    start, end = float(bounding["start"].min()), float(bounding["end"].max())
    if end <= start:
        raise InputError(f"{trace.path}: the trace's work takes no time. Record some steps of training.")
    # Launches are numbered in order. Later work without one came from a call that this profiler does not record.
    is_earlier = work["correlation"].between(1, bounding["correlation"].min() - 1)
    earlier_until = work["end"][is_earlier & (work["end"] < end)].to_numpy().max(initial=start)
    steps = find_steps(trace, work, earlier_until)
    if steps.count == 1 and not whole_file and earlier_until == start:
        # A lone step follows no other, so the wait for its batch lies before its first kernel.
        idle_since = work["end"][work["end"] <= start].to_numpy().max(initial=first_began(trace, host))
        start = earlier_until = min(start, float(idle_since))
    in_span = work[~is_earlier & (work["end"] > start) & (work["start"] < end)]
    computing = in_span[in_span["role"] == "compute"]

    rest = Intervals.union([start], [end]) - Intervals.of(computing)
    found = []
    for role in ("communication", "copy"):
        events = in_span[in_span["role"] == role]
        exposed = rest & Intervals.of(events)
        rest -= exposed
        running = covering(events, exposed.middles)
        found.append(pieces(exposed.starts, exposed.ends, role, role, _with_names(running, always=role == "copy")))
    syncs = host_syncs(trace, host, work)
    idle = idle_pieces(trace, host, work, syncs, rest)

    device = int(work["device"].iloc[0])
    if device == CPU:  # Between its operators a CPU runs Python, which is its work too.
        idle = idle[idle["cause"].isin(["input", "communication"])]
    kernels = computing.assign(seconds=computing["end"] - computing["start"], name=computing["name"].astype(object))
    kernels = kernels.groupby(["origin", "name"], sort=False)["seconds"].agg(seconds="sum", calls="size")
    collectives = work[["name", "detail", "start", "end", "origin"]].assign(counted=work.index.isin(in_span.index))
    collectives = collectives[work["role"] == "communication"]
    return Timeline(
        path=trace.path,
        rank=trace.rank,
        world_size=trace.world_size,
        device=device,
        gpu=trace.gpus.get(device) or next(iter(trace.gpus.values()), None),
        began_s=trace.began_s,
        start=start,
        end=end,
        steady=steps.whole or Intervals.union([earlier_until], [end]),
        steps=steps,
        pieces=pd.concat([*found, idle], ignore_index=True),
        kernels=kernels.reset_index(),
        collectives=collectives.astype({"name": object, "detail": object}),
        syncs=syncs["origin"].value_counts(sort=False).to_dict(),
        calls=_calls(trace),
        has_stacks=host.has_stacks,
    )


def _with_names(events: pd.DataFrame, always: bool) -> list[Origin]:
    """Return the events' origins, with the event's own name added to the operator: `always`, or if it has none."""
    keys = list(zip(events["origin"], events["name"], strict=True))
    named = {}
    for origin, name in set(keys):
        operator = origin.operator or name.partition("(")[0].strip()
        if always:
            operator = f"{origin.operator}: {name}" if origin.operator else name
        named[origin, name] = Origin(operator, origin.label, origin.frame, origin.exact)
    return [named[key] for key in keys]


def _calls(trace: Trace) -> Calls:
    operators = trace.of_kind(Kind.OPERATOR)["name"]
    runtime = trace.of_kind(Kind.RUNTIME)["name"]
    return Calls(
        items=int(matches(operators, "^aten::item$").sum()),
        allocations=int(matches(runtime, "^(cuda|hip)Malloc$").sum()),
        graphs=int(matches(runtime, "GraphLaunch").sum()),
        launches=int(matches(runtime, "Launch").sum()),
        operators=len(operators),
    )
