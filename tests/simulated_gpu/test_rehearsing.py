"""A rehearsal's collectives, on streams."""

import contextlib
import re

import pytest

from orchestrator.rehearsal.executor import RehearsingExecutor
from orchestrator.spec.link import Link, Rehearsal
from orchestrator.spec.placement import Placement, Share
from tests.trials import make_trial

pytestmark = pytest.mark.simulated_gpu

FREE = Link("free", 1e15, 0)
SCRIPT = """
import torch, torch.distributed as dist

def report(name, collective):
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)  # half a second
    queued = torch.cuda.current_stream().record_event()
    collective()
    print("HELD" if queued.query() else "FREE", name)

dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
on_host, ones = dist.new_group(backend="gloo"), torch.ones(1, device="cuda")
half = dist.split_group(split_ranks=[[0, 1], [2, 3]])
report("barrier", dist.barrier)
report("split", lambda: dist.barrier(half))
report("objects", lambda: dist.all_gather_object([None] * 4, "me"))
report("gloo", lambda: dist.barrier(on_host))
report("async", lambda: dist.barrier(async_op=True))
report("tensor", lambda: dist.all_reduce(ones))

model = torch.compile(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda()), backend="eager")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.ones(3, 2, device="cuda")).sum().backward()
    optimizer.step()
    dist.barrier()
"""


@pytest.mark.slow
def test_the_host_is_held_where_nccl_would_hold_it(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with contextlib.closing(RehearsingExecutor(1, 4, True, None)) as executor:
        trial = make_trial(
            words=("train.py",),
            folder=str(tmp_path),
            batch_per_worker=0,
            seconds=0.05,
            device="gpu",
            workers=4,
            placement=Placement((Share(executor.nodes()[0], 4),)),
            rehearsal=Rehearsal(FREE, FREE),
        )
        executor.prepare([trial], [], 0)
        outcome = executor.run(trial)
    assert re.findall(r"HELD (\w+)", outcome.log) == ["barrier", "split", "objects"], outcome.error
    assert outcome.status == "ok", outcome.error


def test_a_collective_keeps_its_time_when_the_clock_falls(monkeypatch):
    import torch

    from orchestrator.rehearsal import wire

    link, result = wire.Wire(), [torch.ones(1, device="cuda")]

    def carry_s():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(10**8)  # All that follows is queued before it runs, so the host's delays do not count.
        start.record()
        link.carry(0.05, result).wait()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    carry_s()
    monkeypatch.setattr(wire, "spin", lambda cycles: torch.cuda._sleep(2 * cycles))
    latest = [carry_s() for _ in range(9)][-3:]
    assert min(latest) == pytest.approx(0.05, rel=0.1)


def test_a_collective_can_be_captured_in_a_graph():
    import torch

    from orchestrator.rehearsal.wire import Wire

    link, result = Wire(), [torch.ones(1, device="cuda")]
    link.carry(0.01, result).wait()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        link.carry(0.01, result).wait()
    graph.replay()
    torch.cuda.synchronize()
