"""What the analysis of a trace returns. The field names are those of the JSON."""

from dataclasses import dataclass, field

from orchestrator.spec.note import Note
from orchestrator.spec.site import Site
from orchestrator.traces.ranks import Rank


@dataclass(frozen=True)
class Kernels:
    """The compute kernels of one operator, or of one line. Their times and calls are for a step."""

    operator: str | None
    file: str | None
    line: int | None
    time_s: float
    calls: float
    kernel: str
    """The costliest of them."""


@dataclass(frozen=True)
class RankFigures:
    """One device over its whole span. Compute, the two exposed parts and idle add up to that."""

    rank: int
    device: int | None
    """None for a job that trains on its host."""
    span_s: float
    compute_s: float
    exposed_communication_s: float
    exposed_copy_s: float
    idle_s: float
    communication_s: float
    waiting_s: float | None
    """The part of `communication_s` in which it waited for a later rank."""
    exposed_waiting_s: float | None
    idle_by: dict[str, float]
    steps: int | None
    host_syncs: int
    collectives: int
    kernels: tuple[Kernels, ...]
    sites: tuple[Site, ...]


@dataclass(frozen=True)
class TraceCost:
    """What one cause takes of a step."""

    cause: str
    time_s: float
    share: float
    most_gain: float
    """The speed-up if it vanished, and nothing else took its place."""


@dataclass(frozen=True)
class TraceAnswer:
    """The verdict on the traces of one run."""

    name: str
    cause: str | None
    """`compute` if no cost is worth naming, and None if the trace does not tell."""
    straggler: int | None
    held_up_by: str | None
    """The cause that takes more time on the straggler than on the other ranks."""
    on_gpu: bool
    gpu: str | None
    world_size: int | None
    steps: int | None
    """None if none are marked. What is otherwise for a step is then for the whole trace."""
    step_s: float
    compute_s: float
    """Of a step, on the mean rank."""
    costs: tuple[TraceCost, ...]
    sites: tuple[Site, ...]
    kernels: tuple[Kernels, ...]
    lines: tuple[Kernels, ...]
    findings: tuple[Note, ...]
    ranks: tuple[RankFigures, ...]
    warnings: tuple[Note, ...]
    timelines: tuple[Rank, ...] = field(default=(), repr=False, compare=False)
    """What the chart and a comparison need. It is not in the JSON."""
