"""Guesses what kind of script a sweep runs, from its source and the user's modules that it imports. Nothing is run."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.accelerators import ACCELERATOR
from orchestrator.frameworks import TENSORFLOW, TORCH
from orchestrator.spec.launch import STARTER_VARIABLES, THREAD_VARIABLES, Starter, without_variables
from orchestrator.sweep.script_line import script_words
from orchestrator.sweep.sources import imported_packages, script_entry, sources

_RAY_TRAINERS = {"TorchTrainer": "torch-ddp", "TensorflowTrainer": "tf-multiworker"}
_STRATEGIES = {
    "MultiWorkerMirroredStrategy": "tf-multiworker",
    "MirroredStrategy": "tf-mirrored",
    "CentralStorageStrategy": "tf-central-storage",
    "ParameterServerStrategy": "tf-parameter-server",
}
"""Where a script builds several, the first in this table decides."""
_DISTRIBUTED_CALLS = {
    "init_process_group",
    "init_device_mesh",
    "init_distributed",
    "Accelerator",
    "Trainer",
    "Seq2SeqTrainer",
    "SFTTrainer",
    "Fabric",
}
"""A script that calls one of these can join other processes."""
_JAX_LIBRARIES = {"jax", "flax", "optax", "equinox", "haiku"}
_JAX_GRADIENTS = {"grad", "value_and_grad", "filter_grad", "filter_value_and_grad"}
_READ_AT_IMPORT = ("TF_USE_LEGACY_KERAS", "TF_ENABLE_ONEDNN_OPTS")
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
"""PyTorch reads their `backend` at import, and the rest when CUDA starts."""


@dataclass(frozen=True)
class ScriptKind:
    """What must be known of a script before it is started."""

    backend: str
    """The default, where the sweep gives none."""
    own_trainer: bool = False
    """It builds a Ray Train trainer."""
    pins_gpu: bool = False
    """It is single-process, and names a GPU by number or takes every GPU for `DataParallel`."""
    env: dict[str, str] = field(default_factory=dict)
    """What it sets for its framework to read at import, which in a trial comes before the script's first line."""
    starter: Starter = "torchrun"


def detect(line: str, base_dir: Path) -> ScriptKind:
    """Classify a script by the first clue that it has: a Ray Train trainer, a TensorFlow strategy, or Keras training.

    A script with none of them is taken for PyTorch.
    """
    trees = list(sources(*script_entry(line, base_dir)).values())
    nodes = [node for tree in trees for node in ast.walk(tree)]
    packages = imported_packages(nodes)
    called = _called_names(nodes)
    variables = _environment_set(nodes)
    env = {name: value for name, value in variables.items() if name in _READ_AT_IMPORT}

    for trainer, backend in _RAY_TRAINERS.items():
        if trainer in called and "ray" in packages:
            return ScriptKind(backend, own_trainer=True, env=env)
    for strategy, backend in _STRATEGIES.items():
        if strategy in called:
            return ScriptKind(backend, env=env)
    if variables.get("KERAS_BACKEND") != TORCH.name and _trains_with_tensorflow(nodes, packages, called):
        return ScriptKind("tf-mirrored", env=env)
    env = {name: value for name, value in variables.items() if name in _ALLOCATOR_VARIABLES and "backend" in value}
    env |= _threads_set_first(trees[0]) if trees else {}
    return ScriptKind(
        "torch-ddp", pins_gpu=_pins_gpu(nodes, called), env=env, starter=_starter(nodes, packages, called)
    )


def _threads_set_first(script: ast.AST) -> dict[str, str]:
    """Return the thread limits that a script sets before it imports PyTorch, which reads them only then."""
    before_import: list[ast.AST] = []
    for statement in ast.iter_child_nodes(script):
        if imported_packages([statement]) & TORCH.libraries:
            break
        before_import.append(statement.value if isinstance(statement, ast.Expr) else statement)
    return {name: value for name, value in _environment_set(before_import).items() if name in THREAD_VARIABLES}


def uses_jax(line: str, base_dir: Path) -> bool:
    """Return whether a script trains with JAX. Such scripts often import the other frameworks for their loaders."""
    nodes = [node for tree in sources(*script_entry(line, base_dir)).values() for node in ast.walk(tree)]
    packages = imported_packages(nodes)
    variables = without_variables(script_words(line))[0] | _environment_set(nodes)
    if "keras" in packages and variables.get("KERAS_BACKEND") == "jax":
        return True
    if packages.isdisjoint(_JAX_LIBRARIES):
        return False
    if packages.isdisjoint(TORCH.libraries | TENSORFLOW.libraries):
        return True
    called = _called_names(nodes)
    differentiates = "optax" in packages or not called.isdisjoint(_JAX_GRADIENTS)
    return differentiates and called.isdisjoint({"backward", "GradientTape", "fit"})


def _starter(nodes: list[ast.AST], packages: set[str], called: set[str]) -> Starter:
    """Tell what a PyTorch script expects to start its processes.

    One that can also read `torchrun`'s variables gets those, since its other branch may need Slurm's own commands.
    """
    if packages & {"lightning", "pytorch_lightning"} or called & {"spawn", "start_processes"}:
        return "itself"
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    assigned = {
        node.slice.value
        for node in nodes
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store) and isinstance(node.slice, ast.Constant)
    }
    if (strings - assigned).isdisjoint({"RANK", "LOCAL_RANK"}):
        for starter, variables in STARTER_VARIABLES.items():
            if not strings.isdisjoint(variables):
                return starter
    return "torchrun"


def _trains_with_tensorflow(nodes: list[ast.AST], packages: set[str], called: set[str]) -> bool:
    if packages.isdisjoint(TENSORFLOW.libraries):
        return False
    if packages.isdisjoint(TORCH.libraries):
        return True
    # It imports both: PyTorch scripts use TensorFlow's summaries, and Keras scripts use PyTorch's loaders.
    if "GradientTape" in called:
        return True
    fits = "fit" in called or "train_on_batch" in called
    return fits and any(map(_compiles_a_keras_model, nodes))


def _compiles_a_keras_model(node: ast.AST) -> bool:
    """Recognise Keras's `compile`, which is a method that is given an optimizer or a loss, unlike torch's or `re`'s."""
    match node:
        case ast.Call(ast.Attribute(owner, "compile"), arguments, keywords):
            if _last_name(owner) in ("torch", "compiler", "re", "regex"):
                return False
            # The name of `**settings` is None.
            return bool(arguments) or any(keyword.arg in ("optimizer", "loss", None) for keyword in keywords)
    return False


def _pins_gpu(nodes: list[ast.AST], called: set[str]) -> bool:
    """Return whether a PyTorch script is written for one process, and chooses its GPUs itself."""
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    # A `Trainer` that the user wrote from scratch is not a library's.
    user_classes = {node.name for node in nodes if isinstance(node, ast.ClassDef) and not node.bases}
    if (called - user_classes) & _DISTRIBUTED_CALLS or "LOCAL_RANK" in strings:
        return False
    if "DataParallel" in called or ACCELERATOR.visibility_variable in strings:
        return True
    if any(string.startswith(f"{ACCELERATOR.torch_device_type}:") for string in strings):
        return True
    called_with_arguments = {_last_name(node.func) for node in nodes if isinstance(node, ast.Call) and node.args}
    return ACCELERATOR.torch_device_type in called_with_arguments or "set_device" in called_with_arguments


def _called_names(nodes: list[ast.AST]) -> set[str]:
    """Collect the names of all that is called. What was imported under an alias counts under both names."""
    called = {_last_name(node.func) for node in nodes if isinstance(node, ast.Call)}
    originals = {node.name for node in nodes if isinstance(node, ast.alias) and node.asname in called}
    return called | originals


def _last_name(expression: ast.expr) -> str:
    """Return `c` for both `a.b.c` and `c`, and an empty string for any other expression."""
    match expression:
        case ast.Attribute(attr=name) | ast.Name(id=name):
            return name
    return ""


def _environment_set(nodes: list[ast.AST]) -> dict[str, str]:
    """Collect the variables that are set by `os.environ["NAME"] = "value"` or `os.environ.setdefault`."""
    variables = {}
    for node in nodes:
        match node:
            case ast.Assign([ast.Subscript(owner, ast.Constant(str(name)))], ast.Constant(str(value))):
                pass
            case ast.Call(ast.Attribute(owner, "setdefault"), [ast.Constant(str(name)), ast.Constant(str(value))]):
                pass
            case _:
                continue
        if _last_name(owner) == "environ":
            variables[name] = value
    return variables
