"""Estimates what a bare all-reduce of a point's gradients would take, from the links that the sweep timed."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from orchestrator.analysis.answers import CurvePoint
from orchestrator.analysis.curves import numbers, texts


class _TimedAllReduce(NamedTuple):
    device: str | None
    transport: str | None
    workers: float
    nodes: float
    message_bytes: float
    seconds: float


class BareAllReduce(NamedTuple):
    seconds: float
    bus_bytes_per_s: float
    transport: str | None


class BareLinks:
    """The usable rows of a `links` table."""

    def __init__(self, links: pd.DataFrame) -> None:
        figures = [numbers(links, name).tolist() for name in ("workers", "nodes", "message_bytes", "all_reduce_s")]
        rows = map(_TimedAllReduce, texts(links, "device"), texts(links, "transport"), *figures)
        self._rows = [
            row for row in rows if row.workers > 1 and row.nodes > 0 and row.message_bytes > 0 and row.seconds > 0
        ]

    def all_reduce(
        self, point: CurvePoint, device: str | None, transport: str | None, message_bytes: float
    ) -> BareAllReduce | None:
        """Estimate an all-reduce of `message_bytes` on the point's workers, or return None if no such link was timed.

        It interpolates between the sizes that were timed, and scales to the point's workers as a ring all-reduce does.
        """
        rows = self._nearest(point, device, transport)
        if not rows:
            return None
        largest = rows[-1]
        seconds = float(np.interp(message_bytes, [row.message_bytes for row in rows], [row.seconds for row in rows]))
        seconds *= max(1, message_bytes / largest.message_bytes)
        seconds *= _ring_factor(point.workers) / _ring_factor(largest.workers)
        bus_bytes_per_s = largest.message_bytes * _ring_factor(largest.workers) / largest.seconds
        return BareAllReduce(seconds, bus_bytes_per_s, largest.transport)

    def _nearest(self, point: CurvePoint, device: str | None, transport: str | None) -> list[_TimedAllReduce]:
        """Return the all-reduce timings of the link most like the point's, sorted by message size.

        The link is on `device`, crosses nodes if the point does, uses `transport` if any does, and has the nearest
        worker count.
        """
        several_nodes = (point.nodes or 1) > 1
        rows = [row for row in self._rows if (row.nodes > 1) == several_nodes and device in (None, row.device)]
        if not rows:
            return []
        if all(row.transport != transport for row in rows):
            transport = rows[0].transport
        rows = [row for row in rows if row.transport == transport]
        workers = min(rows, key=lambda row: abs(math.log(row.workers / point.workers))).workers
        rows = [row for row in rows if row.workers == workers]
        return sorted(rows, key=lambda row: (row.message_bytes, row.seconds))


def _ring_factor(workers: float) -> float:
    """Return how many times its message each rank of a ring all-reduce sends."""
    return 2 * (1 - 1 / workers)
