"""What was measured about a point's step, in plain words and figures."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.curves import numbers, texts
from orchestrator.analysis.words import bit_rate, counted, duration, size
from orchestrator.diagnosis import traffic
from orchestrator.diagnosis.losses import FLOOR, Losses
from orchestrator.diagnosis.windows import Ladder, low_median
from orchestrator.results.tables import Tables

_IDLE_GPU = 0.05
_SYNC_OTHERWISE = ("torch-fsdp", "tf-central-storage", "tf-parameter-server")
"""Backends whose gradient sync is not an all-reduce."""


class Evidence:
    def __init__(self, tables: Tables) -> None:
        self._trials = {name: texts(tables.trials, name) for name in ("transport", "placement", "gpu_utilization")}
        links = tables.links
        columns = (numbers(links, name).tolist() for name in ("workers", "nodes", "message_bytes", "all_reduce_s"))
        rows = zip(texts(links, "device"), texts(links, "transport"), *columns, strict=True)
        self._links = [row for row in rows if all(x > 0 for x in row[2:])]

    def about(
        self, curve: Curve, point: CurvePoint, rows: np.ndarray, ladder: Ladder | None, lost: Losses | None
    ) -> tuple[str, ...]:
        said: list[str] = []
        if ladder and lost:
            for cause in lost.named:
                said += self._cause(cause, curve, point, rows, ladder, lost)
            if lost.named:
                said += [
                    *_overlap(point, ladder, lost),
                    *(() if point.assumes else _unseparated(curve, ladder, lost.rungs)),
                ]
            elif lost.total.value > 2 * FLOOR * (point.step_time_s or 0) or point.cause is None:
                said.append(_unsure(lost))
        if point.communication_s and "communication" not in point.causes:
            said.append(f"Its communication is {', '.join(traffic.kinds(point))}.")
        if point.bottleneck == "input" and "input" not in point.causes:
            said += _waiting(curve, point)
        return (*said, *_gpu_use(self._trials["gpu_utilization"][rows]))

    def _cause(
        self, cause: str, curve: Curve, point: CurvePoint, rows: np.ndarray, ladder: Ladder, lost: Losses
    ) -> Iterator[str]:
        step_s, workers = point.step_time_s or 0, counted(point.workers, "worker")
        loss_s = lost.by_cause[cause].value
        adds = f"adds {duration(loss_s)} to a {duration(step_s - loss_s)} step"
        if cause != lost.named[0]:
            adds = f"adds another {duration(loss_s)}"
        if cause == "communication" and point.traffic:
            yield f"Communication {adds}. In all it is {', '.join(traffic.kinds(point))}."
        elif cause == "communication":
            gradients = f"{size(curve.gradient_bytes)} of gradients" if curve.gradient_bytes else "gradients"
            syncing = "Syncing" if curve.key.get("backend") in _SYNC_OTHERWISE else "All-reducing"
            yield f"{syncing} {gradients} {adds}."
            yield from self._link(curve, point, loss_s, self._trials["transport"][rows[0]])
            if transport := self._trials["transport"][rows[0]]:
                placement = self._trials["placement"][rows[0]] if (point.nodes or 1) > 1 else None
                yield f"The transport is {transport}" + (f", between {placement}." if placement else ".")
        elif cause == "input":
            yield f"Loading data for {workers} at once {adds}."
            yield from _waiting(curve, point)
        elif cause == "contention":
            yield f"Running {workers} side by side, with no sync or data loading, {adds}: they share something."
        elif cause == "straggler":
            yield f"Waiting for a straggler {adds}."
            yield _straggler(ladder, lost, loss_s)
        elif cause == "small_batch":
            solo_s, batch = lost.breakdown["compute"], point.batch_per_worker
            yield (
                f"A worker's share of the batch{f', {batch:,},' if batch else ''} takes {duration(solo_s)} on its own, "
                f"where perfect scaling needs {duration(solo_s - loss_s)}: part of a step's cost does not shrink."
            )
        else:
            yield f"A loss of {duration(loss_s)} in a {duration(step_s)} step could not be placed."
            if lost.likeliest != cause:
                yield f"The likeliest cause is {lost.likeliest}, but the repeats vary too much to be sure of it."

    def _link(self, curve: Curve, point: CurvePoint, loss_s: float, own: str | None) -> Iterator[str]:
        """Gradient sync against a bare all-reduce over the same kind of link, by its `own` transport if timed."""
        several = (point.nodes or 1) > 1
        by_transport: dict[str, list[tuple[float, float, float]]] = {}
        for device, transport, workers, nodes, size_bytes, seconds in self._links:
            if workers > 1 and (nodes > 1) == several and device == curve.key.get("device", device):
                by_transport.setdefault(transport, []).append((workers, size_bytes, seconds))
        if not by_transport or not curve.gradient_bytes:
            return
        transport = own if own in by_transport else next(iter(by_transport))
        links, other = by_transport[transport], f", over {transport}" if transport not in (own, None) else ""
        sent = sent_bytes(curve.key, curve.gradient_bytes)
        nearest = min((workers for workers, _, _ in links), key=lambda workers: abs(math.log(workers / point.workers)))
        sizes, times = np.array(sorted(link[1:] for link in links if link[0] == nearest)).T
        bare_s = float(np.interp(sent, sizes, times)) * max(1, sent / sizes[-1])
        bare_s *= (1 - 1 / point.workers) / (1 - 1 / nearest)
        rate = sizes[-1] * 2 * (1 - 1 / nearest) / times[-1]
        yield (
            f"A bare all-reduce of {size(sent)} takes about {duration(bare_s)} on the link measured "
            f"{'between nodes' if several else 'inside a node'} ({bit_rate(rate)}{other})"
            + (", so the link's speed is not the main cost." if bare_s < loss_s / 2 else ".")
        )


def _waiting(curve: Curve, point: CurvePoint) -> Iterator[str]:
    if point.data_wait_s is None or not point.step_time_s:
        return
    baseline = curve.baseline
    against = ""
    if baseline and baseline.workers != point.workers and baseline.data_wait_s is not None:
        against = f", against {duration(baseline.data_wait_s)} with {counted(baseline.workers, 'worker')}"
    yield f"A worker waits {duration(point.data_wait_s)} for data in each {duration(point.step_time_s)} step{against}."
    rest_s = (point.step_breakdown_s or {}).get("input", 0) - point.data_wait_s
    if rest_s > 2 * FLOOR * point.step_time_s:
        where = (
            "copying batches to the GPU"
            if curve.key.get("device") == "gpu"
            else "data loading that slows the step itself"
        )
        yield f"The other {duration(rest_s)} of data loading is not spent waiting: it is most likely {where}."


def _straggler(ladder: Ladder, lost: Losses, loss_s: float) -> str:
    window = "apart" if lost.late_rank is not None or "apart_replay" not in ladder.windows else "apart_replay"
    steps = ladder.by_rank(window).mean(axis=0)
    index = int(steps.argmax()) if lost.late_rank is None else lost.late_rank
    if steps[index] - low_median(steps) < loss_s / 2 and lost.late_rank is None:
        return "No one rank is always the straggler: steps vary in length, and each waits for the longest."
    first = ladder.windows[window][0]
    return (
        f"Rank {first.ranks[index]}{f' on {first.nodes[index]}' if first.nodes[index] else ''} takes "
        f"{duration(steps[index])} a step on its own, against {duration(float(low_median(steps)))} for the median rank"
        + ("." if lost.late_rank is None else ": its batches alone are slow.")
    )


def _overlap(point: CurvePoint, ladder: Ladder, lost: Losses) -> Iterator[str]:
    input_s = ladder.input_by_rank()
    if "communication" not in lost.named or input_s is None or "replay" not in ladder.windows:
        return
    shown_s = float((ladder.rungs["train"] - ladder.rungs["replay"]).mean())
    hidden_s = float(input_s.mean(axis=0).max()) - max(shown_s, 0)
    if hidden_s > max(2 * FLOOR * (point.step_time_s or 0), lost.by_cause["communication"].value / 4):
        yield (
            f"{duration(hidden_s)} of data loading hides behind gradient sync: with no sync at all a step still takes "
            f"{duration(float(ladder.by_rank('apart', 'slowest_s').mean()))}, so mending one alone gains less."
        )


def _unseparated(curve: Curve, ladder: Ladder, rungs: tuple[str, ...]) -> Iterator[str]:
    if "replay" not in rungs:
        yield "Batches could not be replayed, nor the wait for them timed, so data loading was not separated."
    elif "replay" not in ladder.windows and "apart_replay" not in ladder.windows:
        yield "Batches could not be replayed, so data loading is the time spent waiting for them."
    if "median" not in rungs:
        yield "Gradient sync could not be turned off here, so communication includes any contention and stragglers."
    elif "slowest" not in rungs:
        yield "The workers could not be timed one by one, so contention includes any straggler."
    if "solo" not in rungs and curve.scaling == "strong":
        yield "One worker could not be timed alone at this batch, so the cost of a smaller batch was not separated."


def _unsure(lost: Losses) -> str:
    name, largest = max(lost.by_cause.items(), key=lambda item: item[1].value)
    why = "one repeat gives no interval" if lost.total.low is None else "the repeats vary too much to be sure of it"
    # Where other parts read as gains, the largest exceeds the whole.
    part = f" ({duration(largest.value)})" if largest.value <= lost.total.value else ""
    return (
        f"About {duration(lost.total.value)} a step seems lost, most of all to {name}{part}, "
        f"but {why}. More repeats would tell."
    )


def sent_bytes(settings: Mapping[str, Any], gradient_bytes: float) -> float:
    return gradient_bytes / (2 if settings.get("options.compression") in ("fp16", "bf16") else 1)


def mean_gpu_use(cells: Iterable[str | None]) -> np.ndarray:
    """Of each GPU, from a point's `gpu_utilization` cells. Empty where they cannot be read."""
    try:
        use = np.array([json.loads(cell) for cell in cells if cell], dtype=float)
    except (ValueError, TypeError):
        return np.empty(0)
    return use.mean(axis=0) if use.ndim == 2 and use.size and not np.isnan(use).any() else np.empty(0)


def _gpu_use(cells: np.ndarray) -> Iterator[str]:
    if not (means := mean_gpu_use(cells)).size:
        return
    shown = ", ".join(f"{mean:.0%}" for mean in means) if len(means) <= 8 else f"{means.min():.0%} to {means.max():.0%}"
    idle = [str(index) for index, mean in enumerate(means) if mean < min(_IDLE_GPU, means.max() / 3)]
    ending = f": GPU{'s' if idle[1:] else ''} {', '.join(idle)} sat idle." if idle else "."
    yield f"Kernels, waits in NCCL among them, ran {shown} of the time{ending}"
