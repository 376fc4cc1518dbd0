"""What a training process is told, and what it reports."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "oom", "failed", "timeout", "skipped"]

JOB_TASK = "orchestrator.measure.job_task:run"
LINK_TASK = "orchestrator.measure.link_task:run"
SCRIPT_TASK = "orchestrator.probe.task:run"


@dataclass(frozen=True)
class Trial:
    """One measurement. The same in all its processes."""

    workload: str = ""
    """A built-in's name, `file.py:function` or `package.module:function`."""
    script: tuple[str, ...] = ()
    """For `SCRIPT_TASK`: what would follow `python`, placeholders filled in."""
    folder: str = ""
    """The sweep's own. Another node works in a copy, but may have the original too, on a shared disk."""
    count: str = "samples"
    """What to count in a script's batches: `samples`, `tokens` or `declared`."""
    pins_gpu: bool = False
    """The script is single-process and names its GPU by number, so each copy must see only its own GPU."""
    task: str = JOB_TASK
    """`module:function`, called in each process with its `Process` and its `Reporter`."""
    backend: str = "torch-ddp"
    device: Literal["cpu", "gpu"] = "cpu"
    workers: int = 1
    batch_per_worker: int = 32
    """0 where a script's batch is not declared."""
    grad_accumulation: int = 1
    model_size: Any = None
    precision: str = "fp32"
    params: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    threads: int = 1
    seed: int = 0
    seconds: float | None = None
    """Length of the timed window; None chooses it from the step time."""
    steps: int | None = None
    """Train exactly this many steps, with no warm-up and no batch passed over: for checking results, not for timing."""
    timeout_s: float = 600
    explain: bool = False


@dataclass(frozen=True)
class Process:
    """One process of a trial."""

    trial: Trial
    name: str
    """How messages call it: `rank 1`, `server 0`."""
    node: str
    env: dict[str, str]
    """Rank variables, `TF_CONFIG` and visible devices."""
    rank: int = 0
    world_size: int = 1
    """Processes that time steps, and so the size of the `Peers` group."""
    local_rank: int = 0
    nodes: int = 1
    serves: bool = False
    """It only answers a coordinator, and is stopped when the others are done."""
    peers_address: tuple[str, int] = ("127.0.0.1", 0)
    peers_key: bytes = b""


@dataclass(frozen=True)
class Step:
    time_s: float
    wait_s: float | None
    samples: int


@dataclass(frozen=True)
class Timing:
    """One rank's steps in one window."""

    steps: list[Step]
    wall_s: float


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
    warmup_s: float | None = None
    unit: str = "samples"
    parameters: int | None = None
    gradient_bytes: int | None = None
    transport: str | None = None
    precision: str | None = None
    """As observed in a script."""
    loss: float | None = None
    weights: list[list[float]] = field(default_factory=list)
    """A sample of the trainable weights of each replica that this process holds."""
    first_batches: str | None = None
    """A digest, to find ranks that read the same samples."""
    peak_memory_bytes: int | None = None
    cpu_cores_used: float | None = None
    gpu_utilization: list[float] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    all_reduce_s: dict[int, float] = field(default_factory=dict)
    """The link probe's result, by message size."""


@dataclass(frozen=True)
class Ending:
    """How one process ended, as its node saw it."""

    process: Process
    report: Report
    log: str
    stopped: bool = False
    """It was still running when the trial was called off, so it is not the cause."""
