"""Gathers what was measured about a point's step, as notes that back up its causes."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from orchestrator.analysis.answers import Curve, CurvePoint
from orchestrator.analysis.curves import texts
from orchestrator.analysis.traffic import sent_bytes, traffic_by_kind
from orchestrator.diagnosis.bare_links import BareLinks
from orchestrator.diagnosis.losses import FLOOR, Losses
from orchestrator.diagnosis.windows import Ladder, low_median
from orchestrator.results.tables import Tables
from orchestrator.spec.note import Note

_IDLE_GPU = 0.05
_SYNC_OTHERWISE = ("torch-fsdp", "tf-central-storage", "tf-parameter-server")
"""Backends whose gradient sync is not an all-reduce."""


class EvidenceTables:
    """The stored facts that evidence cites, beside the diagnostic windows."""

    def __init__(self, tables: Tables) -> None:
        self._transport = texts(tables.trials, "transport")
        self._placement = texts(tables.trials, "placement")
        self._gpu_use = texts(tables.trials, "gpu_utilization")
        self._links = BareLinks(tables.links)

    def about(
        self, curve: Curve, point: CurvePoint, rows: np.ndarray, ladder: Ladder | None, lost: Losses | None
    ) -> tuple[Note, ...]:
        """Return a point's evidence: that of each cause, and then what else is worth knowing. `rows` are its trials."""
        notes: list[Note] = []
        if ladder and lost:
            transport, placement = self._transport[rows[0]], self._placement[rows[0]]
            notes += _LossEvidence(curve, point, ladder, lost, self._links, transport, placement).notes()
        if point.communication_s and "communication" not in point.causes:
            notes.append(Note("evidence.traffic", kinds=traffic_by_kind(point)))
        if point.bottleneck == "input" and "input" not in point.causes:
            notes += _waiting(curve, point)
        notes += _gpu_use(self._gpu_use[rows])
        return tuple(notes)


@dataclass(frozen=True)
class _LossEvidence:
    """The evidence for the losses of one point."""

    curve: Curve
    point: CurvePoint
    ladder: Ladder
    lost: Losses
    links: BareLinks
    transport: str | None
    placement: str | None

    @property
    def step_s(self) -> float:
        return self.point.step_time_s or 0

    def notes(self) -> Iterator[Note]:
        if not self.lost.significant:
            if self.lost.total.value > 2 * FLOOR * self.step_s or self.point.cause is None:
                yield self._unsure()
            return
        for cause in self.lost.significant:
            yield from self._of_cause(cause)
        yield from self._hidden_input()
        if not self.point.assumes:
            yield from self._unseparated()

    def _of_cause(self, cause: str) -> Iterator[Note]:
        loss_s = self.lost.by_cause[cause].value
        if cause == self.lost.significant[0]:
            adds = Note("evidence.adds", loss_s=loss_s, to_s=self.step_s - loss_s)
        else:
            adds = Note("evidence.adds_another", loss_s=loss_s)

        if cause == "communication":
            yield from self._communication(adds, loss_s)
        elif cause == "input":
            yield Note("evidence.input", workers=self.point.workers, adds=adds)
            yield from _waiting(self.curve, self.point)
        elif cause == "contention":
            yield Note("evidence.contention", workers=self.point.workers, adds=adds)
        elif cause == "fewer_threads":
            yield Note("evidence.fewer_threads", adds=adds)
        elif cause == "straggler":
            yield Note("evidence.straggler", adds=adds)
            yield self._straggling_rank(loss_s)
        elif cause == "small_batch":
            solo_s = self.lost.breakdown["compute"]
            yield Note("evidence.small_batch", batch=self.point.batch_per_worker, solo_s=solo_s, loss_s=loss_s)
        else:
            yield from self._unexplained(loss_s)

    def _unexplained(self, loss_s: float) -> Iterator[Note]:
        yield Note("evidence.unexplained", loss_s=loss_s, step_s=self.step_s)
        if self.lost.likeliest != "unexplained":
            yield Note("evidence.likeliest", cause=self.lost.likeliest)

    def _communication(self, adds: Note, loss_s: float) -> Iterator[Note]:
        if self.point.traffic:
            yield Note("evidence.communication", adds=adds, kinds=traffic_by_kind(self.point))
            return
        all_reduces = self.curve.key.get("backend") not in _SYNC_OTHERWISE
        gradient_bytes = self.curve.gradient_bytes
        yield Note("evidence.gradient_sync", all_reduces=all_reduces, gradient_bytes=gradient_bytes, adds=adds)
        if gradient_bytes:
            yield from self._bare_all_reduce(sent_bytes(self.curve.key, gradient_bytes), loss_s)
        if self.transport:
            placement = self.placement if (self.point.nodes or 1) > 1 else None
            yield Note("evidence.transport", transport=self.transport, placement=placement)

    def _bare_all_reduce(self, message_bytes: float, loss_s: float) -> Iterator[Note]:
        """Yield a note that compares gradient sync's `loss_s` with an all-reduce timed alone on a like link, if any."""
        bare = self.links.all_reduce(self.point, self.curve.key.get("device"), self.transport, message_bytes)
        if bare is None:
            return
        yield Note(
            "evidence.bare_all_reduce",
            message_bytes=message_bytes,
            seconds=bare.seconds,
            bytes_per_s=bare.bus_bytes_per_s,
            between_nodes=(self.point.nodes or 1) > 1,
            other_transport=None if bare.transport == self.transport else bare.transport,
            minor=bare.seconds < loss_s / 2,
        )

    def _straggling_rank(self, loss_s: float) -> Note:
        """Return a note that names the slowest rank, or says that no one rank is always the slowest."""
        late_rank = self.lost.late_rank
        by_compute = late_rank is None and "apart_replay" in self.ladder.windows
        window = "apart_replay" if by_compute else "apart"
        rank_s = self.ladder.by_rank(window).mean(axis=0)
        median_s = float(low_median(rank_s))
        index = int(rank_s.argmax()) if late_rank is None else late_rank
        if late_rank is None and rank_s[index] - median_s < loss_s / 2:
            return Note("evidence.straggler_varies")
        times = self.ladder.windows[window][0]
        return Note(
            "evidence.straggler_rank",
            rank=int(times.ranks[index]),
            node=times.nodes[index],
            step_s=float(rank_s[index]),
            median_s=median_s,
            late_batches=late_rank is not None,
        )

    def _hidden_input(self) -> Iterator[Note]:
        """Yield a note if much data loading overlaps gradient sync, so that faster sync alone would gain less."""
        ladder = self.ladder
        input_s = ladder.input_by_rank()
        if "communication" not in self.lost.significant or input_s is None or "replay" not in ladder.windows:
            return
        shown_s = float((ladder.rungs["train"] - ladder.rungs["replay"]).mean())
        hidden_s = float(input_s.mean(axis=0).max()) - max(shown_s, 0)
        if hidden_s > max(2 * FLOOR * self.step_s, self.lost.by_cause["communication"].value / 4):
            no_sync_s = float(ladder.by_rank("apart", "slowest_s").mean())
            yield Note("evidence.hidden_input", hidden_s=hidden_s, no_sync_s=no_sync_s)

    def _unseparated(self) -> Iterator[Note]:
        """Yield a note for each cause that could not be measured apart, because its diagnostic window did not run."""
        rungs = self.lost.rungs
        if "replay" not in rungs:
            yield Note("evidence.input_not_separated")
        elif self.ladder.windows.keys().isdisjoint({"replay", "apart_replay"}):
            yield Note("evidence.input_is_wait")
        if "median" not in rungs:
            yield Note("evidence.sync_not_separated")
        elif "slowest" not in rungs:
            yield Note("evidence.straggler_not_separated")
        if "solo" not in rungs and self.curve.scaling == "strong":
            yield Note("evidence.small_batch_not_separated")

    def _unsure(self) -> Note:
        """Return a note that time seems lost, and to which cause most, though the repeats cannot establish it."""
        total = self.lost.total
        cause, largest = max(self.lost.by_cause.items(), key=lambda item: item[1].value)
        # Where other parts read as gains, the largest exceeds the whole.
        cause_s = largest.value if largest.value <= total.value else None
        return Note("evidence.unsure", total_s=total.value, cause=cause, cause_s=cause_s, one_repeat=total.low is None)


def _waiting(curve: Curve, point: CurvePoint) -> Iterator[Note]:
    """Yield a note on how long a worker waits for data, and another if data loading costs much more than that wait."""
    wait_s, step_s = point.data_wait_s, point.step_time_s
    if wait_s is None or not step_s:
        return
    baseline = curve.baseline
    against = None
    if baseline and baseline.workers != point.workers and baseline.data_wait_s is not None:
        against = Note("evidence.baseline_wait", wait_s=baseline.data_wait_s, workers=baseline.workers)
    yield Note("evidence.data_wait", wait_s=wait_s, step_s=step_s, against=against)

    rest_s = (point.step_breakdown_s or {}).get("input", 0) - wait_s
    if rest_s > 2 * FLOOR * step_s:
        yield Note("evidence.input_beyond_wait", seconds=rest_s, on_gpu=curve.key.get("device") == "gpu")


def mean_gpu_use(cells: Iterable[str | None]) -> np.ndarray:
    """Return each GPU's mean use, from a point's `gpu_utilization` cells. It is empty where they cannot be read."""
    try:
        use = np.array([json.loads(cell) for cell in cells if cell], dtype=float)
    except (ValueError, TypeError):
        return np.empty(0)
    if use.ndim != 2 or not use.size or np.isnan(use).any():
        return np.empty(0)
    return np.asarray(use.mean(axis=0))


def _gpu_use(cells: np.ndarray) -> Iterator[Note]:
    use = mean_gpu_use(cells)
    if use.size:
        idle = np.flatnonzero(use < min(_IDLE_GPU, use.max() / 3))
        yield Note("evidence.gpu_use", use=tuple(use.tolist()), idle=tuple(idle.tolist()))
