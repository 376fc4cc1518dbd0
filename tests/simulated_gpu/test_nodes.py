"""What a rank finds when its script starts: its GPU, its variables and its threads."""

import contextlib
import os
import sys
from dataclasses import replace

import pytest

from orchestrator.executors.local import this_machine
from orchestrator.measure.tasks import CheckTask
from orchestrator.node.combine import combine
from orchestrator.node.node import Node
from orchestrator.spec.launch import THREAD_VARIABLES
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep
from orchestrator.sweep.trials import trial_of

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.slow]

TRAIN = """
import torch
model = torch.nn.Linear(4, 1).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
print("SAW", SEEN)
for rows in torch.utils.data.DataLoader(torch.rand(999, 4), batch_size=2):
    model(rows.to(DEVICE)).mean().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def shared_node():
    with contextlib.closing(Node()) as node:
        yield node


@pytest.fixture
def run(shared_node, tmp_path, monkeypatch):
    """A function that runs one trial of a script on a machine that claims six CPUs, and returns its result."""
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SLURM_PROCID", "0")  # as in a batch job

    def run(top="", seen="''", device="cuda", line="python train.py", node=shared_node, status="ok", **keys):
        training = TRAIN.replace("SEEN", seen).replace("DEVICE", repr(device))
        (tmp_path / "train.py").write_text(f"import os\n{top}\n{training}")
        sweep = read_sweep({"script": line, "base_dir": tmp_path, "workers": 2} | keys)
        [point] = expand(sweep, [replace(this_machine(), cpus=6)])
        trial = trial_of(sweep, point, CheckTask(steps=3))
        node.code_dir = tmp_path
        result = combine(trial, node.run_alone(trial))
        assert result.status == status, f"{result.error}\n{result.log}"
        return result

    return run


def saw(result):
    return [line.removeprefix("SAW ") for line in result.log.splitlines() if line.startswith("SAW ")]


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_a_scripts_settings_of_the_allocator_hold(run, device):
    top = "import torch\nos.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'max_split_size_mb:64'"
    assert saw(run(top, "torch.cuda.memory_stats()['max_split_size'] >> 20", device)) == ["64", "64"]


def test_a_scripts_choice_of_allocator_holds(run):
    top = "os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'backend:cudaMallocAsync'"
    result = run(f"{top}\nimport torch\nprint('SAW', torch.cuda.get_allocator_backend())\nexit(1)", status="failed")
    assert set(saw(result)) == {"cudaMallocAsync"}


@pytest.mark.parametrize(
    "choice",
    [
        "os.environ['CUDA_VISIBLE_DEVICES'] = '0'",
        "kept = dict(os.environ); os.environ.clear(); os.environ.update(kept | {'CUDA_VISIBLE_DEVICES': '1'})",
    ],
)
def test_a_script_cannot_choose_another_ranks_gpu(run, choice):
    assert saw(run(choice, "torch.cuda.get_device_properties(0).pci_bus_id")) == ["0", "1"]


def test_a_script_for_srun_is_told_its_task(run):
    top = """
import torch
rank, tasks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
torch.cuda.set_device(int(os.environ["SLURM_LOCALID"]))
torch.distributed.init_process_group("nccl", init_method="tcp://127.0.0.1:1", rank=rank, world_size=tasks)
"""
    assert saw(run(top, "rank, tasks, model.weight.device")) == ["0 2 cuda:0", "1 2 cuda:1"]


def test_ranks_do_not_inherit_the_task_number_of_a_sweep_inside_slurm(run):
    top = "rank = os.getenv('SLURM_PROCID') or os.getenv('RANK')"
    assert saw(run(top, "rank")) == ["0", "1"]


@pytest.mark.parametrize(
    ("line", "keys", "limit"),
    [
        ("torchrun train.py", {}, "1"),
        ("bash train.sh", {"workers": 1}, "None"),
    ],
)
def test_a_rank_has_the_threads_that_its_launcher_would_give_it(run, tmp_path, line, keys, limit):
    (tmp_path / "train.sh").write_text(f"{sys.executable} -m torch.distributed.run --nproc-per-node 8 train.py")
    result = run(seen="os.getenv('OMP_NUM_THREADS'), torch.get_num_threads()", line=line, **keys)
    assert set(saw(result)) == {f"{limit} {result.measured.threads_per_worker}"}


def test_a_library_that_starts_cuda_keeps_no_context_and_sees_no_other_gpu(run, tmp_path_factory, monkeypatch):
    libraries = tmp_path_factory.mktemp("libraries") / "site-packages"
    libraries.mkdir()
    (libraries / "eager.py").write_text("import torch; print('EAGER', torch.cuda.get_device_properties(0).pci_bus_id)")
    monkeypatch.syspath_prepend(libraries)
    monkeypatch.setenv("PYTHONPATH", f"{libraries}:{os.getenv('PYTHONPATH', '')}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with contextlib.closing(Node()) as node:
        started = []
        start = node._launcher
        monkeypatch.setattr(node, "_launcher", lambda *a, **k: started.append(start(*a, **k)) or started[-1])
        run("import eager", node=node, workers=1)
        assert "EAGER 1" in started[0].log.read_text()
        assert not started[0].alive


def test_nccls_warnings_reach_the_trials_log(run):
    top = """
with open(os.environ["NCCL_DEBUG_FILE"].replace("%p", "7"), "w") as log:
    log.write("host:7:7 [0] NCCL INFO Bootstrap\\n\\nhost:7:7 [0] misc/shmutils.cc:72 NCCL WARN No space left\\n")
raise RuntimeError("unhandled system error")
"""
    result = run(top, status="failed")
    assert "NCCL WARN No space left" in result.log
    assert "NCCL INFO" not in result.log
