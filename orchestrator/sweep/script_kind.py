"""What kind of script it is, from its source and that of the user's modules which it imports. Nothing is run."""

import ast
from dataclasses import dataclass
from pathlib import Path

from orchestrator.sweep.sources import imports, script_entry, sources

_TORCH = {"torch", "lightning", "pytorch_lightning", "accelerate", "transformers", "timm", "torchvision"}
_TENSORFLOW = {"tensorflow", "keras", "tf_keras"}
_TRAINERS = {"TorchTrainer": "torch-ddp", "TensorflowTrainer": "tf-multiworker"}
_CONNECTS = {"init_process_group", "init_device_mesh", "init_distributed", "Accelerator", "Trainer", "Fabric"}
# The first that the source names decides.
_STRATEGIES = {
    "MultiWorkerMirroredStrategy": "tf-multiworker",
    "MirroredStrategy": "tf-mirrored",
    "CentralStorageStrategy": "tf-central-storage",
    "ParameterServerStrategy": "tf-parameter-server",
}


@dataclass(frozen=True)
class ScriptKind:
    backend: str
    """The default, where the sweep gives none."""
    own_trainer: bool = False
    """It builds a Ray Train trainer."""
    pins_gpu: bool = False
    """It is single-process, and names `cuda:0` or takes every GPU for `DataParallel`."""


def detect(line: str, base_dir: Path) -> ScriptKind:
    trees = sources(*script_entry(line, base_dir)).values()
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {name.partition(".")[0] for name in imports(nodes)}
    called = {_last_name(node.func) for node in nodes if isinstance(node, ast.Call)}
    called |= {node.name for node in nodes if isinstance(node, ast.alias) and node.asname in called}
    for trainer, backend in _TRAINERS.items():
        if trainer in called and "ray" in imported:
            return ScriptKind(backend, own_trainer=True)
    for strategy, backend in _STRATEGIES.items():
        if strategy in called:
            return ScriptKind(backend)
    # PyTorch scripts import TensorFlow for its summaries, and Keras scripts import PyTorch for its loaders.
    trains_keras = "GradientTape" in called or (
        "compile" in called and not called.isdisjoint({"fit", "train_on_batch"})
    )
    if imported & _TENSORFLOW and (trains_keras or not imported & _TORCH) and not _keras_on_torch(nodes):
        return ScriptKind("tf-mirrored")
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    single = called.isdisjoint(_CONNECTS) and "LOCAL_RANK" not in texts
    return ScriptKind("torch-ddp", pins_gpu=single and ("cuda:0" in texts or "DataParallel" in called))


def _last_name(function: ast.expr) -> str | None:
    return getattr(function, "attr", None) or getattr(function, "id", None)


def _keras_on_torch(nodes: list[ast.AST]) -> bool:
    """`os.environ["KERAS_BACKEND"] = "torch"`"""
    return any(
        isinstance(node, ast.Assign)
        and isinstance(node.value, ast.Constant)
        and node.value.value == "torch"
        and "KERAS_BACKEND" in ast.unparse(node.targets[0])
        for node in nodes
    )
