"""The link probe: a bare all-reduce of growing messages, over the transport that training uses."""

import statistics
import time

from orchestrator.measure.job import session_class, setup_of
from orchestrator.measure.meter import name_transport
from orchestrator.measure.peers import Peers
from orchestrator.node.child import Reporter
from orchestrator.spec.report import Trained
from orchestrator.trial.trial import Process

MESSAGE_BYTES = (4, 1 << 16, 1 << 20, 1 << 22, 1 << 24)
GPU_MESSAGE_BYTES = (*MESSAGE_BYTES, 1 << 26, 1 << 28)
ENOUGH_S = 0.15  # A message that takes this long shows the bandwidth; larger ones would only cost time.


def run(process: Process, reporter: Reporter) -> None:
    peers = Peers(process)
    session = session_class(process)(setup_of(process))
    for size in GPU_MESSAGE_BYTES if session.setup.gpu else MESSAGE_BYTES:
        all_reduce = session.all_reduce(size)
        times = []
        for _ in range(10 if size < 1 << 22 else 4):
            peers.gather()
            began = time.perf_counter()
            all_reduce()
            session.clock.synchronize()
            times.append(max(peers.gather(time.perf_counter() - began)))
        reporter.report.all_reduce_s[size] = statistics.median(times[1:])  # The first call traces and connects.
        if reporter.report.all_reduce_s[size] > ENOUGH_S:
            break
    reporter.report.trained, reporter.report.status = Trained(transport=session.transport), "ok"
    name_transport(process.trial, peers, reporter.report)
    reporter.save()
    peers.gather()
