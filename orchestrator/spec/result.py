"""What a trial found. The fields of the rows are columns of the results' tables, where each is described."""

from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from orchestrator.spec.hardware import Disturbance
from orchestrator.spec.launch import Start
from orchestrator.spec.note import Note
from orchestrator.spec.report import Status


@dataclass(frozen=True)
class Measurements:
    """The measured columns of one row of `trials.parquet`."""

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
    """This and `precision` are set only where they were observed in a script."""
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
    assumes: tuple[Note, ...] = ()
    device_s: float | None = None
    host_s: float | None = None
    exposed_link_s: float | None = None
    device_error: float | None = None
    peak_memory_bytes: int | None = None
    reserved_memory_bytes: int | None = None
    threads_per_worker: int | None = None
    cpu_cores_used: float | None = None
    gpu_utilization: str | None = None
    warnings: tuple[Note, ...] = ()
    notes: tuple[Note, ...] = ()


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
class Result:
    """How a trial of any task ended. Each task adds its findings in a subclass, where they are empty on failure."""

    status: Status
    error: str | None = None
    _: KW_ONLY
    culprit: str = ""
    """How `error` begins, where it names the one of several processes that failed."""
    cannot_rehearse: bool = False
    log: str = ""
    disturbance: tuple[Disturbance, ...] = ()
    """What else happened on its nodes, from the timed window on."""
    start_again: Start | None = None
    """The script has shown that it must be started in this way."""
    held_back: tuple[Note, ...] = ()
    read: frozenset[str] = frozenset()
    secrets: tuple[str, ...] = field(default=(), repr=False)

    def metrics(self) -> dict[str, float]:
        """Return the figures that Ray Tune is told."""
        return {}


@dataclass(frozen=True)
class TimeResult(Result):
    """The result of a trial that timed training. It becomes a row of `trials.parquet`."""

    measured: Measurements | None = None
    steps: list[StepRow] = field(default_factory=list)
    diagnostics: list[WindowRow] = field(default_factory=list)
    more: list["TimeResult"] = field(default_factory=list)
    """Further repeats, taken in the same processes."""
    retakes: int = 0
    """How many more times it was measured, because it was disturbed. This is the least disturbed take."""

    def metrics(self) -> dict[str, float]:
        return {"samples_per_s": self.measured.samples_per_s} if self.measured else {}
