"""What this package needs to know about a kind of accelerator."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass
class Inventory:
    """The GPUs of a node, as far as they could be read."""

    names: list[str] = field(default_factory=list)
    driver: str | None = None
    memory_bytes: int | None = None
    """That of the smallest."""
    peer_to_peer: list[str] = field(default_factory=list)
    """For each GPU, a `Y` or `N` for every GPU: whether it can read that one's memory."""
    error: str | None = None
    """Why GPUs that seem to be there cannot be read."""


class Interference(NamedTuple):
    what: str
    share: float
    """Of the time since the last look."""


class GpuMonitor(ABC):
    """Looks for whatever slows one GPU during a trial. Make it before the trial's processes use the GPU."""

    name: str
    held: float
    """The share of its memory that was taken before the trial."""

    @abstractmethod
    def shares(self, trial_pids: set[int]) -> list[Interference]:
        """Return what has slowed the GPU since the last call: other processes, or throttling."""


class Accelerator(ABC):
    """A vendor's GPUs, as a node sees them without importing a framework or starting the GPUs' runtime.

    A GPU's id is what the visibility variable calls it. No method fails on a node that has no such GPUs.
    """

    visibility_variable: str
    """It lists the GPUs that a process may use."""
    collective_library: str
    """The name that both frameworks give to its collectives."""
    torch_device_type: str
    first_with_tf32: tuple[int, int]
    """The first compute capability that has TF32 and bf16."""
    missing_error: re.Pattern[str]
    """It matches the errors of a script that insists on such a GPU where there is none."""
    utilization_period_s: float
    """A reading of utilisation covers up to this much of the past."""

    @abstractmethod
    def import_time_variables(self) -> dict[str, str]:
        """Return the variables that a launcher needs before it imports a framework."""

    @abstractmethod
    def inventory(self) -> Inventory: ...

    @abstractmethod
    def utilization(self, gpu_ids: Sequence[str]) -> list[float] | None:
        """Return the share of recent time in which any kernel ran on each GPU, or None if that cannot be read."""

    @abstractmethod
    def monitor(self, gpu_id: str, notable_share: float) -> GpuMonitor:
        """Start to monitor a GPU. Unseen processes that hold `notable_share` of its memory are taken to be working."""
