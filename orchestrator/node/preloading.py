"""The installed libraries that a script imports as it starts, which a launcher can import once for all its trials."""

import ast
import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path
from typing import Any

from orchestrator.spec.launch import RANK_VARIABLES, Launch
from orchestrator.trial.frames import is_users

# They read at import whether to go online, and only the trial tells them not to.
TRACKERS = ("wandb", "mlflow", "comet_ml", "clearml", "neptune")
# These ask again when it matters, or are told by the probe.
_READ_IT_AGAIN = (
    "torch",
    "transformers",
    "accelerate",
    "deepspeed",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
)
_CHANGES_IMPORTS = re.compile(r"environ\[.*\] =|environ\.(setdefault|update)|putenv|load_dotenv|setup_root|sys\.path\b")


def libraries(launch: Launch, folder: Path) -> list[str]:
    """As `module` or `module:name`, up to the first line that changes what an import would find or do."""
    home = folder / launch.cwd
    if launch.argv[0] == "-m":
        roots = [str(home)]
        file = _file_of(f"{launch.argv[1]}.__main__", roots) or _file_of(launch.argv[1], roots)
    else:
        file = home / Path(launch.argv[0]).expanduser()
        roots = [str(file.parent)]
    roots += [str(home / entry) for entry in launch.env.get("PYTHONPATH", "").split(":") if entry]
    return list(dict.fromkeys(takewhile(bool, _imports(file, roots, set())))) if file else []


@contextlib.contextmanager
def forgetting_if_it_reads_a_rank(module: str) -> Iterator[None]:
    """A library that reads its rank at import would keep having none, so each rank must import it again.

    One that another library has imported stays: that would hold on to the first copy of its classes.
    """
    readers: set[str] = set()
    library = module.partition(".")[0]
    ours_to_forget = library not in (*sys.modules, *_READ_IT_AGAIN)
    kind, original = type(os.environ), type(os.environ).__getitem__

    def read(environ: Any, name: str) -> Any:
        if name in RANK_VARIABLES:
            callers = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in traceback.walk_stack(None))
            readers.add(next((top for top in callers if top not in (*sys.stdlib_module_names, "orchestrator")), ""))
        return original(environ, name)

    kind.__getitem__ = read  # type: ignore[method-assign]
    try:
        yield
    finally:
        kind.__getitem__ = original  # type: ignore[method-assign]
    if ours_to_forget and library in readers:
        for name in [name for name in sys.modules if name.partition(".")[0] == library]:
            del sys.modules[name]


def forget_unfinished_packages() -> None:
    """A package whose import failed leaves its finished parts behind, and a second import would not find them in it."""
    for name in sorted(sys.modules):
        parent = name.rpartition(".")[0]
        if parent and parent not in sys.modules and getattr(sys.modules[name], "__name__", None) == name:
            del sys.modules[name]


def _imports(file: Path, roots: Sequence[str], seen: set[Path]) -> Iterator[str]:
    """In the order in which they run, through the user's own modules. An empty name marks where to stop."""
    seen.add(file)
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):  # The trial reports it, in Python's own words.
        return
    for statement in statements:
        if isinstance(statement, ast.Import):
            wanted = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            wanted = [f"{statement.module}:{alias.name}" for alias in statement.names]
        else:
            runs_now = not isinstance(statement, ast.FunctionDef | ast.ClassDef)
            wanted = [""] if runs_now and _CHANGES_IMPORTS.search(ast.unparse(statement)) else []
        for name in wanted:
            module, top = name.partition(":")[0], re.split("[.:]", name)[0]
            origin = _file_of(module, roots) or _file_of(top, roots)
            if origin and is_users(str(origin)):
                yield from _imports(origin, roots, seen) if origin not in seen else ()
            elif not name or (origin and top not in TRACKERS):
                yield name


def _file_of(module: str, roots: Sequence[str]) -> Path | None:
    """Found without importing its parents."""
    folders, origin = [*roots, *sys.path], None
    for part in module.split("."):
        if not (part and (spec := PathFinder.find_spec(part, folders))):
            return None
        origin, folders = spec.origin, list(spec.submodule_search_locations or ())
    return Path(origin) if origin else None
