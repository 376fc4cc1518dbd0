"""A line runs as typed. What its shell and launcher set holds, and only the worker count is the trial's."""

import os
import shutil
import sys

import pytest

from orchestrator.guard.plan import CHOICE
from orchestrator.node.preloading import forgetting_if_it_reads_a_rank, libraries
from orchestrator.spec.launch import Launch
from tests.notes import codes

slow = pytest.mark.slow
TRAIN = """
import os, sys, torch
print("SAW", sys.argv[1:], os.environ.get("COLOUR"), os.environ.get("RANK"), os.environ.get("WORLD_SIZE"))
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
while True:
    model(torch.rand(3, 4)).mean().backward(); optimizer.step()
"""
RANK_MEANS_GPU = "import os, torch\nif 'RANK' in os.environ: torch.distributed.init_process_group('nccl')" + TRAIN


def saw(result):
    return [line.removeprefix("SAW ") for line in result.log.splitlines() if line.startswith("SAW")]


def test_variables_hold_and_one_worker_with_no_launcher_has_no_rank(measure):
    assert saw(measure("COLOUR='dark red' python -u train.py a", TRAIN)) == ["['a'] dark red None None"]
    assert saw(measure("train.py", workers=2)) == ["[] None 0 2", "[] None 1 2"]


def test_a_script_that_needs_a_rank_all_the_same_gets_one(measure):
    assert saw(measure(source="import os; os.environ['LOCAL_RANK']" + TRAIN)) == ["[] None 0 1"]


def test_a_distributed_branch_that_insists_on_cuda_is_swept_as_copies(measure):
    assert measure(source=RANK_MEANS_GPU).measured.notes == ()
    found = measure(workers=2).measured
    assert found.samples_per_step == 6
    assert "probe.insists_on_cuda" in codes(found.notes)
    assert "probe.estimates_ddp" in codes(found.notes)


def test_torchrun_with_its_flags_is_followed_once_for_all_arguments(measure, node):
    line = "python -m torch.distributed.launch --nnodes=4 --nproc-per-node $GPUS --master-addr 127.0.0.1 train.py"
    before = len(node._lines._followed)
    assert saw(measure(f"{line} 1", TRAIN)) == ["['--local-rank=0', '1'] None 0 1"]
    assert saw(measure(f"{line} 2", workers=2)) == [f"['--local-rank={n}', '2'] None {n} 2" for n in (0, 1)]
    assert len(node._lines._followed) == before + 1


@slow
def test_a_launchers_switch_does_not_swallow_the_script(measure):
    assert saw(measure("torchrun --virtual-local-rank train.py a", TRAIN)) == ["['a'] None 0 1"]


@pytest.mark.parametrize("guard", [{}, pytest.param({CHOICE: "landlock"}, marks=slow)], ids=["overlay", "landlock"])
def test_a_shell_script_prepares_and_computes_before_it_trains(measure, folder, guard):
    (folder / "sub").mkdir()
    (folder / "sub/fit.py").write_text(
        "import os; assert open('../made.txt').read() == '5\\n'; os.mkdir('out')" + TRAIN
    )
    (folder / "run.sh").write_text("""
export COLOUR=blue PYTHONPATH=/nowhere
python -c "print(5)" > made.txt
cd sub
exec python fit.py $(($1 * 2))
""")
    before = sorted(folder.rglob("*"))
    assert saw(measure("bash run.sh 4", env=guard)) == ["['8'] blue None None"]
    assert sorted(folder.rglob("*")) == before


@slow
@pytest.mark.parametrize(
    "launch",
    [
        "from accelerate.commands.launch import *; launch_command(launch_command_parser().parse_args(['train.py']))",
        "from torch.distributed.run import main; main(['--standalone', 'train.py'])",
    ],
    ids=["accelerate", "torchrun"],
)
def test_a_script_that_calls_a_launcher_as_a_function_is_followed(sweep, folder, launch):
    (folder / "start.py").write_text(launch)
    assert sweep("start.py", TRAIN, workers=2).measured.samples_per_step == 6


@slow
def test_an_installed_command_that_is_given_by_its_path_is_followed(sweep, folder):
    (folder / "train.py").write_text(TRAIN)
    (folder / "fit").write_text(f"#!{sys.executable}\nimport subprocess; subprocess.run(['python', 'train.py'])")
    (folder / "fit").chmod(0o755)
    assert sweep(str(folder / "fit"), workers=2).measured.samples_per_step == 6


@slow
def test_a_console_entry_point(measure, folder):
    (folder / "bin").mkdir()
    (folder / "bin/fit").write_text(f"#!{sys.executable}{TRAIN}")
    (folder / "bin/fit").chmod(0o755)
    result = measure("fit now", workers=2, env={"PATH": f"{folder}/bin:{os.environ['PATH']}"})
    assert saw(result) == ["['now'] None 0 2", "['now'] None 1 2"]


@pytest.mark.parametrize(
    ("flags", "workers"), [("", 1), pytest.param("--config_file hf/accelerate/default_config.yaml", 2, marks=slow)]
)
def test_accelerates_config_holds(measure, folder, flags, workers):
    (folder / "hf/accelerate").mkdir(parents=True)
    config = "compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nnum_processes: 1\nmixed_precision: bf16\n"
    (folder / "hf/accelerate/default_config.yaml").write_text(config)
    home = "" if flags else f"HF_HOME={folder}/hf"
    result = measure(f"{home} accelerate launch {flags} accelerated.py 8", workers=workers)
    assert (result.measured.precision, result.measured.samples_per_step) == ("bf16", 16 * workers)
    assert "hf/accelerate/default_config.yaml" in result.read


@pytest.mark.parametrize(
    ("shell", "words"),
    [
        ("echo no data >&2; exit 3", ["ended with status 3", "no data"]),
        ("sleep 500 & exit 4", ["ended with status 4"]),
        ("srun python train.py", ["cannot follow srun"]),
        ("python -c 'raise KeyError(7)'", ["KeyError: 7"]),
    ],
)
def test_a_line_that_starts_no_training_says_why(sweep, folder, shell, words):
    (folder / "run.sh").write_text(shell)
    result = sweep("./run.sh", workers=2)
    assert (result.status, [each for each in words if each not in result.error]) == ("failed", [])


def test_a_trainer_that_the_script_does_not_use_changes_nothing(sweep, measure):
    assert measure(source=TRAIN, own_trainer=True).measured.notes == ()


def test_the_files_and_secrets_that_a_script_loads_are_reported(measure, folder):
    (folder / ".env").write_text("made-up-1234567")
    result = measure(source="import os; os.environ['LATE_TOKEN'] = open('.env').read()" + TRAIN)
    assert ".env" in result.read and "made-up-1234567" in result.secrets


def test_libraries_are_preloaded_until_the_script_changes_its_environment(tmp_path):
    (tmp_path / "psutil.py").write_text("from scipy import stats")
    (tmp_path / "train.py").write_text("import numpy, psutil, absent\nos.environ['A'] = '1'\nimport pandas")
    assert libraries(Launch(("train.py",)), tmp_path) == ["numpy", "scipy:stats"]


def test_the_users_module_wins_over_a_preloaded_library(measure, folder):
    (folder / "mpmath.py").write_text("OWN = True")  # PyTorch imports a library of this name.
    measure(source="from mpmath import OWN" + TRAIN)


@slow
def test_a_python_file_that_calls_a_launcher_is_followed_and_what_comes_after_never_runs(measure, folder):
    (folder / "fit.py").write_text(TRAIN)
    source = "import subprocess; subprocess.run(['torchrun', '--nnodes=3', 'fit.py', 'x']); print('SAW the end')"
    assert saw(measure(source=source, workers=2)) == ["['x'] None 0 2", "['x'] None 1 2"]


@slow
def test_the_lines_own_thread_count_holds(measure):
    measure("OMP_NUM_THREADS=2 python train.py", "import torch; assert torch.get_num_threads() == 2" + TRAIN)


@pytest.mark.parametrize(("source", "kept"), [("RANK = os.environ.get('RANK')", False), ("os.getenv('HOME')", True)])
def test_a_library_that_reads_its_rank_at_import_is_left_to_each_rank(tmp_path, monkeypatch, source, kept):
    (tmp_path / f"library_{kept}.py").write_text(f"import os; {source}")
    monkeypatch.syspath_prepend(tmp_path)
    with forgetting_if_it_reads_a_rank(name := f"library_{kept}"):
        __import__(name)
    assert (name in sys.modules) == kept


def test_a_library_that_another_holds_is_never_imported_twice(tmp_path, monkeypatch):
    (tmp_path / "its_metrics.py").write_text("import os; RANK = os.environ.get('RANK')")
    (tmp_path / "a_trainer.py").write_text("import its_metrics")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("a_trainer", "its_metrics"):
        with forgetting_if_it_reads_a_rank(name):
            __import__(name)
    assert sys.modules["its_metrics"] is sys.modules["a_trainer"].its_metrics


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_the_cores_that_the_line_chooses_hold_in_every_rank(measure, folder):
    core = max(os.sched_getaffinity(0))
    check = f"import os\nassert os.sched_getaffinity(0) == {{{core}}}\n"
    (folder / "pinned.py").write_text(check + (folder / "single.py").read_text())
    assert measure(f"taskset -c {core} python pinned.py", workers=2).measured.replicas == 2
