"""Finds a user's job, and its framework, from the source alone: importing it would take seconds and run its code."""

import ast
import os
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from orchestrator.sweep.values import SweepError, quoted, suggestion
from orchestrator.workloads import WORKLOADS

_JOBS: dict[str, str] = {"TorchJob": "torch", "KerasJob": "tensorflow"}


def job_file(reference: str, base_dir: Path) -> Path | None:
    """The file that holds `file.py:function` or `package.module:function`, if it is on this machine."""
    module = reference.rpartition(":")[0]
    if module.endswith(".py"):
        path = base_dir / Path(module).expanduser()
        return path if os.path.isfile(path) else None  # noqa: PTH113 (`is_file` raises for a name that is too long)
    folders: list[str] = [str(base_dir), *sys.path]
    origin = None
    for part in module.split("."):
        spec = PathFinder.find_spec(part, folders) if part.isidentifier() else None
        if spec is None:
            return None
        origin, folders = spec.origin, list(spec.submodule_search_locations or ())
    return Path(origin) if origin else None


def job_framework(reference: str, base_dir: Path) -> str | None:
    """`torch` for a TorchJob, `tensorflow` for a KerasJob, None if the source does not say. Refuses a missing job."""
    module, colon, function = reference.rpartition(":")
    if not colon and reference.endswith(".py"):
        raise _refusal(f"name the function too, as in {reference}:build. A whole script goes under `script`.")
    if not colon:
        raise _refusal(
            f"no built-in is called {quoted(reference)}. {suggestion(reference, WORKLOADS)} "
            "Your own job is written file.py:function, and a Transformers model hf:config.json."
        )
    if not function.isidentifier():
        raise _refusal(f"{quoted(function)} is not a function's name. Write file.py:function.")
    path = job_file(reference, base_dir)
    if path is None and _installed_elsewhere(module):
        return None
    if path is None:
        raise _refusal(missing_file(module, base_dir))
    if path.suffix != ".py":
        return None
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise _refusal(f"{path}, line {error.lineno}: {error.msg}.") from None
    except (OSError, ValueError) as error:
        raise _refusal(f"{path} cannot be read: {error}") from None

    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if function not in functions and _bound_names(tree).isdisjoint({function, "*", "__getattr__"}):
        advice = suggestion(function, functions) if functions else "Define it, taking a Context and returning a job."
        raise _refusal(f"{module} has no function {function!r}. {advice}")
    return _framework(tree, functions, function)


def missing_file(name: str, base_dir: Path) -> str:
    if not name.endswith(".py"):
        return f"no module {quoted(name)} is installed, or in {base_dir}. For a file, write file.py:function."
    path = base_dir / name
    if base_dir != Path.cwd() and os.path.isfile(name):  # noqa: PTH113
        return f"{path} does not exist. Paths are relative to the sweep file, not to the current folder."
    neighbours = sorted(file.name for file in path.parent.glob("*.py"))[:20] if len(name) < 200 else []
    return f"{path} does not exist. {suggestion(path.name, neighbours) if neighbours else 'Check the path.'}"


def _framework(tree: ast.Module, functions: dict[str, ast.FunctionDef], function: str) -> str | None:
    """By the job class that the function, or those that it calls, names; else that the whole file names."""
    renamed = {node.asname: node.name for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname}
    reached: set[str] = set()
    pending = [function]
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += _used_names(functions[name]) if name in functions else []
    for names in (reached, _used_names(tree)):
        found = {_JOBS[job] for name in names if (job := renamed.get(name, name)) in _JOBS}
        if found:
            return found.pop() if len(found) == 1 else None
    imported = " ".join(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    keras_only = re.search(r"\b(keras|tf_keras|tensorflow)\b", imported) and not re.search(r"\btorch\b", imported)
    return "tensorflow" if keras_only else None


def _used_names(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    return {n.id for n in nodes if isinstance(n, ast.Name)} | {n.attr for n in nodes if isinstance(n, ast.Attribute)}


def _bound_names(tree: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _installed_elsewhere(module: str) -> bool:
    """Editable installs are found by a finder of their own, and not along `sys.path`."""
    top = module.partition(".")[0]
    finders = [finder for finder in sys.meta_path if finder is not PathFinder]
    return not module.endswith(".py") and top.isidentifier() and any(f.find_spec(top, None) for f in finders)


def _refusal(message: str) -> SweepError:
    return SweepError(f"workload: {message}", "workload")
