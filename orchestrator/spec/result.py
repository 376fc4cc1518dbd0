"""What a trial found. The fields of the rows are columns of the results' tables, where each is described."""

from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.spec.footprint import Footprint, NoFootprint
from orchestrator.spec.hardware import Disturbance
from orchestrator.spec.profile import SiteRow, WholeRunRow
from orchestrator.spec.report import Status
from orchestrator.spec.tuning import Survey
from orchestrator.trial.trial import Start


@dataclass(frozen=True)
class Measurements:
    samples_per_s: float
    step_time_s: float
    steps: int
    samples_per_step: float
    unit: str = "samples"
    data_wait_s: float | None = None
    setup_s: float | None = None
    warmup_s: float | None = None
    precision: str | None = None
    backend: str | None = None
    """These two as observed in a script."""
    tokens_per_s: float | None = None
    whole_run_samples_per_s: float | None = None
    weights: str | None = None
    replicas: int | None = None
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    counted_batch: int | None = None
    counted_accumulation: int | None = None
    parameters: int | None = None
    gradient_bytes: int | None = None
    loss: float | None = None
    same_samples: bool = False
    distinct_share: float = 1
    transport: str | None = None
    traffic: str | None = None
    link_error: float | None = None
    assumes: str | None = None
    peak_memory_bytes: int | None = None
    cpu_cores_used: float | None = None
    gpu_utilization: str | None = None
    warnings: str | None = None
    notes: str | None = None


class StepRow(NamedTuple):
    rank: int
    step: int
    warmup: bool
    step_time_s: float
    data_wait_s: float | None
    samples: int


class WindowRow(NamedTuple):
    window: str
    rank: int
    node: str
    steps: int
    step_time_s: float
    data_wait_s: float | None
    slowest_step_time_s: float


class LinkRow(NamedTuple):
    device: str
    transport: str | None
    workers: int
    nodes: int
    message_bytes: int
    all_reduce_s: float
    bus_bytes_per_s: float


@dataclass(frozen=True)
class TrialResult:
    status: Status
    error: str | None = None
    measured: Measurements | None = None
    """None unless training was timed."""
    steps: list[StepRow] = field(default_factory=list)
    diagnostics: list[WindowRow] = field(default_factory=list)
    links: list[LinkRow] = field(default_factory=list)
    link_warnings: tuple[str, ...] = ()
    footprints: list[Footprint | NoFootprint] = field(default_factory=list)
    log: str = ""
    whole_run: WholeRunRow | None = None
    sites: list[SiteRow] = field(default_factory=list)
    survey: Survey | None = None
    trace: str | None = field(default=None, repr=False)
    more: list["TrialResult"] = field(default_factory=list)
    """Further repeats, taken in the same processes."""
    disturbance: tuple[Disturbance, ...] = ()
    """From its timed window on. Empty if nothing was noticed."""
    retakes: int = 0
    """How many more times it was measured, because it was disturbed. This is the least disturbed take."""
    start_again: Start | None = None
    """The script has shown that it must be started in this way."""
    held_back: tuple[str, ...] = ()
    read: frozenset[str] = frozenset()
    secrets: tuple[str, ...] = field(default=(), repr=False)
