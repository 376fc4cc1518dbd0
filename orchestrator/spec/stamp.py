"""What a device's own clock tells of a stretch of the host's time."""

from typing import NamedTuple


class Stamp(NamedTuple):
    """The state of the device at the end of one marked range of a trace."""

    elapsed_s: float
    """On the device, from when it reached the range's start until it reached its end."""
    caught_up: bool
    """Whether it had already done all that was queued."""
    sync: str
    """The name of the runtime's call, if the range ended with a host sync."""
