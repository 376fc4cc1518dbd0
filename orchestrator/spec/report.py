"""What a training process reports."""

from dataclasses import dataclass, field
from typing import Literal

from orchestrator.spec.launch import Start
from orchestrator.spec.note import Note

Status = Literal["ok", "oom", "failed", "timeout", "skipped"]
TRAFFIC = ("gradient_sync", "weight_gathers", "tensor_parallel")


@dataclass(frozen=True)
class Step:
    """One optimizer step of one rank. `wait_s` is its wait for data, or None if no fetch was seen."""

    time_s: float
    wait_s: float | None
    samples: int
    tokens: int = 0
    new_epoch: bool = False
    generation_s: float = 0.0
    """The part of its time in which the model made its own training data."""


@dataclass(frozen=True)
class Timing:
    """One rank's steps in one window."""

    steps: list[Step]
    wall_s: float


@dataclass(frozen=True)
class Trained:
    """The size, weights, loss and layout of the model that a process trained, as of the end of the timed window."""

    parameters: int | None = None
    gradient_bytes: int | None = None
    weights: list[list[float]] = field(default_factory=list)
    """A sample of the trainable weights of each replica that this process holds."""
    unit: str = "samples"
    transport: str | None = None
    loss: float | None = None
    first_batches: str | None = None
    """A digest, to find ranks that read the same samples."""
    shares_data: bool = False
    """In a rehearsal, the other ranks would read the same samples as this one."""
    precision: str | None = None
    """This and the following fields are what a script was observed to do."""
    backend: str | None = None
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    batch: int | None = None
    accumulation: int | None = None
    tokens_per_sample: int | None = None
    threads: int | None = None
    traffic: dict[str, dict[str, int]] = field(default_factory=dict)
    """By kind: the `calls` of a step, the `bytes` that they send, and the `bytes_between_nodes` among those."""

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel


@dataclass
class Report:
    """What one process knows so far. It is saved after each stage, so that a later crash loses nothing.

    These fields are those of any task. A task with findings of its own adds them in a subclass.
    """

    status: Status | None = None
    """It is None until the task's main finding is made or the process fails."""
    error: str | None = None
    """The exception's last line, then the user's part of its traceback."""
    failed_at: float = 0
    setup_s: float | None = None
    first_step_ended_at: float | None = None
    trained: Trained = field(default_factory=Trained)
    peak_memory_bytes: int | None = None
    warnings: list[Note] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    held_back: list[Note] = field(default_factory=list)
    """A note for each host to which the guard did not send the job's writes."""
    link_error_s: float = 0
    """In a rehearsal, the time of all its collectives so far, each multiplied by its link's relative error."""
    cannot_rehearse: bool = False
    """The job does something that one rank cannot stand in for."""
    start_again: Start | None = None
    read: set[str] = field(default_factory=set)
    """The user's files that a script opened before it trained."""
    secrets: list[str] = field(default_factory=list)
    """Those among its environment variables, some of which a script loads itself."""

    def timed_span(self) -> tuple[float, float] | None:
        """Return the timed window's start, in seconds into the trial, and its length. None if nothing was timed."""
        return None
