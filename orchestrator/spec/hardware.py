"""What a node is made of."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Hardware:
    """One entry of `nodes` in `environment.json`, beside the node's `address`."""

    hostname: str = ""
    system: str = ""
    cpu: str = ""
    cores: int = 0
    memory_bytes: int = 0
    versions: dict[str, str | None] = field(default_factory=dict)
    """Python, this package and the frameworks; None for one that is not installed."""
    gpus: list[str] = field(default_factory=list)
    gpu_driver: str | None = None
    peer_to_peer: list[str] = field(default_factory=list)
    """A row for each GPU, such as `YYNN`: which others it can read directly."""
    file_guard: bool = True
    """Its kernel can keep a script from writing to the user's files."""
