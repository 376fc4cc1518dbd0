"""What a training process reports."""

from dataclasses import dataclass, field
from typing import Literal

from orchestrator.spec.footprint import Footprint, NoFootprint
from orchestrator.spec.hardware import Disturbance
from orchestrator.spec.launch import Launch
from orchestrator.spec.profile import RankProfile
from orchestrator.spec.tuning import Survey
from orchestrator.trial.trial import Process, Start

Status = Literal["ok", "oom", "failed", "timeout", "skipped"]
TRAFFIC = ("gradient_sync", "weight_gathers", "tensor_parallel")


@dataclass(frozen=True)
class Step:
    time_s: float
    wait_s: float | None
    samples: int
    tokens: int = 0
    new_epoch: bool = False


@dataclass(frozen=True)
class Timing:
    """One rank's steps in one window."""

    steps: list[Step]
    wall_s: float


@dataclass(frozen=True)
class Trained:
    """What a process was training, as it stood after the timed window."""

    parameters: int | None = None
    gradient_bytes: int | None = None
    weights: list[list[float]] = field(default_factory=list)
    """A sample of the trainable weights of each replica that this process holds."""
    unit: str = "samples"
    transport: str | None = None
    loss: float | None = None
    first_batches: str | None = None
    """A digest, to find ranks that read the same samples."""
    precision: str | None = None
    """As observed in a script, like the rest."""
    backend: str | None = None
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    batch: int | None = None
    accumulation: int | None = None
    tokens_per_sample: int | None = None
    traffic: dict[str, dict[str, int]] = field(default_factory=dict)
    """By kind: the `calls` of a step, the `bytes` that they send, and the `bytes_between_nodes` among those."""


@dataclass
class Report:
    """What one process knows so far. It is saved after each stage, so that a later crash loses nothing."""

    status: Status | None = None
    """None until the timed window is over or the process fails."""
    error: str | None = None
    """The exception's last line, then the user's part of its traceback."""
    failed_at: float = 0
    warmup: list[Step] = field(default_factory=list)
    windows: dict[str, Timing] = field(default_factory=dict)
    setup_s: float | None = None
    first_step_ended_at: float | None = None
    warmup_s: float | None = None
    trained: Trained = field(default_factory=Trained)
    peak_memory_bytes: int | None = None
    cpu_cores_used: float | None = None
    gpu_utilization: list[float] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    held_back: list[str] = field(default_factory=list)
    """A sentence for each host to which the guard did not send the job's writes."""
    all_reduce_s: dict[int, float] = field(default_factory=dict)
    """The link probe's result, by message size."""
    link_error_s: float = 0
    """In a rehearsal: the time of all its collectives so far, each times its link's error."""
    link_error: float | None = None
    """What the timed window added to that, as a share of its length."""
    footprints: list[Footprint | NoFootprint] = field(default_factory=list)
    watched: RankProfile | None = None
    survey: Survey | None = None
    launch: Launch | None = None
    """What running a launch line found."""
    start_again: Start | None = None
    read: set[str] = field(default_factory=set)
    """The user's files that a script opened before it trained."""
    secrets: list[str] = field(default_factory=list)
    """Among its variables, some of which a script loads itself."""


@dataclass(frozen=True)
class Ending:
    """How one process ended, as its node saw it."""

    process: Process
    report: Report
    log: str
    stopped: bool = False
    """It was still running when the trial was called off, so it is not the cause."""
    disturbance: tuple[Disturbance, ...] = ()
    """Of its node, from the timed window on."""
