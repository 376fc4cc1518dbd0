"""The installed libraries that a script imports as it starts, which a launcher can import once for all its trials."""

import ast
import contextlib
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path
from typing import Any

from orchestrator.spec.launch import RANK_VARIABLES, STARTER_VARIABLES, Launch
from orchestrator.trial.frames import is_users

# They read at import whether to go online, and only the trial tells them not to.
TRACKERS = ("wandb", "mlflow", "comet_ml", "clearml", "neptune")
# These read their rank again when it matters, or are told it by the probe.
_READ_IT_AGAIN = (
    "torch",
    "transformers",
    "accelerate",
    "deepspeed",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
)
_TELL_A_RANK = set(RANK_VARIABLES).union(*STARTER_VARIABLES.values())
_CHANGES_IMPORTS = re.compile(r"environ\[.*\] =|environ\.(setdefault|update)|putenv|load_dotenv|setup_root|sys\.path\b")
_STOP = ""
"""Stands among the imports for a statement that changes what later imports would find or do."""


def libraries(launch: Launch, folder: Path) -> list[str]:
    """List the libraries that the script imports as it starts, each as `module` or `module:name`.

    The list ends at the first statement that changes what an import would find or do, such as setting a variable.
    """
    home = folder / launch.cwd
    if launch.argv[0] == "-m":
        roots = [str(home)]
        file = _file_of(f"{launch.argv[1]}.__main__", roots) or _file_of(launch.argv[1], roots)
    else:
        file = home / Path(launch.argv[0]).expanduser()
        roots = [str(file.parent)]
    roots += [str(home / entry) for entry in launch.env.get("PYTHONPATH", "").split(":") if entry]
    if not file:
        return []
    names = takewhile(lambda name: name != _STOP, _imports(file, roots, seen=set()))
    return list(dict.fromkeys(names))


@contextlib.contextmanager
def forgetting_if_it_reads_a_rank(module: str) -> Iterator[None]:
    """Wrap a library's import, and drop it from `sys.modules` afterwards if it read a rank variable.

    The launcher has no rank, and such a library would remember that, so each rank must import it again. A library
    that another has imported before stays, since that one would hold on to the first copy of its classes.
    """
    readers: set[str] = set()
    library = module.partition(".")[0]
    may_forget = library not in (*sys.modules, *_READ_IT_AGAIN)
    environ_class = type(os.environ)
    original = environ_class.__getitem__

    def read(environ: Any, name: str) -> Any:
        if name in _TELL_A_RANK:
            readers.add(_calling_library())
        return original(environ, name)

    environ_class.__getitem__ = read  # type: ignore[method-assign]
    try:
        yield
    finally:
        environ_class.__getitem__ = original  # type: ignore[method-assign]
    if may_forget and library in readers:
        for name in list(sys.modules):
            if name.partition(".")[0] == library:
                del sys.modules[name]


def _calling_library() -> str:
    """Name the package of the innermost caller that is neither ours nor in the standard library."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        package: str = frame.f_globals.get("__name__", "").partition(".")[0]
        if package != "orchestrator" and package not in sys.stdlib_module_names:
            return package
    return ""


def forget_unfinished_packages() -> None:
    """Drop the submodules that a failed import has left behind. A second import would not bind them again."""
    for name in sorted(sys.modules):
        parent = name.rpartition(".")[0]
        if parent and parent not in sys.modules and getattr(sys.modules[name], "__name__", None) == name:
            del sys.modules[name]


def _imports(file: Path, roots: Sequence[str], seen: set[Path]) -> Iterator[str]:
    """Yield the libraries that a file imports at its top level, in order, following the user's own modules."""
    if file in seen:
        return
    seen.add(file)
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):  # The trial reports it, in Python's own words.
        return
    for statement in statements:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                yield from _libraries_behind(alias.name, roots, seen)
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            for alias in statement.names:
                yield from _libraries_behind(f"{statement.module}:{alias.name}", roots, seen)
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            continue
        elif _CHANGES_IMPORTS.search(ast.unparse(statement)):
            yield _STOP


def _libraries_behind(name: str, roots: Sequence[str], seen: set[Path]) -> Iterator[str]:
    """Yield the imported name if it is an installed library's, and what it imports if it is the user's module."""
    module = name.partition(":")[0]
    package = module.partition(".")[0]
    origin = _file_of(module, roots) or _file_of(package, roots)
    if not origin:
        return
    if is_users(str(origin)):
        yield from _imports(origin, roots, seen)
    elif package not in TRACKERS:
        yield name


def _file_of(module: str, roots: Sequence[str]) -> Path | None:
    """Find a module's file without importing its parent packages."""
    folders = [*roots, *sys.path]
    origin = None
    for part in module.split("."):
        spec = PathFinder.find_spec(part, folders) if part else None
        if not spec:
            return None
        origin = spec.origin
        folders = list(spec.submodule_search_locations or ())
    return Path(origin) if origin else None
