"""How long a collective takes on a link, and the links that a rehearsal assumes."""

import math
from dataclasses import dataclass
from typing import Literal

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "broadcast"]


@dataclass(frozen=True)
class Link:
    """time = latency + (sent + sqrt(sent x knee)) / rate, where `sent` is what one rank sends in a ring."""

    name: str
    bytes_per_s: float
    """Between two ranks, on large messages."""
    latency_s: float
    """Of an all-reduce between two ranks."""
    latency_growth: float = 1
    """The power of the other ranks' number by which latency grows."""
    rate_growth: float = 0
    """The same for the rate, up to `most_ranks`."""
    most_ranks: int = 2
    knee_bytes: float = 0
    """Messages of about this size reach half the rate."""
    error: float = 0.15
    """The share by which 19 times in 20 are off, at the most."""
    nominal_bytes_per_s: float | None = None
    """What the wire is sold as."""
    efficiency: float = 0.94
    """The share of that which it carries, at the most."""
    gloo_latency_s: float = 0
    """What gloo's threads add to an all-reduce, for each other rank up to the three that were measured."""

    @property
    def bits_per_s(self) -> float:
        return 8 * (self.nominal_bytes_per_s or self.bytes_per_s)

    def seconds(
        self, collective: Collective, size_bytes: float, ranks: int, nodes: int = 1, gloo: bool = False
    ) -> float:
        """`size_bytes` is the whole buffer."""
        if ranks < 2:
            return 0.0
        passes = 2 if collective == "all_reduce" or (gloo and collective == "reduce_scatter") else 1
        sent = size_bytes * passes * (ranks - 1) / ranks
        if collective == "broadcast":  # NCCL passes it along a chain, and gloo down a tree.
            sent = size_bytes * (math.ceil(math.log2(ranks if nodes == 1 else nodes)) if gloo else 1)
        if gloo and collective == "all_gather" and ranks == 2:
            sent *= 1.4  # One socket carries both ways, so a request for the second half waits behind the first.
        rate = self.bytes_per_s * (min(ranks, self.most_ranks) / 2) ** self.rate_growth
        if self.nominal_bytes_per_s:
            # Between exactly two nodes NCCL reduces inside each first, so the buffer crosses once.
            crosses_once = nodes == 2 and collective == "all_reduce" and not gloo
            rate = min(rate, self.nominal_bytes_per_s * self.efficiency * (2 - 2 / ranks if crosses_once else 1))
        latency_s = self.latency_s * (ranks - 1) ** self.latency_growth + gloo * self.gloo_latency_s * min(ranks - 1, 3)
        return float(latency_s * passes / 2 + (sent + math.sqrt(sent * self.knee_bytes)) / rate)


@dataclass(frozen=True)
class Rehearsal:
    between: Link
    inside: Link
