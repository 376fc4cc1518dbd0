"""Reads the source around a call that is under way, to learn what its arguments were worked out from.

Values are followed by name alone: `args.gpus`, `config["gpus"]`, `config.get("gpus")` and `gpus` are all `gpus`.
"""

import ast
import functools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.hooks.origins import CallSpan
from orchestrator.trial.frames import is_users


@functools.cache
def tree_of(file: str) -> ast.Module:
    """Parse a file. One that cannot be read counts as empty."""
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])


def users_files() -> set[str]:
    """Return the user's Python files that this process has imported or is running."""
    # `getattr` would make a lazy module import itself.
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if isinstance(module, type(sys)))
    return {file for file in files if isinstance(file, str) and file.endswith(".py") and is_users(file)}


def call_at(span: CallSpan) -> ast.Call | None:
    """Return the call at this place in the source."""
    for node in ast.walk(tree_of(span.file)):
        if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == (span.end_line, span.end_byte):
            return node
    return None


def name_of(node: ast.AST) -> str | None:
    """Return the name by which an expression reads a value, or None if it does something else."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name))):
            return name
    return None


def names_in(node: ast.AST) -> Iterator[str]:
    """Yield the names that an expression reads. Of `args.gpus` that is `gpus`, and not `args`."""
    name = name_of(node)
    if name:
        yield name
        return
    if isinstance(node, ast.Call) and name_of(node.func) in ("get", "getenv") and node.args:
        yield ast.unparse(node.args[0]).strip("'")
        return
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):  # A method works on its object.
        yield from names_in(node.func.value)
    for child in ast.iter_child_nodes(node):
        yield from names_in(child)


def assignments_to(names: set[str], tree: ast.AST) -> Iterator[ast.expr]:
    """Yield each value that the file assigns to one of these names."""
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets, value):
                assigned = {name for target in targets for name in names_in(target)}
            case ast.AugAssign(target, value=value) | ast.AnnAssign(target, value=ast.expr() as value):
                assigned = set(names_in(target))
            case _:
                continue
        if assigned & names:
            yield value


def names_behind(expressions: Iterable[ast.AST], tree: ast.AST) -> set[str]:
    """Return the names that the expressions read, and those that the file works these out from in turn."""
    names: set[str] = set()
    found = {name for expression in expressions for name in names_in(expression)}
    while found - names:
        names |= found
        found = {name for value in assignments_to(names, tree) for name in names_in(value)}
    return names
