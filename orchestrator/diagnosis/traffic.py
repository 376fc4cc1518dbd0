"""A sharded or split job's communication by kind, from the windows that leave one kind out."""

import json
from collections.abc import Iterator
from dataclasses import replace

from orchestrator.analysis.answers import CurvePoint
from orchestrator.analysis.labels import TRAFFIC
from orchestrator.analysis.words import duration, size
from orchestrator.diagnosis.windows import Ladder


def with_traffic(point: CurvePoint, cell: str | None, ladder: Ladder | None) -> CurvePoint:
    """Kinds overlap, so what leaving each out saves is scaled to add up to the step's communication."""
    if not cell:
        return point
    point = replace(point, traffic=(traffic := json.loads(cell)))
    total_s = (point.step_breakdown_s or {}).get("communication")
    if not (ladder and total_s and "replay" in ladder.windows):
        return point
    saved = dict.fromkeys(traffic, 1.0)
    if len(traffic) > 1:
        if not ladder.windows.keys() >= {f"without_{kind}" for kind in traffic}:
            return point
        gaps = {kind: ladder.rungs["replay"] - ladder.by_rank(f"without_{kind}").max(axis=1) for kind in traffic}
        saved = {kind: max(0.0, float(gap.mean())) for kind, gap in gaps.items()}
    if sum(saved.values()) < total_s / 4 and len(traffic) > 1:  # No kind alone saves enough to tell them apart.
        return point
    return replace(point, communication_s={kind: total_s * each / sum(saved.values()) for kind, each in saved.items()})


def kinds(point: CurvePoint) -> Iterator[str]:
    """The costliest first: `weight gathers 120 ms (48 MB a step, between nodes)`."""
    costs = point.communication_s or {}
    for kind in sorted(point.traffic or (), key=lambda kind: -costs.get(kind, 0)):
        yield f"{TRAFFIC[kind]}{f' {duration(costs[kind])}' if costs else ''} ({sent(point, kind)})"


def sent(point: CurvePoint, kind: str) -> str:
    counts = (point.traffic or {})[kind]
    whole, between = counts["bytes"], counts["bytes_between_nodes"]
    where = (
        ", inside a node"
        if not between
        else ", between nodes"
        if between == whole
        else f", {size(between)} of it between nodes"
    )
    return f"{size(whole)} a step" + where * ((point.nodes or 1) > 1)
