"""What a training process is told."""

from dataclasses import dataclass, field
from typing import Any, Literal

from orchestrator.spec.host import Host
from orchestrator.spec.launch import Launch
from orchestrator.spec.link import Rehearsal
from orchestrator.spec.placement import Placement
from orchestrator.spec.profile import Schedule
from orchestrator.spec.tuning import Tuning

Start = Literal["typed", "line", "ranks", "copies", "ray_train"]

OWN_GPUS = "ORCHESTRATOR_OWN_GPUS"
"""The environment variable that lists the GPUs which a process answers for."""

JOB_TASK = "orchestrator.measure.job:run"
LINK_TASK = "orchestrator.measure.link_task:run"
MEMORY_TASK = "orchestrator.memory.estimator:run"
LINE_TASK = "orchestrator.probe.launch_line:run"
SCRIPT_TASK = "orchestrator.probe.script:run"


@dataclass(frozen=True)
class Trial:
    """One measurement. The same in all its processes."""

    workload: str = ""
    """A built-in's name, `file.py:function` or `package.module:function`."""
    script: tuple[str, ...] = ()
    """For `SCRIPT_TASK`: the words of its launch line, placeholders filled in."""
    folder: str = ""
    """The sweep's own, in which trials work. Another node works in a copy, but may have the original too."""
    count: str = "samples"
    """What to count in a script's batches: `samples`, `tokens` or `declared`."""
    pins_gpu: bool = False
    """The script is single-process and names its GPU by number, so each copy must see only its own GPU."""
    own_trainer: bool = False
    """The script's source builds a Ray Train trainer."""
    start: Start = "typed"
    """How a script is started, once it has shown that `typed` will not do: as a launch line, since it calls a launcher;
    as a rank even when alone; as copies that know nothing of each other; or on its own Ray Train trainer."""
    repeats: int = 1
    """How many may be taken in these processes, if they are slow to start."""
    task: str = JOB_TASK
    """`module:function`, called in each process with its `Process` and its `Reporter`."""
    backend: str = "torch-ddp"
    device: Literal["cpu", "gpu"] = "cpu"
    workers: int = 1
    layout: Placement = field(default_factory=Placement)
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
    warm_up_steps: int = 0
    """At least these, where a watch has found a long warm-up."""
    watch: Schedule | None = None
    """If given, the job is watched, and not timed."""
    tuning: Tuning | None = None
    """With it, a watch gives the whole run's rate too."""
    tensor_parallel: int = 1
    memory_bytes: int | None = None
    """The most that one worker may use."""
    large: bool = False
    """Of a sweep over layouts: blocks are compiled one by one, and memory on CPUs is that of tensors, as on GPUs."""
    max_batch: bool = False
    rehearsal: Rehearsal | None = None
    """If given, only rank 0 runs, and the others are imagined."""
    layouts: tuple["Trial", ...] = ()
    """For `MEMORY_TASK`: the trials to estimate."""

    @property
    def keeps_pauses(self) -> bool:
        """A Ray Train script is not watched, so its pauses stay in the timed window."""
        return self.start == "ray_train"


@dataclass(frozen=True)
class Process:
    """One process of a trial."""

    trial: Trial
    name: str
    """How messages call it: `rank 1`, `server 0`."""
    node: str
    env: dict[str, str]
    """Rank variables, `TF_CONFIG` and visible devices."""
    launch: Launch = field(default_factory=Launch)
    rank: int = 0
    world_size: int = 1
    """Processes that time steps, and so the size of the `Peers` group."""
    local_rank: int = 0
    nodes: int = 1
    serves: bool = False
    """It only answers a coordinator, and is stopped when the others are done."""
    peers_address: tuple[str, int] = ("127.0.0.1", 0)
    peers_key: bytes = b""
    hosts: tuple[Host, ...] = ()
    """The trial's nodes, if it has several."""

    @property
    def rehearses(self) -> bool:
        """Its peers are imagined."""
        return bool(self.trial.rehearsal) and self.world_size > 1
