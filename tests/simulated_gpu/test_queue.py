"""Trials and profiles of scripts whose host runs ahead of the device."""

import textwrap

import pytest

from benchmarks import planted
from orchestrator.node.combine import combine
from orchestrator.profiling.task import ProfileTask
from orchestrator.spec.profile import Schedule
from tests.trials import make_trial

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.slow]

START = """
import io, os, time, torch
import torch.distributed as dist
from torch.utils.data import DataLoader

def busy(seconds):
    torch.cuda._sleep(int(seconds * {cycles_per_s}))

torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), 1e-6)
rows = torch.rand(6, 8).cuda()
"""


@pytest.fixture
def measure(node, gpu, tmp_path):
    def run(source, **settings):
        (tmp_path / "train.py").write_text(START.format(cycles_per_s=gpu.clock_mhz * 1e6) + textwrap.dedent(source))
        node.code_dir = tmp_path
        trial = make_trial(words=("train.py",), device="gpu", batch_per_worker=0, seconds=0.5, timeout_s=90, **settings)
        result = combine(trial, node.run_alone(trial))
        assert result.status == "ok", f"{result.error}\n{result.log}"
        return result

    return run


@pytest.mark.parametrize("case", planted.CASES, ids=lambda case: case.name)
def test_planted_times_are_recovered(node, case):
    """At this length the ranks of a profile confer after every step."""
    figures = planted.figures_of(node, case, step_s=0.4)
    assert [str(figure) for figure in figures if abs(figure.error) > 0.25] == []


@pytest.mark.parametrize("epochs", [1, 99])
def test_a_checkpoint_is_not_charged_for_the_training_that_it_waits_for(measure, epochs):
    source = f"""
        class Disk(io.BytesIO):
            def flush(self):
                time.sleep(0.3)
        for epoch in range({epochs}):
            for _ in DataLoader(range(1000)):
                busy(0.2); model(rows).sum().backward(); optimizer.step()
            torch.save(model.state_dict(), Disk())
    """
    whole_run = measure(source, task=ProfileTask(Schedule(1, 8))).whole_run
    assert whole_run.step_time_s == pytest.approx(0.2, rel=0.25)
    assert whole_run.recurring_s * 1000 == pytest.approx(0.3, rel=0.4)


def test_validation_is_priced_by_the_devices_time(measure):
    source = """
        while True:
            for _ in DataLoader(range(1000)):
                busy(0.2); model(rows).sum().backward(); optimizer.step()
            with torch.no_grad():
                for _ in DataLoader(range(500)):
                    model(rows); busy(0.1)
    """
    whole_run = measure(source, task=ProfileTask(Schedule(1, 8))).whole_run
    assert whole_run.validation_s * 1000 == pytest.approx(500 * 0.1, rel=0.3)


def test_a_short_window_does_not_pay_for_loading_by_hand_that_the_device_hides(measure):
    source = """
        while True:
            time.sleep(0.2); busy(0.25); model(rows).sum().backward(); optimizer.step()
    """
    assert measure(source).measured.step_time_s == pytest.approx(0.25, rel=0.15)


def test_a_constant_batch_does_not_make_the_host_wait(measure):
    source = """
        ones = torch.ones(6, 8).cuda()
        while True:
            busy(0.05); loss = model(ones).sum(); time.sleep(0.04); loss.backward(); optimizer.step()
    """
    assert measure(source).measured.step_time_s == pytest.approx(0.05, rel=0.3)


def test_the_collectives_of_a_backward_pass_are_listed_at_its_line(measure):
    source = """
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("nccl")
        optimizer = torch.optim.SGD(fully_shard(model).parameters(), 1e-6)
        while True:
            loss = model(rows).sum()
            loss.backward()
            optimizer.step()
    """
    sites = measure(source, workers=2, backend="torch-fsdp", task=ProfileTask(Schedule(0.5, 8))).sites
    (reduction,) = [site for site in sites if site.kind == "collective" and "reduce_scatter" in site.operation]
    assert reduction.code.strip() == "loss.backward()"
    assert reduction.calls == pytest.approx(1, rel=0.2)


GRAPHS = """
def passes():
    model(rows).sum().backward(); busy(0.025)
def step():
    passes(); passes(); optimizer.step()
def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph
for _ in range({warm_up}):
    step()
{capture}
for _ in DataLoader(range(300)):
    {replay}
"""


@pytest.mark.parametrize(
    ("warm_up", "capture", "replay"),
    [
        (3, "graph = captured(step)", "graph.replay()"),
        (0, "graph = captured(step)", "graph.replay()"),
        (3, "graph = captured(passes)", "graph.replay(); graph.replay(); optimizer.step()"),
        (3, "one, two = captured(passes), captured(optimizer.step)", "one.replay(); one.replay(); two.replay()"),
        (0, "graph = captured(lambda: (step(), step()))", "graph.replay()"),
        (0, "model = torch.cuda.make_graphed_callables(model, (rows,))", "step()"),
    ],
    ids=["a whole step", "no warm-up", "the passes alone", "two graphs", "two steps", "inside the model"],
)
def test_replays_of_a_graph_count_as_the_training_that_was_captured(measure, warm_up, capture, replay):
    measured = measure(GRAPHS.format(warm_up=warm_up, capture=capture, replay=replay)).measured
    assert measured.samples_per_step == 12
    assert measured.step_time_s == pytest.approx(0.05, rel=0.3)
