"""The page's tables for look-up: points, failures, nodes and links."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from orchestrator.analysis import labels
from orchestrator.analysis.advice import Goal
from orchestrator.analysis.answers import Curve, CurvePoint, Prediction
from orchestrator.analysis.summary import Summary
from orchestrator.quantities import bit_rate, duration, size
from orchestrator.report.predictions import row
from orchestrator.report.text import Grid
from orchestrator.report.wording import word
from orchestrator.results.tables import Tables

_MOST_POINTS = 500
_MOST_FAILURES = 50
_MOST_ERROR_CHARACTERS = 2000
_MOST_NODES = 64


def points(summary: Summary) -> Grid:
    shown = labels.varying(curve.key for curve in summary.curves)
    rows: list[dict[str, object]] = []
    for curve in summary.curves:
        for point in curve.points[: _MOST_POINTS - len(rows)]:
            rows.append(_point_row(curve, point, shown, summary.worker_noun))
    return Grid.of(rows, sum(len(curve.points) for curve in summary.curves))


def _point_row(curve: Curve, point: CurvePoint, shown: set[str], noun: str) -> dict[str, object]:
    row: dict[str, object] = {"curve": labels.label(curve.key, shown), f"{noun}s": point.workers}
    if noun != "node":
        row["nodes"] = point.nodes
    return row | {
        "throughput": labels.rate(point.steady.samples_per_s, curve.unit),
        "speed-up": labels.speedup(point.steady),
        "efficiency": point.steady.efficiency and f"{point.steady.efficiency:.0%}",
        "verdict": point.steady.verdict or point.status,
        "step": point.step_time_s and duration(point.step_time_s),
        "largest part": point.bottleneck and point.bottleneck.replace("_", " "),
        "start-up": point.setup_s and duration(point.setup_s + (point.warmup_s or 0)),
        "memory": point.peak_memory_bytes and size(point.peak_memory_bytes),
        "repeats": point.repeats,
    }


def failures(tables: Tables) -> Grid:
    """Tabulate the messages of failed trials, each with the first trial that gave it."""
    trials = tables.trials.reindex(columns=["status", "error", "trial_id"]).astype(object)
    failed = trials[trials["status"].notna() & (trials["status"] != "ok")].fillna("")
    causes = failed.groupby(["status", "error"], sort=False)["trial_id"].agg(["size", "first"])
    rows = [
        {
            "status": status,
            "trials": count,
            "first": first if tables.output else None,
            # A traceback ends with its cause.
            "message": error if len(error) <= _MOST_ERROR_CHARACTERS else f"...{error[-_MOST_ERROR_CHARACTERS:]}",
        }
        for (status, error), count, first in causes.head(_MOST_FAILURES).itertuples()
    ]
    return Grid.of(rows, len(causes))


def nodes(tables: Tables) -> Grid:
    cluster = tables.environment.get("nodes") or []
    return Grid.of([_node_row(node) for node in cluster[:_MOST_NODES]], len(cluster))


def _node_row(node: dict[str, Any]) -> dict[str, object]:
    gpus = Counter(node.get("gpus") or [])
    versions = node.get("versions") or {}
    return {
        "node": node.get("address") or node.get("hostname"),
        "GPUs": ", ".join(f"{count} x {kind}" for kind, count in gpus.items()),
        "driver": node.get("gpu_driver"),
        "processor": node.get("cpu"),
        "cores": node.get("cores"),
        "memory": node.get("memory_bytes") and size(node["memory_bytes"]),
        "system": node.get("system"),
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items() if version),
    }


def peer_to_peer(tables: Tables) -> dict[tuple[str, ...], list[str]]:
    """Return each distinct peer-to-peer matrix, with the nodes that have it."""
    matrices: dict[tuple[str, ...], list[str]] = {}
    for node in tables.environment.get("nodes") or []:
        matrix = node.get("peer_to_peer") or []
        if len(matrix) > 1:
            matrices.setdefault(tuple(matrix), []).append(str(node.get("address") or node.get("hostname")))
    return matrices


def links(tables: Tables) -> Grid:
    rows = []
    timed = tables.links.dropna(subset=["message_bytes", "all_reduce_s", "bus_bytes_per_s"])
    for (device, transport, workers, count), link in timed.groupby(["device", "transport", "workers", "nodes"]):
        by_size = link.sort_values("message_bytes")
        smallest = by_size.iloc[0]
        largest = by_size.iloc[-1]
        rows.append(
            {
                "transport": f"{transport} on {device}",
                "workers": int(workers),
                "nodes": int(count),
                "latency": duration(smallest["all_reduce_s"]),
                "bus bandwidth": f"{bit_rate(largest['bus_bytes_per_s'])} at {size(largest['message_bytes'])}",
            }
        )
    return Grid.of(rows)


def predictions(asked: Sequence[Prediction], goal: Goal, noun: str) -> Grid:
    shown = labels.varying(prediction.key for prediction in asked) - {"batch_per_worker"}
    rows = []
    for prediction in asked[:_MOST_POINTS]:
        reason = word(prediction.reason) if prediction.reason else None
        rows.append({"curve": labels.label(prediction.key, shown), **row(prediction, goal, noun), "reason": reason})
    return Grid.of(rows, len(asked))
