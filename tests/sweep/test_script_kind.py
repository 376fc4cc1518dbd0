from pathlib import Path

import pytest

from orchestrator.errors import InputError
from orchestrator.sweep.script_kind import ScriptKind, detect
from orchestrator.sweep.script_line import script_words

SCRIPTS = Path(__file__).parent.parent / "probe" / "scripts"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("python3.11 -u train.py -m 3", "train.py -m 3"),
        ("python -m package.module -x", "-m package.module -x"),
        ("torchrun --standalone --nproc_per_node 8 --nnodes=1 train.py --lr 1", "train.py --lr 1"),
        ("python -m torch.distributed.run --nproc-per-node=2 -m package.module a", "-m package.module a"),
        ("accelerate launch --multi_gpu --num_processes 2 train.py", "train.py"),
    ],
)
def test_launchers_are_dropped(line, words):
    assert script_words(line) == words.split()


@pytest.mark.parametrize(
    ("line", "way_out"),
    [
        ("bash run.sh", "part that Python runs"),
        ("torchrun --nproc_per_node 2", "part that Python runs"),
        ("SEED=1 python train.py", "env.SEED=1"),
        ("accelerate launch --mixed_precision bf16 train.py", "ACCELERATE_MIXED_PRECISION"),
    ],
)
def test_lines_that_cannot_run_name_the_way_out(line, way_out):
    with pytest.raises(InputError, match=way_out):
        script_words(line)


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ("ddp.py", ScriptKind("torch-ddp")),
        ("lit.py", ScriptKind("torch-ddp")),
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
