"""The installed libraries that a script imports as it starts, which a launcher can import once for all its trials."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path

from orchestrator.node.child import is_users
from orchestrator.spec.launch import Launch

# They read at import whether to go online, and only the trial tells them not to.
TRACKERS = ("wandb", "mlflow", "comet_ml", "clearml", "neptune")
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
