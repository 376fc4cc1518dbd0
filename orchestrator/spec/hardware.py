"""What a node is made of, and what can disturb it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Hardware:
    """One entry of `nodes` in `environment.json`, beside the node's `address`."""

    hostname: str = ""
    system: str = ""
    cpu: str = ""
    cores: int = 0
    memory_bytes: int = 0
    """The limit of its container or job, if that is less than the machine has."""
    versions: dict[str, str | None] = field(default_factory=dict)
    """Python, this package and the frameworks; None for one that is not installed."""
    gpus: list[str] = field(default_factory=list)
    """The names of those that trials may use, or of all if none is visible."""
    gpu_memory_bytes: int | None = None
    """Of its smallest GPU."""
    gpu_driver: str | None = None
    gpu_error: str | None = None
    """Why GPUs that seem to be there cannot be read."""
    simulated_gpu: str | None = None
    """The type of its GPUs, such as `H100`, if they are simulated."""
    peer_to_peer: list[str] = field(default_factory=list)
    """A row for each GPU, such as `YYNN`: which others it can read directly."""
    file_guard: bool = True
    """Its kernel can keep a trial from the user's files and from other machines."""


@dataclass(frozen=True)
class Disturbance:
    """Something outside a trial that may have slowed it."""

    what: str
    share: float
    """Roughly how much of the trial's time it touched."""
    extent: str

    def __str__(self) -> str:
        return f"{self.what} ({self.extent})"
