"""Finds a user's job, and its framework, from the source alone: importing it would take seconds and run its code."""

import ast
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from orchestrator.frameworks import FRAMEWORKS, TENSORFLOW, TORCH, Framework
from orchestrator.sweep.sources import imported_packages
from orchestrator.sweep.values import SweepError, quoted, suggestion
from orchestrator.workloads import WORKLOADS

_JOB_CLASSES = {framework.job_class: framework for framework in FRAMEWORKS.values()}


def job_file(reference: str, base_dir: Path) -> Path | None:
    """Return the file that holds `file.py:function` or `package.module:function`, if it is on this machine."""
    module = reference.rpartition(":")[0]
    if module.endswith(".py"):
        path = base_dir / Path(module).expanduser()
        return path if os.path.isfile(path) else None  # noqa: PTH113 (`is_file` raises for a name that is too long)

    # `importlib.util.find_spec` would import the parent packages, so they are walked here.
    folders: list[str] = [str(base_dir), *sys.path]
    origin = None
    for part in module.split("."):
        spec = PathFinder.find_spec(part, folders) if part.isidentifier() else None
        if spec is None:
            return None
        origin = spec.origin
        folders = list(spec.submodule_search_locations or ())
    return Path(origin) if origin else None


def job_framework(reference: str, base_dir: Path) -> Framework | None:
    """Return the framework of the job `file.py:function` by reading its source, or None if that does not tell.

    A job that does not exist raises SweepError.
    """
    _check_reference(reference)
    module, _, function = reference.rpartition(":")
    path = job_file(reference, base_dir)
    if path is None:
        if _is_editable_install(module):
            return None
        raise _workload_error(describe_missing_file(module, base_dir))
    if path.suffix != ".py":  # A compiled module has no source to read.
        return None

    tree = _parse(path)
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    # A star import or a module's `__getattr__` can supply any name.
    if _bound_names(tree).isdisjoint({function, "*", "__getattr__"}):
        advice = suggestion(function, functions) if functions else "Define it, taking a Context and returning a job."
        raise _workload_error(f"{module} has no function {function!r}. {advice}")
    return _guess_framework(tree, _names_reached_from(function, functions))


def describe_missing_file(name: str, base_dir: Path) -> str:
    """Say that a Python file or a module does not exist, and what the user may have meant."""
    if not name.endswith(".py"):
        return f"no module {quoted(name)} is installed, or in {base_dir}. For a file, write file.py:function."
    path = base_dir / name
    if base_dir != Path.cwd() and os.path.isfile(name):  # noqa: PTH113
        return f"{path} does not exist. Paths are relative to the sweep file, not to the current folder."
    neighbours = []
    if len(name) < 200:  # The system refuses to look for a very long name.
        neighbours = sorted(file.name for file in path.parent.glob("*.py"))
    advice = suggestion(path.name, neighbours[:20]) if neighbours else "Check the path."
    return f"{path} does not exist. {advice}"


def _check_reference(reference: str) -> None:
    """Refuse a workload that is not written as `module:function`."""
    _, colon, function = reference.rpartition(":")
    if not colon and reference.endswith(".py"):
        raise _workload_error(f"name the function too, as in {reference}:build. A whole script goes under `script`.")
    if not colon:
        raise _workload_error(
            f"no built-in is called {quoted(reference)}. {suggestion(reference, WORKLOADS)} "
            "Your own job is written file.py:function, and a Transformers model hf:config.json."
        )
    if not function.isidentifier():
        raise _workload_error(f"{quoted(function)} is not a function's name. Write file.py:function.")


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise _workload_error(f"{path}, line {error.lineno}: {error.msg}.") from None
    except (OSError, ValueError) as error:
        raise _workload_error(f"{path} cannot be read: {error}") from None


def _guess_framework(tree: ast.Module, reached_names: set[str]) -> Framework | None:
    """Guess a job's framework from the first of three clues that its file has.

    1. The job class that its function reaches. One file may hold a job of each framework.
    2. The job class that the file uses anywhere.
    3. That the file imports Keras or TensorFlow, and not PyTorch.
    """
    classes = dict(_JOB_CLASSES)
    for node in ast.walk(tree):
        if isinstance(node, ast.alias) and node.asname and node.name in _JOB_CLASSES:
            classes[node.asname] = _JOB_CLASSES[node.name]

    for names in (reached_names, _used_names(tree)):
        frameworks = {classes[name] for name in names if name in classes}
        if frameworks:
            return frameworks.pop() if len(frameworks) == 1 else None

    packages = imported_packages(ast.walk(tree))
    if packages & TENSORFLOW.libraries and TORCH.name not in packages:
        return TENSORFLOW
    return None


def _names_reached_from(function: str, functions: dict[str, ast.FunctionDef]) -> set[str]:
    """Collect the names that a function uses, directly or through other functions of its file."""
    reached = {function}
    pending = [function]
    while pending:
        name = pending.pop()
        if name in functions:
            new_names = _used_names(functions[name]) - reached
            reached |= new_names
            pending += new_names
    return reached


def _used_names(tree: ast.AST) -> set[str]:
    """Collect the variables and attributes that the code mentions."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Attribute):
            names.add(node.attr)
    return names


def _bound_names(tree: ast.Module) -> set[str]:
    """Collect the names that the file defines, imports or assigns."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _is_editable_install(module: str) -> bool:
    """Return whether an import hook finds the module, as it does for an editable install that is not on `sys.path`."""
    package = module.partition(".")[0]
    if module.endswith(".py") or not package.isidentifier():
        return False
    return any(finder.find_spec(package, None) for finder in sys.meta_path if finder is not PathFinder)


def _workload_error(message: str) -> SweepError:
    return SweepError(f"workload: {message}", "workload")
