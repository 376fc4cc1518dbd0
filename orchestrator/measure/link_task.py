"""The link probe: a bare all-reduce of growing messages, over the transport that training uses."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.backends.session import Session
from orchestrator.measure.peers import Peers
from orchestrator.measure.transport import name_transport
from orchestrator.spec.note import Note
from orchestrator.spec.report import Report, Trained
from orchestrator.spec.result import LinkRow, Result
from orchestrator.trial.reporter import Reporter
from orchestrator.trial.sessions import open_session
from orchestrator.trial.trial import Outcome, Process, Task, Trial

MESSAGE_BYTES = (4, 1 << 16, 1 << 20, 1 << 22, 1 << 24)
GPU_MESSAGE_BYTES = (*MESSAGE_BYTES, 1 << 26, 1 << 28)
LARGE_BYTES = 1 << 22
ENOUGH_S = 0.15  # A message that takes this long shows the bandwidth; larger ones would only cost time.


@dataclass
class _LinkReport(Report):
    all_reduce_s: dict[int, float] = field(default_factory=dict)
    """The median time of an all-reduce, by message size."""


@dataclass(frozen=True)
class LinkResult(Result):
    """A row for each message size, and a warning for each transport that NCCL fell back to."""

    links: list[LinkRow] = field(default_factory=list)
    warnings: tuple[Note, ...] = ()


@dataclass(frozen=True)
class LinkTask(Task[LinkResult]):
    """Measure the link between a trial's workers. The target gives only the backend and its options."""

    result_type = LinkResult

    def new_report(self) -> Report:
        return _LinkReport()

    def run(self, process: Process, reporter: Reporter) -> None:
        report: _LinkReport = reporter.report
        peers = Peers(process)
        session = open_session(process)
        for size in GPU_MESSAGE_BYTES if session.setup.gpu else MESSAGE_BYTES:
            report.all_reduce_s[size] = _all_reduce_s(session, peers, size)
            if report.all_reduce_s[size] > ENOUGH_S:
                break
        report.trained = Trained(transport=session.transport)
        report.status = "ok"
        name_transport(process.trial.resources, peers, report)
        reporter.save()
        peers.gather()

    def combine(self, trial: Trial[Any], ranks: Sequence[Outcome]) -> LinkResult:
        device, workers = trial.resources.device, trial.resources.workers
        report: _LinkReport = ranks[0].report
        sent_share = 2 * (workers - 1) / workers  # of the message, by each rank of a ring
        rows = []
        for size, time_s in report.all_reduce_s.items():
            bus_bytes_per_s = size * sent_share / time_s
            rows.append(
                LinkRow(
                    device, report.trained.transport, workers, ranks[0].process.nodes, size, time_s, bus_bytes_per_s
                )
            )
        warnings = tuple(warning for rank in ranks for warning in rank.report.warnings)
        return LinkResult("ok", links=rows, warnings=warnings)


def _all_reduce_s(session: Session, peers: Peers, size: int) -> float:
    """Return the median time, on the slowest rank, of an all-reduce that all ranks start together."""
    all_reduce = session.all_reduce(size)
    times_s = []
    for _ in range(10 if size < LARGE_BYTES else 4):
        peers.gather()
        began = time.perf_counter()
        all_reduce()
        session.clock.synchronize()
        times_s.append(max(peers.gather(time.perf_counter() - began)))
    return statistics.median(times_s[1:])  # The first call traces and connects.
