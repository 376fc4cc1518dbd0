"""Real jobs are surveyed, changed from outside and as a patch, and compared on seeded runs."""

import contextlib
import inspect
import re
import shutil
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from orchestrator.executors.local import LocalExecutor
from orchestrator.report.wording import word
from orchestrator.results.folder import Folder
from orchestrator.results.store import read_tables
from orchestrator.runner.dispatcher import Dispatcher
from orchestrator.runner.loop import opened
from orchestrator.sweep.reading import read_sweep
from orchestrator.tuning.bench import Bench
from orchestrator.tuning.point import first_point
from orchestrator.tuning.records import TuneRecords
from orchestrator.tuning.seeded import PASSED
from orchestrator.tuning.space import Space
from orchestrator.tuning.survey import diagnose
from tests.fake_executor import Listener
from tests.ray_head import KNOWN

SCRIPTS = Path(__file__).parents[1] / "probe/scripts"
NEW = "forward_sync_buffers" in inspect.signature(torch.nn.parallel.DistributedDataParallel).parameters
DDP = """
import torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

class Data(torch.utils.data.Dataset):
    epoch = 0
    def __len__(self): return 96
    def __getitem__(self, i):
        return torch.full((1, 4, 4), i / 96) + torch.randn(1, 4, 4) + {drift} * self.epoch * torch.eye(4)

dist.init_process_group("gloo")
torch.set_num_threads(2)
net = nn.Sequential(nn.Conv2d(1, 2, 3), {layer}, nn.Dropout(), nn.Flatten(), nn.Linear(8, 1))
net.register_buffer("mask", torch.ones(3))
net[0].spare = {spare}
model = DDP(net, find_unused_parameters={searches})
loader = DataLoader(Data(), 4, shuffle=True, num_workers={workers})
opt = torch.optim.AdamW(model.parameters())
for epoch in range(10_000):
    {each_epoch}
    for i, x in enumerate(loader):
        model(x).float().pow(2).mean().backward()
        {between}
        if i % 2 == 1:
            opt.step()
            opt.zero_grad()
        if epoch == i == 0:
            print("SEEN", loader.num_workers, loader.persistent_workers, loader.prefetch_factor,
                  torch.get_num_threads(), model.require_backward_grad_sync, model.find_unused_parameters,
                  model.broadcast_buffers, model.gradient_as_bucket_view, model.bucket_bytes_cap >> 20,
                  opt.defaults["fused"])
"""
SAFE = {
    "drift": 0,
    "layer": "nn.Tanh()",
    "spare": None,
    "workers": 0,
    "between": "pass",
    "each_epoch": "pass",
    "searches": False,
}


@pytest.fixture
def surveyed(node, tmp_path):
    """The bench of a job, with its space."""
    executor = LocalExecutor()
    executor._node.close()
    executor._node = node

    def run(source=None, allow=(), **keys):
        if source:
            (tmp_path / "train.py").write_text(textwrap.dedent(source))
        keys = ({} if "workload" in keys else {"script": "train.py"}) | {"workers": 2, "cpus_per_worker": 1} | keys
        sweep = read_sweep(keys | {"base_dir": tmp_path, "watch": 0.1, "seconds": 0.1})
        dispatcher = Dispatcher(sweep, executor, Listener())
        dispatcher.use_for([point := first_point(sweep, dispatcher)])
        store = held.enter_context(
            opened(sweep, Folder(tmp_path / "out"), dispatcher, [point], Listener(), False, held, word, True)
        )
        records = TuneRecords(sweep, store, Listener())
        diagnosis = replace(diagnose(sweep, point, dispatcher, records, Listener(), 3), step_time_s=0.001)
        space = Space.of_sweep(sweep, point, diagnosis, allow)
        return Bench(sweep, space, diagnosis.schedule, records, dispatcher, Listener())

    with contextlib.ExitStack() as held:
        yield run


def offered(bench, *left_out):
    """The remedies, without the resets of the job's own settings."""
    remedies = [each for each in bench.space.dimensions if not bench.space.setting(each.name)]
    return {each.name: each.values[0] for each in remedies if each.name not in left_out}


def added(bench, candidate):
    lines = bench.patch(candidate).diff.decode().splitlines()
    return "\n".join(line[1:].strip() for line in lines if line.startswith("+") and not line.startswith("+++"))


def test_every_change_takes_effect_and_keeps_the_results_and_only_the_proved_are_written(surveyed, tmp_path):
    bench = surveyed(DDP.format(**SAFE))
    every = offered(bench, "static_graph", "gc_freeze", "gc_threshold") | {"num_threads": 1}
    assert bench.compare_seeded(every) == PASSED
    seen = [
        line
        for log in (tmp_path / "out/logs").glob("*seeded*")
        for line in {*log.read_text().splitlines()}
        if "SEEN" in line
    ]
    assert sorted(seen) == [
        "SEEN 0 False None 2 True False True False 25 None",
        "SEEN 2 True 8 1 False False False True 100 True",
    ]
    # The script looks at DDP's switch for the sync, so `no_sync` is not proved.
    left = [edit.keyword or edit.kind for edit in bench.patch(every).left]
    assert left == ["accumulation", "forward_sync_buffers" if NEW else "broadcast_buffers"]
    assert (tmp_path / "train.py").read_text() == DDP.format(**SAFE)


@pytest.mark.slow
def test_what_the_evidence_or_a_seeded_run_speaks_against_is_refused(surveyed):
    traps = {"drift": 1, "layer": "nn.BatchNorm2d(2)", "spare": "nn.Linear(1, 1)", "workers": 1, "searches": True}
    traps |= {"between": "nn.utils.clip_grad_norm_(model.parameters(), 0.01)", "each_epoch": "Data.epoch = epoch"}
    bench = surveyed(DDP.format(**traps))
    unsafe = {each.name for each in bench.space.unsafe}
    assert unsafe >= {"broadcast_buffers", "find_unused_parameters", "static_graph", "persistent_workers"}
    assert bench.compare_seeded({"no_sync": True}).why.code == "tune.changes_results"


@pytest.mark.slow
def test_the_seeded_run_has_leftover_micro_batches(surveyed):
    """The script squares only an epoch's leftover gradients, which epochs of whole steps would never show."""
    leftover = "if i % 2 == 0 and i + 1 == len(loader): [p.grad.square_() for p in model.parameters()]"
    bench = surveyed(DDP.format(**SAFE | {"between": leftover}))
    assert bench.compare_seeded({"no_sync": True}).verdict == "failed"


@pytest.mark.slow
def test_numerics_change_the_results_and_stay_finite(surveyed):
    bench = surveyed(DDP.format(**SAFE), allow=["numerics"])
    rounded = {name: offered(bench)[name] for name in ("compression", "bf16", "channels_last")}
    assert bench.compare_seeded(rounded).verdict == "failed"
    assert bench.check(rounded) == PASSED
    assert added(bench, rounded) == ""


def test_a_scaled_loss_is_given_as_it_was_before_scaling(surveyed, tmp_path):
    source = """
        import torch
        model, scaler = torch.nn.Linear(2, 1), torch.amp.GradScaler("cpu")
        opt = torch.optim.SGD(model.parameters())
        while True:
            scaler.scale(0 * model(torch.ones(4, 2)).sum() + 3).backward()
            scaler.step(opt)
            scaler.update()
    """
    surveyed(source, workers=1)
    assert set(read_tables(Folder(tmp_path / "out")).trials["loss"]) == {3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "workers", "names", "patched", "left"),
    [
        (
            "hf_trainer.py 4",
            2,
            {"num_workers": 2, "persistent_workers": True, "find_unused_parameters": False},
            "dataloader_num_workers=2,\ndataloader_persistent_workers=True,",
            ["hugging_face"],
        ),
        ("lit.py 8", 2, {"num_workers": 2, "bucket_cap_mb": 100}, "num_workers=2", ["lightning_ddp"]),
        ("keras_fit.py", 1, {"steps_per_execution": 8}, "steps_per_execution=8", []),
    ],
    ids=["hugging_face", "lightning", "keras"],
)
def test_a_trainer_is_changed_through_its_own_arguments(surveyed, tmp_path, line, workers, names, patched, left):
    shutil.copytree(SCRIPTS, tmp_path, dirs_exist_ok=True)
    bench = surveyed(script=line, workers=workers)
    assert names.items() <= offered(bench).items()
    assert all(each in added(bench, names) for each in patched.splitlines())
    assert [edit.kind for edit in bench.patch(names).left] == left
    assert bench.compare_seeded(names) == PASSED


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "own"), [("torch-ddp", "gradient_as_bucket_view"), ("torch-fsdp", "reshard_after_forward")]
)
def test_a_job_takes_the_same_remedies(surveyed, tmp_path, backend, own):
    shutil.copytree(KNOWN, tmp_path, dirs_exist_ok=True)
    keys = {
        "workload": "torch_jobs.py:with_loader",
        "backend": backend,
        "params": {"load_ms": 1},
        "grad_accumulation": 2,
    }
    bench = surveyed(allow=["batch"], **keys)
    assert offered(bench)["micro_batch"] == 64
    changes = {name: offered(bench)[name] for name in (own, "num_workers")}
    assert added(bench, changes) == "num_workers=4,"
    assert bench.compare_seeded(changes) == PASSED
    assert bench.rate({"micro_batch": 64}, 0) > 0


PATCHES_CHECKED = """
from orchestrator import patching
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
shared = [(DataLoader, "__iter__"), (DataLoader, "__init__"), (TrainingArguments, "__post_init__")]
for owner, name in shared:
    assert not hasattr(getattr(owner, name).__wrapped__, "__wrapped__"), name
    try:
        patching.around(owner, name, print)
    except patching.PatchedTwice:
        print("REFUSED", name)
"""


def test_no_function_is_patched_twice_in_a_tuned_trainers_ranks(surveyed, tmp_path):
    """A seeded run of a Hugging Face script has the most hooks: tuning's, the profile's and the probe's."""
    bench = surveyed(PATCHES_CHECKED + (SCRIPTS / "hf_trainer.py").read_text(), script="train.py 4")
    assert bench.compare_seeded({"num_workers": 2}) == PASSED
    logs = "".join(log.read_text() for log in (tmp_path / "out/logs").glob("*seeded*"))
    assert set(re.findall(r"REFUSED (\w+)", logs)) == {"__iter__", "__init__", "__post_init__"}
