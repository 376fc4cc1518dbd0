"""What kind of script it is, from its source and that of the user's modules which it imports. Nothing is run."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from orchestrator.sweep.script_line import script_words

MAX_FILES = 200
_TORCH = {"torch", "lightning", "pytorch_lightning", "accelerate", "transformers", "timm", "torchvision"}
_TENSORFLOW = {"tensorflow", "keras", "tf_keras"}
_TRAINERS = {"TorchTrainer": "torch-ddp", "TensorflowTrainer": "tf-multiworker"}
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


def detect(line: str, base_dir: Path) -> ScriptKind:
    trees = list(_sources(script_words(line), base_dir))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {name.partition(".")[0] for name in _imports(nodes)}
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
    return ScriptKind("torch-ddp")


def _sources(words: list[str], base_dir: Path) -> Iterator[ast.AST]:
    if words[0] == "-m":
        root = base_dir
        waiting = _files_of(words[1], root) + _files_of(f"{words[1]}.__main__", root)
    else:
        waiting = [base_dir / Path(words[0]).expanduser()]
        root = waiting[0].parent
    seen: set[Path] = set()
    while waiting and len(seen) < MAX_FILES:
        path = waiting.pop(0)
        if path in seen:
            continue
        seen.add(path)
        try:
            tree = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError):  # The trial reports it, in Python's own words.
            continue
        yield tree
        for name in _imports(list(ast.walk(tree))):
            level = len(name) - len(name.lstrip("."))
            homes = path.absolute().parents[level - 1 : level] if level else (root, base_dir)
            waiting += [file for home in homes for file in _files_of(name.lstrip("."), home)]


def _files_of(module: str, root: Path) -> list[Path]:
    stem = root.joinpath(*module.split("."))
    return [path for path in (Path(f"{stem}.py"), stem / "__init__.py") if path.is_file()]


def _imports(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            dots = "." * node.level
            if node.module:
                yield dots + node.module
            yield from (dots + ".".join(filter(None, (node.module, alias.name))) for alias in node.names)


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
