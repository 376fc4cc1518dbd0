"""Reads from a script's source which of its statements may train. It goes by names, and errs towards "may"."""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from types import CodeType, FrameType, ModuleType

from orchestrator.trial.frames import is_users

_TRAINS = re.compile(
    r"\.?(backward|step|replay|gradient|apply_gradients|minimize|optimize|run|main|launch|spawn"
    r"|(\w+_)?(fit|train|pretrain|finetune|fine_tune|learn)(_\w+)?)"
)
"""The calls of a library that may train. A method's name begins with a dot."""
_MENTION = re.compile(rb"backward\(|fit\(|train|GradientTape|learn\(")
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
ONE_STEP = {".backward", ".step", ".replay", ".gradient", ".apply_gradients", ".minimize"}

Functions = dict[str, list[str]]
"""For each of the user's functions, methods and classes: the names that calling it calls."""


def mentions_training(source: bytes) -> bool:
    return bool(_MENTION.search(source))


def mark_training(tree: ast.Module, module: str, is_script: bool) -> None:
    """Wrap each statement that may train in `with module.Training():`, keeping its position.

    Nothing inside a loop is marked, nor the calls of a single step, which may be compiled. At the script's top level
    every call is, since that costs nothing.
    """
    functions = functions_in([tree])

    def mark(body: list[ast.stmt], at_top: bool, in_a_loop: bool) -> None:
        for index, statement in enumerate(body):
            needs_mark = not in_a_loop and _needs_mark(statement, at_top, functions)
            for block in blocks(statement):
                if isinstance(statement, _DEFINITIONS):
                    mark(block, at_top=False, in_a_loop=False)
                else:
                    mark(block, at_top, in_a_loop or isinstance(statement, _LOOPS))
            if needs_mark:
                body[index] = _inside_training_block(statement, module)

    mark(tree.body, at_top=is_script, in_a_loop=False)


def _needs_mark(statement: ast.stmt, at_top: bool, functions: Functions) -> bool:
    """Return whether to wrap a statement in `with Training():`. Of an `if`, `with` or `try`, only parts are wrapped."""
    is_loop = isinstance(statement, _LOOPS)
    called = set(calls(statement))
    if not called or (any(blocks(statement)) and not is_loop):
        return False
    return at_top or may_train(called if is_loop else called - ONE_STEP, functions)


def _inside_training_block(statement: ast.stmt, module: str) -> ast.With:
    context = ast.parse(f"__import__({module!r}, fromlist=['Training']).Training()", mode="eval").body
    block = ast.With([ast.withitem(context)], [statement])
    for node in (block, *ast.walk(context)):
        ast.copy_location(node, statement)
    return block


def may_train_again(frames: Sequence[FrameType], left: FrameType, in_loops_only: bool) -> bool:
    """Return whether any of these frames is in a loop or, unless `in_loops_only`, has a statement ahead that may train.

    The frame `left` is at the first line of a statement that it has just finished.
    """
    ahead: list[ast.stmt] = []
    for frame in frames:
        repeats, later = _position(frame.f_code, frame.f_lineno or 0, finished=frame is left)
        if repeats:
            return True
        if is_users(frame.f_code.co_filename) and not in_loops_only:
            ahead += later
    functions = functions_in(map(_tree, _users_files(frames)))
    called: set[str] = set()
    for statement in ahead:
        called.update(calls(statement))
        # A function that is only named may be handed to another, which calls it.
        called |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id in functions}
    return may_train(called, functions)


def _users_files(frames: Sequence[FrameType]) -> list[str]:
    """Return the user's Python files that are imported, or that these frames run."""
    files = {vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType}
    files |= {frame.f_code.co_filename for frame in frames}
    return [file for file in files if file and file.endswith(".py") and is_users(file)]


def is_caught_on_purpose(error: BaseException, frames: Sequence[FrameType]) -> bool:
    """Return whether the error's class is defined by the user, and named by an `except` in these frames' files."""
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
    """Parse a file as tracebacks show it, which in a tuning trial is the patched copy."""
    return ast.parse("".join(linecache.getlines(path)))


@functools.cache
def _position(code: CodeType, line: int, finished: bool) -> tuple[bool, tuple[ast.stmt, ...]]:
    """Return whether the statement at this line is repeated in its function, and the statements that can follow it.

    It descends through the blocks that hold the line. Each adds the statements after it, a loop makes the line repeat,
    and a definition starts afresh, since what surrounds a function does not run after its body.
    """
    body = _tree(code.co_filename).body
    if not body:  # With no source to read, anything may follow.
        return True, ()
    repeats = False
    ahead: list[ast.stmt] = []
    while statement := next((candidate for candidate in body if _holds([candidate], line)), None):
        ahead += body[body.index(statement) + 1 :]
        inner = next((block for block in blocks(statement) if _holds(block, line)), None)
        if inner is None or (finished and isinstance(statement, _LOOPS) and statement.lineno == line):
            repeats = repeats or (not finished and _repeats_inside(statement))
            break
        if isinstance(statement, _DEFINITIONS):
            repeats, ahead = False, []
        elif isinstance(statement, _LOOPS):
            repeats = repeats or inner is statement.body
        elif isinstance(statement, ast.Try):
            ahead += chain.from_iterable(block for block in blocks(statement) if block[0].lineno > line)
        body = inner
    return repeats, tuple(ahead)


def _holds(block: list[ast.stmt], line: int) -> bool:
    return block[0].lineno <= line <= (block[-1].end_lineno or 0)


def _repeats_inside(statement: ast.stmt) -> bool:
    """Return whether the statement can make a call again, as a loop's header, a comprehension or a `map` can."""
    if isinstance(statement, _LOOPS) or "map" in calls(statement):
        return True
    return any(isinstance(node, _COMPREHENSIONS) for node in ast.walk(statement))


def may_train(called: Iterable[str], functions: Functions) -> bool:
    """Return whether these calls lead to one that may train, through the user's functions of the same names."""
    return any(name not in functions and _TRAINS.fullmatch(name) for name in reached(called, functions))


def reached(called: Iterable[str], functions: Functions) -> set[str]:
    """Return these calls, and all that they lead to through the user's functions of the same names."""
    waiting = list(called)
    seen = set()
    while waiting:
        name = waiting.pop()
        if name not in seen:
            seen.add(name)
            waiting += functions.get(name.removeprefix("."), ())
    return seen


def functions_in(trees: Iterable[ast.Module]) -> Functions:
    """Map each function and class that the trees define to the names that calling it calls."""
    functions: Functions = {}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.ClassDef):
            special = [member for member in node.body if getattr(member, "name", "") in ("__init__", "__call__")]
            body = [statement for method in special for statement in getattr(method, "body", ())]
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            body = node.body
        else:
            continue
        functions.setdefault(node.name, []).extend(name for statement in body for name in calls(statement))
    return functions


def calls(node: ast.AST) -> Iterator[str]:
    """Yield the last name of each call that running the node makes."""
    if isinstance(node, _DEFINITIONS):
        return
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and not _only_sounds_like_training(node, node.func):
            yield f".{node.func.attr}"
        else:
            yield getattr(node.func, "id", "")
    for child in ast.iter_child_nodes(node):
        yield from calls(child)


def _only_sounds_like_training(call: ast.Call, method: ast.Attribute) -> bool:
    """Return True for the likes of `subprocess.run(...)` and `model.train()`, and False for `trainer.train()`."""
    if method.attr == "run":
        return ast.unparse(method.value) == "subprocess"
    if method.attr != "train" or call.keywords or call.args[1:]:
        return False
    return not re.search(r"train|runner|agent|engine|^self$", ast.unparse(method.value), re.IGNORECASE)


def blocks(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    for part in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            if block := getattr(part, name, None):
                yield block
