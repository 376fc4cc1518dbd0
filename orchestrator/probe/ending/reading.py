"""Reads from a script's source which of its statements may train. It goes by names, and errs towards "may"."""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any

from orchestrator.trial.frames import is_users

_TRAINS = re.compile(
    r"\.?(backward|step|gradient|apply_gradients|minimize|optimize|run|main|launch|spawn"
    r"|(\w+_)?(fit|train|pretrain|finetune|fine_tune|learn)(_\w+)?)"
)
"""The calls of a library that may train. A method's name begins with a dot."""
_MENTION = re.compile(rb"backward\(|fit\(|train|GradientTape|learn\(")
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ONE_STEP = {".backward", ".step", ".gradient", ".apply_gradients", ".minimize"}

Functions = dict[str, list[str]]
"""For each of the user's functions, methods and classes: the names that calling it calls."""


def mentions_training(source: bytes) -> bool:
    return bool(_MENTION.search(source))


def marked(source: Any, path: str, module: str, is_script: bool = False) -> ast.Module | None:
    """The source's tree, with `with module.Training():` around what may train. All keeps its line and column.

    Nothing inside a loop is marked, nor the calls of a single step, which may be compiled. At the script's top level
    every call is, since that costs nothing.
    """
    if not isinstance(source, bytes) or not (is_script or mentions_training(source)):
        return None
    tree = ast.parse(source, path)
    functions = _functions_in([tree])

    def mark(body: list[ast.stmt], at_top: bool, in_a_loop: bool) -> None:
        for index, statement in enumerate(body):
            is_loop, blocks = isinstance(statement, _LOOPS), list(_blocks(statement))
            called = set(_called(statement))
            for block in blocks:
                if isinstance(statement, _DEFINITIONS):
                    mark(block, at_top=False, in_a_loop=False)
                else:
                    mark(block, at_top, in_a_loop or is_loop)
            if in_a_loop or not called or (blocks and not is_loop):
                continue
            if at_top or _may_train(called if is_loop else called - _ONE_STEP, functions):
                context = ast.parse(f"__import__({module!r}, fromlist=['Training']).Training()", mode="eval").body
                body[index] = ast.With([ast.withitem(context)], [statement])
                for node in (body[index], *ast.walk(context)):
                    ast.copy_location(node, statement)

    mark(tree.body, at_top=is_script, in_a_loop=False)
    return tree


def may_train_again(frames: Sequence[FrameType], left: FrameType) -> bool:
    """Whether any of these frames is in a loop, or has a statement ahead of it that may train.

    The frame `left` is at the first line of a statement that it has just finished.
    """
    ahead: list[ast.stmt] = []
    for frame in frames:
        repeats, later = _position(frame.f_code, frame.f_lineno or 0, finished=frame is left)
        if repeats:
            return True
        if is_users(frame.f_code.co_filename):
            ahead += later
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType}
    files |= {frame.f_code.co_filename for frame in frames}
    functions = _functions_in(_tree(file) for file in files if file and file.endswith(".py") and is_users(file))
    called = {name for statement in ahead for name in _called(statement)}
    mentioned = {node.id for statement in ahead for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return _may_train(called | (mentioned & functions.keys()), functions)  # A function can be handed to another.


def is_caught_on_purpose(error: BaseException, frames: Sequence[FrameType]) -> bool:
    """Whether its class is the user's own, and one of these frames' files has a handler that names it."""
    home = getattr(sys.modules.get(type(error).__module__), "__file__", None)
    if not home or not is_users(home):
        return False
    for file in {frame.f_code.co_filename for frame in frames}:
        for node in ast.walk(_tree(file)):
            if isinstance(node, ast.ExceptHandler) and node.type and type(error).__name__ in ast.unparse(node.type):
                return True
    return False


@functools.cache
def _tree(path: str) -> ast.Module:
    """Of the source as tracebacks show it, which in a tuning trial is the patched copy."""
    return ast.parse("".join(linecache.getlines(path)))


@functools.cache
def _position(code: CodeType, line: int, finished: bool) -> tuple[bool, tuple[ast.stmt, ...]]:
    """Whether the statement at this line is repeated in its function, and the statements that can run after it."""
    body = _tree(code.co_filename).body
    if not body:  # With no source to read, anything may follow.
        return True, ()
    repeats = False
    ahead: list[ast.stmt] = []
    while statement := next((each for each in body if _holds([each], line)), None):
        ahead += body[body.index(statement) + 1 :]
        inner = next((block for block in _blocks(statement) if _holds(block, line)), None)
        if inner is None or (finished and isinstance(statement, _LOOPS) and statement.lineno == line):
            repeats = repeats or (not finished and _repeats_inside(statement))
            break
        if isinstance(statement, _DEFINITIONS):
            repeats, ahead = False, []
        elif isinstance(statement, _LOOPS):
            repeats = repeats or inner is statement.body
        elif isinstance(statement, ast.Try):
            ahead += [each for block in _blocks(statement) if block[0].lineno > line for each in block]
        body = inner
    return repeats, tuple(ahead)


def _holds(block: list[ast.stmt], line: int) -> bool:
    return block[0].lineno <= line <= (block[-1].end_lineno or 0)


def _repeats_inside(statement: ast.stmt) -> bool:
    """A loop's own header, a comprehension or a `map` can call the same function again."""
    if isinstance(statement, _LOOPS) or "map" in _called(statement):
        return True
    return any(isinstance(node, _COMPREHENSIONS) for node in ast.walk(statement))


def _may_train(called: Iterable[str], functions: Functions) -> bool:
    """Follow these calls through the user's functions of the same names."""
    waiting, seen = list(called), set()
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        if name not in functions and _TRAINS.fullmatch(name):
            return True
        waiting += functions.get(name.removeprefix("."), ())
    return False


def _functions_in(trees: Iterable[ast.Module]) -> Functions:
    functions: Functions = {}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.ClassDef):
            special = [each for each in node.body if getattr(each, "name", "") in ("__init__", "__call__")]
            body = [statement for method in special for block in _blocks(method) for statement in block]
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            body = node.body
        else:
            continue
        functions.setdefault(node.name, []).extend(name for statement in body for name in _called(statement))
    return functions


def _called(node: ast.AST) -> Iterator[str]:
    """The last name of each call that running it makes."""
    if isinstance(node, _DEFINITIONS):
        return
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and not _only_sounds_like_training(node, node.func):
            yield f".{node.func.attr}"
        else:
            yield getattr(node.func, "id", "")
    for child in ast.iter_child_nodes(node):
        yield from _called(child)


def _only_sounds_like_training(call: ast.Call, method: ast.Attribute) -> bool:
    """As `subprocess.run(...)` and `model.train()` do, unlike `trainer.train()`."""
    if method.attr == "run":
        return ast.unparse(method.value) == "subprocess"
    if method.attr != "train" or call.keywords or call.args[1:]:
        return False
    return not re.search(r"train|runner|agent|engine|^self$", ast.unparse(method.value), re.IGNORECASE)


def _blocks(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    for part in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            if block := getattr(part, name, None):
                yield block
