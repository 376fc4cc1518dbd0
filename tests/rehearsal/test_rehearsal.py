"""Rank 0 alone takes the time that arithmetic gives, and holds the memory that a real rank does."""

import contextlib
import json
import subprocess
from dataclasses import replace

import pytest

import orchestrator
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.rehearsal.executor import RehearsingExecutor
from orchestrator.spec.link import Link, Rehearsal
from orchestrator.spec.placement import Placement, Share
from tests.large import config, layout
from tests.notes import codes
from tests.ray_head import COMMAND, KNOWN
from tests.trials import make_trial

MB = 10**6
SLOW, FREE = Link("slow", 10 * MB, 0), Link("free", 1e15, 0)
JOB = {"workload": "large_jobs.py:sleeping", "params": {"step_ms": 0, "depth": 4}, "folder": str(KNOWN), "seconds": 0.1}
WEIGHTS = 4 * 4 * (4 * 256**2 + 3 * 256)  # bytes
PRELUDE = """
import torch, torch.distributed as dist
dist.init_process_group("nccl", init_method="tcp://127.0.0.1:1")
size, model = dist.get_world_size(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
"""
TRAINS = """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.ones(3, 2)).sum().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def rehearse():
    with contextlib.closing(RehearsingExecutor(1, 1, False, None)) as executor:

        def run(workers, per_node=1, links=(SLOW, FREE), **settings):
            shares = (Share(executor.nodes()[0], per_node),) * (workers // per_node)
            trial = make_trial(
                workers=workers, placement=Placement(shares), rehearsal=Rehearsal(*links), timeout_s=90, **settings
            )
            executor.prepare([trial], [], 0)
            return executor.run(trial)

        yield run


def script(folder, text):
    (folder / "train.py").write_text(text)
    return {"words": ("train.py",), "folder": str(folder), "batch_per_worker": 0, "seconds": 0.05}


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ({"workers": 2}, WEIGHTS),
        ({"workers": 1024}, 2 * WEIGHTS * 1023 / 1024),
        # Two gathers, and gloo's reduce-scatter, which is an all-reduce.
        ({"workers": 4, "backend": "torch-fsdp"}, 4 * WEIGHTS * 3 / 4),
        # Only each worker's half of the gradients leaves the node, but both halves share its wire.
        ({"workers": 4, "per_node": 2, "backend": "torch-fsdp", "options": {"shard_size": 2}}, WEIGHTS),
        # A fast network does not spare the gradients the slow link inside each node.
        ({"workers": 4, "per_node": 2, "links": (FREE, SLOW)}, WEIGHTS),
        # An all-reduce of the batch in each pass of each block, but for the first block's backward pass.
        (
            {"workers": 2, "per_node": 2, "tensor_parallel": 2, "links": (FREE, SLOW), "batch_per_worker": 400},
            7 * 400 * 1024,
        ),
    ],
    ids=["ddp", "1024 workers", "fsdp", "hybrid", "slow inside", "tensor"],
)
def test_a_step_takes_as_long_as_its_bytes_do(rehearse, settings, sent):
    outcome = rehearse(**JOB | settings)
    assert outcome.status == "ok", f"{outcome.error}\n{outcome.log}"
    measured, wire_s = outcome.measured, sent / SLOW.bytes_per_s
    assert 0.98 * wire_s < measured.step_time_s < wire_s + 0.3
    assert measured.link_error * measured.step_time_s == pytest.approx(SLOW.error * wire_s, rel=0.02)
    assert measured.samples_per_step == settings.get("batch_per_worker", 32) * measured.replicas
    assert measured.replicas == settings["workers"] // settings.get("tensor_parallel", 1)


def test_small_buckets_travel_during_the_backward_pass(rehearse):
    job = JOB | {"params": {"step_ms": 900, "depth": 4}, "workers": 2}
    one, many = (rehearse(**job, options={"bucket_mb": size}).measured.step_time_s for size in (100, 0.4))
    assert one > 0.9 + 0.41 and many < one - 0.15


def test_rank_0_holds_what_it_would_in_a_real_run(rehearse, bench, tmp_path):
    job = {"workload": config(tmp_path), "params": {"seq_len": 32}, "steps": 2, "large": True} | layout("fsdp-tp2")
    real = bench.measured(**job).peak_memory_bytes
    assert rehearse(per_node=2, **job).measured.peak_memory_bytes == pytest.approx(real, rel=0.02)


def test_a_script_gets_plausible_values_from_any_group_and_backend(rehearse, tmp_path):
    checks = """
ones, names = torch.ones(4), [None] * size
dist.all_reduce(ones)
dist.all_gather_object(names, "me")
dist.all_reduce(ones, dist.ReduceOp.MAX, dist.new_group([0, 5], backend="gloo"))
dist.broadcast_object_list(names)
dist.monitored_barrier()
dist.reduce(ones, 0)
print("SAW", size, ones.tolist(), names == ["me"] * size)
"""
    outcome = rehearse(8, **script(tmp_path, PRELUDE + checks + TRAINS))
    assert "SAW 8 [64.0, 64.0, 64.0, 64.0] True" in outcome.log, outcome.error
    assert outcome.measured.samples_per_step == 24


LOADS = """
from torch.utils.data import DataLoader, DistributedSampler
data, optimizer = torch.rand(4000, 2), torch.optim.SGD(model.parameters(), 0.1)
{}
while True:
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("loader", "distinct_share"),
    [
        ("loader = DataLoader(data, 4)", 1 / 8),
        ("torch.manual_seed(0); loader = DataLoader(data, 4, shuffle=True)", 1 / 8),
        ("loader = DataLoader(data, 4, shuffle=True)", 1),
        ("offset = dist.get_rank(); torch.manual_seed(7 + offset); loader = DataLoader(data, 4, shuffle=True)", 1),
        ("mine = data[dist.get_rank() :: size]; loader = DataLoader(mine, 4)", 1),
        ("loader = DataLoader(data, 4, sampler=DistributedSampler(data))", 1),
    ],
    ids=["in order", "one seed", "no seed", "a seed each", "sliced", "distributed"],
)
def test_rank_0_sees_whether_the_others_would_read_its_samples(rehearse, tmp_path, loader, distinct_share):
    outcome = rehearse(8, links=(FREE, FREE), **script(tmp_path, PRELUDE + LOADS.format(loader)))
    assert outcome.measured.distinct_share == distinct_share


def rehearsed_points(folder, source, **keys):
    (folder / "train.py").write_text(PRELUDE.replace("nccl", "gloo") + source)
    sweep = {"script": "torchrun train.py", "base_dir": folder, "seconds": 0.5, "watch": 2, "repeats": 2} | keys
    return orchestrator.rehearse(sweep, link="100Gbit", output=folder / "out").summary().curves[0].points


SLEEPS = LOADS.replace("optimizer.step()", "optimizer.step(); __import__('time').sleep(0.1)")


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "speedup"), [("4000", 1), ("4000 // size", 4)], ids=["whole", "shared out"])
def test_workers_gain_nothing_from_an_epoch_that_gets_no_shorter(tmp_path, rows, speedup):
    points = rehearsed_points(tmp_path, SLEEPS.format(f"loader = DataLoader(data[: {rows}], 4)"), workers=[1, 4])
    assert [point.speedup for point in points] == pytest.approx([1, speedup], rel=0.3)


@pytest.mark.slow
def test_ranks_whose_steps_vary_wait_for_a_straggler(tmp_path):
    source = SLEEPS.format("import random; loader = DataLoader(data, 4, sampler=DistributedSampler(data))")
    source = source.replace("sleep(0.1)", "sleep(random.choice([0.02, 0.14]))")
    _, many = rehearsed_points(tmp_path, source, workers=[1, 16], seconds=4, repeats=3)
    assert many.speedup == pytest.approx(16 * 0.08 / 0.14, rel=0.25) and many.cause == "straggler"


@pytest.mark.slow
def test_a_job_whose_validation_is_too_large_does_not_fit(tmp_path):
    source = SLEEPS.format("loader = DataLoader(data, 4)")
    source += "    with torch.no_grad():\n        model.module(torch.ones(100_000_000, 2))\n"
    [point] = rehearsed_points(tmp_path, source, workers=2, memory_per_worker="1GB")
    assert point.fits is False and "not the whole run" in str(point.error)


def test_a_group_is_split_by_the_ranks_of_its_parent(rehearse, tmp_path):
    checks = """
evens = dist.split_group(split_ranks=[[1, 3, 5, 7], [0, 2, 4, 6]])
pair, ones = dist.split_group(evens, [[0, 2], [1, 3]]), torch.ones(1)
dist.all_reduce(ones, group=pair)
print("SAW", dist.get_process_group_ranks(pair), ones.item(), dist.split_group(split_ranks=[[1, 2]]))
"""
    outcome = rehearse(8, **script(tmp_path, PRELUDE + checks + TRAINS))
    assert "SAW [0, 4] 2.0 None" in outcome.log, outcome.error


def test_a_script_may_compile_its_ddp_model(rehearse, tmp_path):
    outcome = rehearse(2, **script(tmp_path, PRELUDE + 'model = torch.compile(model, backend="eager")' + TRAINS))
    assert outcome.status == "ok", outcome.error


def test_a_single_process_script_is_rehearsed_as_copies(rehearse, tmp_path):
    outcome = rehearse(2, **script(tmp_path, "import torch\nmodel = torch.nn.Linear(2, 250_000)" + TRAINS))
    assert 0.29 < outcome.measured.step_time_s < 0.6 and "probe.estimates_ddp" in codes(outcome.measured.notes)


@pytest.mark.parametrize(
    "line", ["dist.recv(torch.ones(1), 1)", "dist.all_to_all_single(torch.ones(2), torch.ones(2))"], ids=["recv", "all"]
)
def test_what_needs_the_other_ranks_is_refused_even_if_the_script_catches_it(rehearse, tmp_path, line):
    with pytest.raises(OrchestratorError, match=r"cannot be rehearsed.*`predict`"):
        rehearse(2, **script(tmp_path, f"{PRELUDE}try:\n    {line}\nexcept BaseException:\n    pass{TRAINS}"))


def test_tensorflow_is_refused_before_anything_runs(tmp_path):
    with pytest.raises(InputError, match=r"TensorFlow cannot be rehearsed.*`predict`"):
        orchestrator.rehearse({"workload": "mlp", "backend": "tf-multiworker"}, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_command_marks_its_figures_and_finds_the_link_that_pays(tmp_path):
    sweep = {"workload": f"{KNOWN}/large_jobs.py:sleeping", "params": {"step_ms": 200, "depth": 1}, "explain": False}
    (tmp_path / "s.yaml").write_text(json.dumps(sweep | {"workers": [1, 8], "repeats": 2, "seconds": 0.1}))
    command = [*COMMAND, "rehearse", "s.yaml", "--link", "50Mbit,5Gbit", "--json", "--output", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    points = {curve["key"]["link"]: curve["points"][1] for curve in found["curves"]}
    slow = points["50Mbit"]
    assert (slow["basis"], slow["fits"], slow["nodes"], slow["peak_memory_bytes"] > 0) == ("rehearsed", True, 8, True)
    assert "this CPU's" in slow["assumes"][0] and "50Mbit" in slow["assumes"][1]
    assert slow["speedup"] == pytest.approx(8 * 0.2 / (0.2 + 0.313), rel=0.2)
    assert slow["speedup_high"] / slow["speedup"] > 1.05  # the link model's own error
    # 1.84 MB must cross in 86 ms, for the step to be 70% efficient.
    assert (found["break_even"][0]["axis"], found["break_even"][0]["value"]) == ("link", pytest.approx(182e6, rel=0.4))
    assert set(orchestrator.load(tmp_path / "out").trials["basis"]) == {"rehearsed"}
    assert "rehearsed, over 50Mbit" in (tmp_path / "out/report.html").read_text()


def test_an_imagined_worker_keeps_a_workers_share_of_the_machine():
    with contextlib.closing(RehearsingExecutor(3, 8, False, None)) as executor:
        first, *others = executor.nodes()
    assert [replace(node, id=first.id, imagined=False) for node in others] == [first] * 2 and first.cpus == 8
