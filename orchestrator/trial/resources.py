"""What a trial may use."""

from dataclasses import dataclass, field
from typing import Literal

from orchestrator.spec.link import PricedRehearsal, Rehearsal
from orchestrator.spec.placement import Placement


@dataclass(frozen=True, kw_only=True)
class Resources:
    """A trial's workers, their environment, and the limits on them."""

    device: Literal["cpu", "gpu"] = "cpu"
    workers: int = 1
    placement: Placement = field(default_factory=Placement)
    threads: int = 1
    """The compute threads of each worker."""
    launcher_threads: bool = False
    """If it is set, `threads` is ignored, and a worker has those that the script's launcher would give it."""
    env: dict[str, str] = field(default_factory=dict)
    memory_bytes: int | None = None
    """The most that one worker may use."""
    timeout_s: float = 600
    rehearsal: Rehearsal | None = None
    """If it is given, only rank 0 runs, and the others are imagined at the far end of these links."""
    simulated: bool = False
    """Its GPUs are simulated, and compute no large tensor."""

    @property
    def on_gpu(self) -> bool:
        return self.device == "gpu"

    @property
    def priced_gpu(self) -> str | None:
        """The type of its simulated GPU, if that prices its operators."""
        return self.rehearsal.gpu_type if isinstance(self.rehearsal, PricedRehearsal) else None
