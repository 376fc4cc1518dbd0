"""What a point's ranks send to each other."""

from collections.abc import Mapping
from typing import Any

from orchestrator.analysis.answers import CurvePoint
from orchestrator.spec.note import Note


def sent_bytes(settings: Mapping[str, Any], gradient_bytes: float) -> float:
    """Return the size of the gradients on the wire, which compression halves."""
    compressed = settings.get("options.compression") in ("fp16", "bf16")
    return gradient_bytes / 2 if compressed else gradient_bytes


def traffic_by_kind(point: CurvePoint) -> Note:
    """Return a note that lists a sharded or split job's kinds of communication, the costliest first."""
    traffic = point.traffic or {}
    seconds = point.communication_s or {}
    kinds = []
    for kind in sorted(traffic, key=lambda kind: -seconds.get(kind, 0)):
        kinds.append(Note("traffic.kind", kind=kind, seconds=seconds.get(kind), sent=sent(point, kind)))
    return Note("traffic.kinds", kinds=tuple(kinds))


def sent(point: CurvePoint, kind: str) -> Note:
    """Return a note on how much of one kind a step sends, and how much of that leaves its node."""
    counts = (point.traffic or {})[kind]
    between_nodes = counts["bytes_between_nodes"] if (point.nodes or 1) > 1 else None
    return Note("traffic.sent", total=counts["bytes"], between_nodes=between_nodes)
