"""Finds the user's own source files that a job or script imports, without running any."""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.decoding import decode
from orchestrator.sweep.script_line import script_file, script_words
from orchestrator.trial.frames import PACKAGE

MAX_FILES = 200


class EntryFiles(NamedTuple):
    """The Python files that a job or script starts from, and the folders in which their imports are sought."""

    files: list[Path]
    import_folders: list[Path]


def script_entry(line: str, base_dir: Path) -> EntryFiles:
    """Find the Python files that a script's command line starts."""
    name = script_file(line, base_dir)
    if name:
        file = base_dir / Path(name).expanduser()
        return EntryFiles([file], [file.parent, base_dir])

    # Which file trains is known only once the line has run, so all that it and its shell scripts name are taken.
    shells = shell_scripts(line, base_dir)
    shell_texts = [decode(path.read_bytes()) or "" for path in shells]
    text = " ".join(script_words(line) + shell_texts)
    files = _files_named_in(text, r"\.py", [base_dir, *(path.parent for path in shells)])
    for module in re.findall(r"(?:-m|--module) +([\w.]+)", text):
        files += _module_files(module, base_dir)
        files += _module_files(f"{module}.__main__", base_dir)
    # Python puts a file's folder on the import path, but not that of a module run with -m.
    folders = [file.parent for file in files if file.name in text]
    return EntryFiles(files, [*folders, base_dir])


def shell_scripts(line: str, base_dir: Path) -> list[Path]:
    """Find the shell scripts that the line names, and the scripts and `.env` files that those name in turn."""
    scripts = _files_named_in(line, r"\.sh", [base_dir])
    for script in scripts:  # The list grows while it is walked.
        named = _files_named_in(decode(script.read_bytes()) or "", r"\.(?:sh|env)", [base_dir, script.parent])
        scripts += [path for path in named if path not in scripts]
    return scripts


def sources(entries: Sequence[Path], import_folders: Sequence[Path]) -> dict[Path, ast.AST]:
    """Parse the entry files and, breadth first, the files that they import from these folders."""
    pending = list(entries)
    trees: dict[Path, ast.AST] = {}
    while pending and len(trees) < MAX_FILES:
        path = pending.pop(0)
        if path in trees:
            continue
        try:
            trees[path] = ast.parse(path.read_bytes())
        except (OSError, SyntaxError, ValueError):  # The trial reports it, in Python's own words.
            continue
        for name in _imported_modules(ast.walk(trees[path])):
            module = name.lstrip(".")
            dots = len(name) - len(module)
            folders = path.absolute().parents[dots - 1 : dots] if dots else import_folders
            for folder in folders:
                pending += [file for file in _module_files(module, folder) if not file.is_relative_to(PACKAGE)]
    return trees


def imported_packages(nodes: Iterable[ast.AST]) -> set[str]:
    """Collect the top-level packages that these syntax nodes import."""
    return {module.partition(".")[0] for module in _imported_modules(nodes)}


def _imported_modules(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield every dotted name that may be an imported module. A relative import keeps its leading dots."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level
            if node.module:
                yield prefix + node.module
                prefix += f"{node.module}."
            for alias in node.names:
                yield prefix + alias.name


def _files_named_in(text: str, suffix_pattern: str, folders: Sequence[Path]) -> list[Path]:
    """Find the existing files with this suffix that shell text mentions."""
    files = []
    for name in re.findall(rf"[\w./-]*{suffix_pattern}\b", text):
        path = _locate(name, folders)
        if path and path not in files:
            files.append(path)
    return files


def _locate(name: str, folders: Sequence[Path]) -> Path | None:
    """Find a file in one of the folders. Its path may begin with a variable, so leading parts are dropped in turn."""
    while name:
        for folder in folders:
            if (folder / name).is_file():
                return Path(os.path.normpath(folder / name))
        name = name.partition("/")[2]
    return None


def _module_files(module: str, folder: Path) -> list[Path]:
    stem = folder.joinpath(*module.split("."))
    candidates = (Path(f"{stem}.py"), stem / "__init__.py")
    return [path for path in candidates if path.is_file()]
