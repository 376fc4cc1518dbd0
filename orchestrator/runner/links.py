"""Measures the link of a placement with a bare all-reduce."""

from dataclasses import replace
from typing import Any

from orchestrator.backends import BACKENDS
from orchestrator.runner.dispatcher import Stand
from orchestrator.spec.point import Point
from orchestrator.spec.trial import LINK_TASK, Trial

TIMEOUT_S = 90
WITH_ALL_REDUCE = {"torch": "torch-ddp", "tensorflow": "tf-multiworker"}


def transport_of(point: Point) -> str:
    """What the probe runs over: the point's own collective, where that works between processes."""
    backend = BACKENDS[WITH_ALL_REDUCE[BACKENDS[point.backend].framework]]
    chosen = point.options.get("collective")
    return str(chosen) if chosen in backend.collectives else "nccl" if point.device == "gpu" else backend.collectives[0]


def measure_link(stand: Stand, point: Point, like: Trial) -> tuple[list[dict[str, Any]], str | None]:
    """Rows of the `links` table, or why there are none. `like` gives the threads and the environment."""
    backend = WITH_ALL_REDUCE[BACKENDS[point.backend].framework]
    trial = replace(
        like,
        task=LINK_TASK,
        backend=backend,
        options={"collective": transport_of(point)},
        script=(),
        timeout_s=TIMEOUT_S,
    )
    outcome = stand.run(replace(point, backend=backend), trial).outcome
    shares = 2 * (point.workers - 1) / point.workers
    rows = [
        {
            "device": point.device,
            "transport": outcome.measured["transport"],
            "workers": point.workers,
            "nodes": point.nodes,
            "message_bytes": size,
            "all_reduce_s": seconds,
            "bus_bytes_per_s": size * shares / seconds,
        }
        for size, seconds in outcome.all_reduce_s.items()
    ]
    return rows, outcome.error
