from pathlib import Path

import pytest

from orchestrator.errors import InputError
from orchestrator.sweep.reading import read_sweep
from orchestrator.sweep.script_kind import ScriptKind, detect

SCRIPTS = Path(__file__).parent.parent / "probe" / "scripts"


@pytest.mark.parametrize("line", ["srun python ddp.py", "A=1 mpirun -n 2 python ddp.py", "A=1"])
def test_a_line_that_trains_elsewhere_or_not_at_all_is_refused(line):
    with pytest.raises(InputError, match="Give the command that trains"):
        read_sweep({"script": line, "base_dir": SCRIPTS})


@pytest.mark.parametrize(
    ("line", "text", "advice"),
    [
        ("train.ipynb", "{}", "notebook: export it with `jupyter nbconvert --to script train.ipynb`"),
        ("papermill train.ipynb out.ipynb", "{}", "is a notebook"),
        ("sbatch --nodes 2 train.sh", "", "batch job.*orchestrator record"),
        ("train.slurm", "#!/bin/bash\n#SBATCH -N 2\nsrun python train.py", "batch job"),
        ("python train.py", "from jax import numpy", "JAX.*orchestrator analyze"),
        ("python train.py", "import jax, torch\njax.value_and_grad(loss)", "JAX"),
        ("KERAS_BACKEND=jax python train.py", "import keras", "JAX"),
    ],
)
def test_what_cannot_be_swept_is_named_with_its_way_forward(tmp_path, line, text, advice):
    (tmp_path / next(word for word in line.split() if word.startswith("train."))).write_text(text)
    with pytest.raises(InputError, match=advice):
        read_sweep({"script": line, "base_dir": tmp_path})


def test_a_pytorch_script_may_use_jax_for_its_simulator(tmp_path):
    (tmp_path / "train.py").write_text("import jax, torch\njax.grad(physics)\nloss.backward()")
    assert read_sweep({"script": "train.py", "base_dir": tmp_path}).script == "train.py"


def test_the_script_is_found_behind_launchers_and_in_shell_scripts(tmp_path):
    (tmp_path / "fit.py").write_text("import keras")
    (tmp_path / "run.sh").write_text('cd "$(dirname "$0")"\npython "$DIR/fit.py" "$@"')
    for line in ("A=1 python -u fit.py", "torchrun --virtual-local-rank fit.py", "bash run.sh", "python -m fit"):
        assert detect(line, tmp_path).backend == "tf-mirrored", line
    with pytest.raises(InputError, match=r"Did you mean fit\.py"):
        read_sweep({"script": "torchrun --nproc-per-node 2 fitt.py", "base_dir": tmp_path})


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ("ddp.py", ScriptKind("torch-ddp")),
        ("lit.py", ScriptKind("torch-ddp", starter="itself")),
        ("keras_fit.py", ScriptKind("tf-mirrored")),
        ("tf_multiworker.py", ScriptKind("tf-multiworker")),
        ("ray_torch.py", ScriptKind("torch-ddp", own_trainer=True)),
        ("ray_tensorflow.py", ScriptKind("tf-multiworker", own_trainer=True, env={"TF_USE_LEGACY_KERAS": "1"})),
    ],
)
def test_kind(script, kind):
    assert detect(f"python {script} 8", SCRIPTS) == kind


def test_the_users_own_imports_are_followed(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__main__.py").write_text("from . import loop")
    (tmp_path / "package/loop.py").write_text("import tensorflow as tf\ntf.distribute.MultiWorkerMirroredStrategy()")
    assert detect("-m package", tmp_path).backend == "tf-multiworker"


@pytest.mark.parametrize(("more", "pins"), [("", True), ("torch.distributed.init_process_group()", False)])
@pytest.mark.parametrize("line", ["torch.device('cuda:0')", "to(f'cuda:{n}')", "class Trainer: x.cuda(0)\nTrainer()"])
def test_a_single_process_script_that_names_its_gpu(tmp_path, line, more, pins):
    (tmp_path / "train.py").write_text(f"import torch\n{line}\n{more}")
    assert detect("train.py", tmp_path).pins_gpu == pins


@pytest.mark.parametrize(
    ("call", "backend"),
    [
        ("torch.compile(model)", "torch-ddp"),
        ("re.compile('a')", "torch-ddp"),
        ("model.compile(mode='max-autotune')", "torch-ddp"),
        ("model.compile('sgd', 'mse')", "tf-mirrored"),
        ("model.compile(loss='mse')", "tf-mirrored"),
    ],
)
def test_only_kerass_own_compile_makes_a_script_with_both_frameworks_tensorflows(tmp_path, call, backend):
    (tmp_path / "train.py").write_text(f"import re, torch, tensorflow\n{call}\ntrainer.fit()")
    assert detect("train.py", tmp_path).backend == backend


@pytest.mark.parametrize(
    ("source", "starter"),
    [
        ("rank = os.environ['RANK']", "torchrun"),
        ("os.environ['RANK'] = os.environ['SLURM_PROCID']; rank = os.environ['RANK']", "srun"),
        ("rank = os.getenv('SLURM_PROCID') or os.getenv('RANK')", "torchrun"),
        ("rank = os.environ['OMPI_COMM_WORLD_RANK']", "mpirun"),
        ("node = os.environ['SLURM_PROCID']; mp.spawn(main)", "itself"),
        ("import lightning", "itself"),
    ],
)
def test_what_a_script_is_written_to_be_started_by(tmp_path, source, starter):
    (tmp_path / "train.py").write_text(source)
    assert detect("train.py", tmp_path).starter == starter
