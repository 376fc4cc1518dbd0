"""How long a collective takes on a link, and the links that a rehearsal assumes."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "broadcast"]


@dataclass(frozen=True)
class Link:
    """A model of a link: time = latency + (sent + sqrt(sent x knee)) / rate.

    `sent` is what one rank sends in a ring. The square root bends the curve between small messages, which cost only
    the latency, and large ones, which reach the full rate.
    """

    name: str
    bytes_per_s: float
    """The rate between two ranks, on large messages."""
    latency_s: float
    """The time of a tiny all-reduce between two ranks."""
    latency_growth: float = 1
    """Latency grows as the number of other ranks, raised to this power."""
    rate_growth: float = 0
    """The rate grows as half the number of ranks, raised to this power, up to `most_ranks`."""
    most_ranks: int = 2
    knee_bytes: float = 0
    """Messages of about this size reach half the rate."""
    error: float = 0.15
    """The relative error that 95% of the modelled times stay within."""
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
        """Return the time of one collective. `size_bytes` is that of the whole buffer."""
        if ranks < 2:
            return 0.0
        # A ring all-reduce is a reduce-scatter and then an all-gather. gloo does both for a reduce-scatter too.
        passes = 2 if collective == "all_reduce" or (gloo and collective == "reduce_scatter") else 1
        sent = size_bytes * passes * (ranks - 1) / ranks
        if collective == "broadcast":  # NCCL passes it along a chain, and gloo down a tree.
            hops = math.ceil(math.log2(ranks if nodes == 1 else nodes)) if gloo else 1
            sent = size_bytes * hops
        if gloo and collective == "all_gather" and ranks == 2:
            sent *= 1.4  # One socket carries both ways, so a request for the second half waits behind the first.

        # Between exactly two nodes NCCL reduces inside each first, so the buffer crosses once.
        crosses_once = nodes == 2 and collective == "all_reduce" and not gloo
        transfer_s = (sent + math.sqrt(sent * self.knee_bytes)) / self._rate(ranks, crosses_once)
        return float(self._latency_s(ranks, gloo) * passes / 2 + transfer_s)

    def _rate(self, ranks: int, crosses_once: bool) -> float:
        """Return the bytes a second that a rank sends, which the wire's nominal rate caps."""
        rate = self.bytes_per_s * (min(ranks, self.most_ranks) / 2) ** self.rate_growth
        if not self.nominal_bytes_per_s:
            return rate
        ceiling = self.nominal_bytes_per_s * self.efficiency
        if crosses_once:
            ceiling *= 2 - 2 / ranks
        return min(rate, ceiling)

    def _latency_s(self, ranks: int, gloo: bool) -> float:
        latency_s = self.latency_s * (ranks - 1) ** self.latency_growth
        if gloo:
            latency_s += self.gloo_latency_s * min(ranks - 1, 3)
        return latency_s


@dataclass(frozen=True)
class Rehearsal:
    """The links that a rehearsal assumes between its nodes, and inside each."""

    stage: ClassVar[str] = "orchestrator.rehearsal.stage:Stage"
    """The `module:class` that stands in for the absent ranks. Only a rank imports it, since it needs torch."""

    between: Link
    inside: Link


@dataclass(frozen=True)
class PricedRehearsal(Rehearsal):
    """A rehearsal whose one device is a simulated GPU, on which each operator takes the time of its price."""

    gpu_type: str
