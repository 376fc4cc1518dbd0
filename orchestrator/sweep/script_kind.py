"""What kind of script it is, from its source and that of the user's modules which it imports. Nothing is run."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.sweep.sources import imports, script_entry, sources

_TORCH = {"torch", "lightning", "pytorch_lightning", "accelerate", "transformers", "timm", "torchvision"}
_TENSORFLOW = {"tensorflow", "keras", "tf_keras"}
_TRAINERS = {"TorchTrainer": "torch-ddp", "TensorflowTrainer": "tf-multiworker"}
_CONNECTS = {
    "init_process_group",
    "init_device_mesh",
    "init_distributed",
    "Accelerator",
    "Trainer",
    "Seq2SeqTrainer",
    "SFTTrainer",
    "Fabric",
}
_READ_AT_IMPORT = ("TF_USE_LEGACY_KERAS", "TF_ENABLE_ONEDNN_OPTS")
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
    """It is single-process, and names a GPU by number or takes every GPU for `DataParallel`."""
    env: dict[str, str] = field(default_factory=dict)
    """What it sets for TensorFlow to read at import, which in a trial comes before the script's first line."""


def detect(line: str, base_dir: Path) -> ScriptKind:
    trees = sources(*script_entry(line, base_dir)).values()
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {name.partition(".")[0] for name in imports(nodes)}
    called = {_last_name(node.func) for node in nodes if isinstance(node, ast.Call)}
    called |= {node.name for node in nodes if isinstance(node, ast.alias) and node.asname in called}
    variables = _variables_set(nodes)
    env = {name: value for name, value in variables.items() if name in _READ_AT_IMPORT}
    for trainer, backend in _TRAINERS.items():
        if trainer in called and "ray" in imported:
            return ScriptKind(backend, own_trainer=True, env=env)
    for strategy, backend in _STRATEGIES.items():
        if strategy in called:
            return ScriptKind(backend, env=env)
    # PyTorch scripts import TensorFlow for its summaries, and Keras scripts import PyTorch for its loaders.
    fits = any(map(_compiles_a_keras_model, nodes)) and not called.isdisjoint({"fit", "train_on_batch"})
    trains_keras = fits or "GradientTape" in called
    if imported & _TENSORFLOW and (trains_keras or not imported & _TORCH) and variables.get("KERAS_BACKEND") != "torch":
        return ScriptKind("tf-mirrored", env=env)
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    own_classes = {node.name for node in nodes if isinstance(node, ast.ClassDef) and not node.bases}
    single = (called - own_classes).isdisjoint(_CONNECTS) and "LOCAL_RANK" not in texts
    numbered = any(text.startswith("cuda:") or text == "CUDA_VISIBLE_DEVICES" for text in texts) or any(
        isinstance(node, ast.Call) and node.args and _last_name(node.func) in ("cuda", "set_device") for node in nodes
    )
    return ScriptKind("torch-ddp", pins_gpu=single and (numbered or "DataParallel" in called))


def _compiles_a_keras_model(node: ast.AST) -> bool:
    """Keras's `compile` is a method that is given an optimizer or a loss, unlike torch's and that of `re`."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "compile"):
        return False
    if _last_name(node.func.value) in ("torch", "compiler", "re", "regex"):
        return False
    return bool(node.args) or any(word.arg in ("optimizer", "loss", None) for word in node.keywords)


def _last_name(function: ast.expr) -> str | None:
    return getattr(function, "attr", None) or getattr(function, "id", None)


def _variables_set(nodes: list[ast.AST]) -> dict[str, str]:
    """By `os.environ["NAME"] = "value"` and `os.environ.setdefault("NAME", "value")`."""
    found = {}
    for node in nodes:
        match node:
            case ast.Assign([ast.Subscript(holder, ast.Constant(str(name)))], ast.Constant(str(value))) | ast.Call(
                ast.Attribute(holder, "setdefault"), [ast.Constant(str(name)), ast.Constant(str(value))]
            ) if _last_name(holder) == "environ":
                found[name] = value
    return found
