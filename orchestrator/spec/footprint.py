"""What a point will take of one device, estimated before it runs."""

from dataclasses import dataclass

PARTS = ("weights", "gradients", "optimizer", "activations", "buffers")
WOULD_NOT_FIT = "It would run out of memory"


@dataclass(frozen=True)
class Footprint:
    """The estimated peak memory of one worker at a batch size, and the FLOPs of one sample."""

    batch_per_worker: int
    peak_bytes: int
    parts: dict[str, int]
    """The most that each of `PARTS` takes. They do not all peak together."""
    flops_per_sample: float | None
    """None if they could not be counted."""


@dataclass(frozen=True)
class NoFootprint:
    """The reason that a point's memory could not be estimated."""

    why: str
    impossible: bool = False
    """The layout cannot work. Otherwise it only cannot be estimated."""
