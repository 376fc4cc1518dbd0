"""Where a trial's workers are."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from orchestrator.spec.hardware import Hardware


@dataclass(frozen=True)
class ClusterNode:
    """What a node offers."""

    id: str
    address: str
    cpus: float
    gpus: int = 0
    accelerator_type: str | None = None
    hardware: Hardware = field(default_factory=Hardware, compare=False)
    imagined: bool = False
    """In a rehearsal, it is an imagined copy of this machine."""


@dataclass(frozen=True)
class Share:
    """The workers and parameter servers that one node runs."""

    node: ClusterNode
    workers: int
    servers: int = 0


@dataclass(frozen=True)
class Placement:
    """The nodes that a trial runs on, and how many workers each gets."""

    shares: tuple[Share, ...] = ()
    cpus_per_worker: float = 1
    gpu: bool = False

    def __str__(self) -> str:
        return ", ".join(f"{share.node.address}:{share.workers}" for share in self.shares if not share.node.imagined)


def simulated_gpu_of(nodes: Iterable[ClusterNode]) -> str | None:
    """Return the type of the nodes' simulated GPUs, if any has one: then no figure from their GPUs counts as real."""
    return next((node.hardware.simulated_gpu for node in nodes if node.hardware.simulated_gpu), None)
