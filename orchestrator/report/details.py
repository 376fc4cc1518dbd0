"""The page's tables for look-up: points, failures, nodes and links."""

from collections.abc import Sequence
from itertools import islice

from orchestrator.analysis import labels
from orchestrator.analysis.advice import Goal
from orchestrator.analysis.answers import Prediction
from orchestrator.analysis.summary import Summary
from orchestrator.analysis.words import bit_rate, duration, size
from orchestrator.report.predictions import row
from orchestrator.report.text import Grid
from orchestrator.results.tables import Tables

_MOST_POINTS = 500
_MOST_FAILURES = 50
_MOST_ERROR_CHARACTERS = 2000
_MOST_NODES = 64


def points(summary: Summary) -> Grid:
    shown = labels.varying(curve.key for curve in summary.curves)
    every = ((curve, point) for curve in summary.curves for point in curve.points)
    rows = [
        {
            "curve": labels.label(curve.key, shown),
            f"{summary.worker_noun}s": point.workers,
            **({} if summary.worker_noun == "node" else {"nodes": point.nodes}),
            "throughput": labels.rate(point.samples_per_s, curve.unit),
            "speed-up": labels.speedup(point),
            "efficiency": point.efficiency and f"{point.efficiency:.0%}",
            "verdict": point.verdict or point.status,
            "step": point.step_time_s and duration(point.step_time_s),
            "largest part": point.bottleneck and point.bottleneck.replace("_", " "),
            "start-up": point.setup_s and duration(point.setup_s + (point.warmup_s or 0)),
            "memory": point.peak_memory_bytes and size(point.peak_memory_bytes),
            "repeats": point.repeats,
        }
        for curve, point in islice(every, _MOST_POINTS)
    ]
    return Grid.of(rows, sum(len(curve.points) for curve in summary.curves))


def failures(tables: Tables) -> Grid:
    """One row for each message, with the first trial that gave it."""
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
    every = tables.environment.get("nodes") or []
    rows = [
        {
            "node": node.get("address") or node.get("hostname"),
            "GPUs": ", ".join(f"{node['gpus'].count(kind)} x {kind}" for kind in dict.fromkeys(node.get("gpus") or [])),
            "driver": node.get("gpu_driver"),
            "processor": node.get("cpu"),
            "cores": node.get("cores"),
            "memory": node.get("memory_bytes") and size(node["memory_bytes"]),
            "system": node.get("system"),
            "versions": ", ".join(f"{name} {value}" for name, value in (node.get("versions") or {}).items() if value),
        }
        for node in every[:_MOST_NODES]
    ]
    return Grid.of(rows, len(every))


def peer_to_peer(tables: Tables) -> dict[tuple[str, ...], list[str]]:
    """Each distinct matrix, and the nodes that have it."""
    matrices: dict[tuple[str, ...], list[str]] = {}
    for node in tables.environment.get("nodes") or []:
        if len(matrix := node.get("peer_to_peer") or []) > 1:
            matrices.setdefault(tuple(matrix), []).append(str(node.get("address") or node.get("hostname")))
    return matrices


def links(tables: Tables) -> Grid:
    rows = []
    timed = tables.links.dropna(subset=["message_bytes", "all_reduce_s", "bus_bytes_per_s"])
    for (device, transport, workers, count), own in timed.groupby(["device", "transport", "workers", "nodes"]):
        by_size = own.sort_values("message_bytes")
        smallest, largest = by_size.iloc[0], by_size.iloc[-1]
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
    shown = labels.varying(one.key for one in asked) - {"batch_per_worker"}
    rows = [
        {"curve": labels.label(one.key, shown), **row(one, goal, noun), "reason": one.reason}
        for one in asked[:_MOST_POINTS]
    ]
    return Grid.of(rows, len(asked))
