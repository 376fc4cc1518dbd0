"""What a point will take of one device, estimated before it runs."""

from dataclasses import dataclass

PARTS = ("weights", "gradients", "optimizer", "activations", "buffers")
WOULD_NOT_FIT = "It would run out of memory"


@dataclass(frozen=True)
class Footprint:
    batch_per_worker: int
    peak_bytes: int
    parts: dict[str, int]
    """The most that each of `PARTS` takes. They do not all peak together."""
    flops_per_sample: float | None
    """None if they could not be counted."""


@dataclass(frozen=True)
class NoFootprint:
    why: str
    impossible: bool = False
    """The layout cannot work. Otherwise it only cannot be estimated."""
