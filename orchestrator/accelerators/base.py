"""What this package needs to know about a kind of accelerator."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

NOTABLE_SHARE = 0.1
"""Other processes' use of a GPU is reported once it reaches this fraction of the GPU's time or memory."""


@dataclass
class Inventory:
    """The GPUs of a node, as far as they could be read."""

    names: list[str] = field(default_factory=list)
    driver: str | None = None
    memory_bytes: int | None = None
    """The memory of the smallest GPU."""
    peer_to_peer: list[str] = field(default_factory=list)
    """For each GPU, a `Y` or `N` for every GPU: whether it can read that one's memory."""
    error: str | None = None
    """Why GPUs that seem to be there cannot be read."""


class Slowdown(NamedTuple):
    """Something that slowed one device, such as `thermal throttling` on `GPU 0`."""

    what: str
    where: str


class GpuLoad(ABC):
    """Follows other processes' use of one GPU, and its throttling. Make it before the trial's processes start."""

    name: str
    held_share: float
    """The share of its memory that others held at the start."""

    @abstractmethod
    def slowdowns(self, trial_pids: set[int]) -> list[tuple[Slowdown, float]]:
        """Return each cause that slowed the GPU since the last call, with the fraction of that time it lasted."""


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
    def inventory(self, visible: Sequence[str] | None) -> Inventory:
        """Read the GPUs with these ids. If they name none, read them all, so that `doctor` can tell of hidden ones."""

    def visible_ids(self) -> list[str] | None:
        """Return the ids that this process's visibility variable lists, or None if it is not set."""
        listed = os.environ.get(self.visibility_variable)
        if listed is None:
            return None
        return [gpu_id.strip() for gpu_id in listed.split(",") if gpu_id.strip()]

    @abstractmethod
    def utilization(self, gpu_ids: Sequence[str]) -> list[float] | None:
        """Return the share of recent time in which any kernel ran on each GPU, or None if that cannot be read."""

    @abstractmethod
    def load(self, gpu_id: str) -> GpuLoad:
        """Return a new monitor of other processes' use of this GPU, and of its throttling."""
