"""The user's own source files that a job or script imports, found without running any."""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from orchestrator.decoding import decode
from orchestrator.sweep.script_line import script_file, script_words

MAX_FILES = 200


def script_entry(line: str, base_dir: Path) -> tuple[list[Path], list[Path]]:
    """The files that a script starts from, and the folders that its imports are sought in."""
    if name := script_file(line, base_dir):
        file = base_dir / Path(name).expanduser()
        return [file], [file.parent, base_dir]
    # Which of them trains is known only once the line has run, so all that it and its shell scripts name are taken.
    shells = shell_scripts(line, base_dir)
    text = " ".join([*script_words(line), *(decode(path.read_bytes()) or "" for path in shells)])
    files = _named(text, r"\.py", [base_dir, *(path.parent for path in shells)])
    for module in re.findall(r"(?:-m|--module) +([\w.]+)", text):
        files += _files_of(module, base_dir) + _files_of(f"{module}.__main__", base_dir)
    return files, [*(file.parent for file in files if file.name in text), base_dir]


def shell_scripts(line: str, base_dir: Path) -> list[Path]:
    """Those that the line names, and those that they name."""
    found = _named(line, r"\.sh", [base_dir])
    for path in found:  # It grows.
        found += [
            each
            for each in _named(decode(path.read_bytes()) or "", r"\.(?:sh|env)", [base_dir, path.parent])
            if each not in found
        ]
    return found


def _named(text: str, suffix: str, homes: Sequence[Path]) -> list[Path]:
    """A path may start with a variable, so where it leads nowhere, its later parts are tried."""
    found: dict[Path, None] = {}
    for name in re.findall(rf"[\w./-]*{suffix}\b", text):
        tails = [name, *(name[slash.end() :] for slash in re.finditer("/", name))]
        if path := next((home / tail for tail in tails for home in homes if (home / tail).is_file()), None):
            found[Path(os.path.normpath(path))] = None
    return list(found)


def sources(entries: Sequence[Path], roots: Sequence[Path]) -> dict[Path, ast.AST]:
    waiting = list(entries)
    found: dict[Path, ast.AST] = {}
    while waiting and len(found) < MAX_FILES:
        path = waiting.pop(0)
        if path in found:
            continue
        try:
            found[path] = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError):  # The trial reports it, in Python's own words.
            continue
        for name in imports(ast.walk(found[path])):
            level = len(name) - len(name.lstrip("."))
            homes = path.absolute().parents[level - 1 : level] if level else roots
            waiting += [file for home in homes for file in _files_of(name.lstrip("."), home)]
    return found


def imports(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            dots = "." * node.level
            if node.module:
                yield dots + node.module
            yield from (dots + ".".join(filter(None, (node.module, alias.name))) for alias in node.names)


def _files_of(module: str, root: Path) -> list[Path]:
    stem = root.joinpath(*module.split("."))
    return [path for path in (Path(f"{stem}.py"), stem / "__init__.py") if path.is_file()]
