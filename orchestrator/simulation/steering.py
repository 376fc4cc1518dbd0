"""Finds, in the source, where a value that a line has just read steers the program.

The value is followed through assignments, and through `return` to the callers, as far as the loop that it was read
in: what is decided outside that loop does not change a step. It steers if it decides whether something is done or how
often, or gives a tensor its size. Logging does not steer, nor does a test for NaN, or one that only raises.
"""

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from orchestrator.hooks.call_source import tree_of

_WHATEVER_THE_VALUE = re.compile(r"isnan|isinf|isfinite|isinstance|is_tensor|len|size|numel|dim")
_SIZING = re.compile(r"range|(tensor_)?split|narrow|view|reshape|topk|repeat|expand|(new_)?(zeros|ones|empty)|arange")
_HARMLESS = re.compile(
    r"\w*(print|log|warn|write)\w*|info|debug|error|format|set_\w*(postfix|description)\w*|add_scalars?|append|exit"
    r"|m(in|ax)|abs|round|float|int|str|len|item|detach|time|perf_counter"
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
_LOOPS = (ast.For, ast.While)


class Place(NamedTuple):
    file: str
    line: int


@functools.lru_cache(maxsize=4096)
def steered_at(stack: tuple[Place, ...], trusted: frozenset[str] = frozenset()) -> Place | None:
    """Return the place that is steered by the value which the innermost of these places reads, or None.

    What the `trusted` files decide by the value is taken to be harmless, but they may hand it on.
    """
    for place in stack:
        around = _statements_around(place)
        if not around:
            continue
        function = next(node for node in reversed(around) if isinstance(node, _FUNCTIONS))
        loops = [node for node in around[around.index(function) :] if isinstance(node, _LOOPS)]
        flow = _Flow(loops[-1] if loops else function, place.line)
        line = flow.steered_line()
        if line and place.file not in trusted:
            return Place(place.file, line)
        if loops or not flow.is_returned():
            return None
    return None


def _statements_around(place: Place) -> list[ast.AST]:
    """Return the module and the statements that hold the line, the outermost first, or nothing if there are none."""
    tree = tree_of(place.file)
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt) and _holds(node, place.line)]
    return [tree, *statements] if statements else []


def _holds(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


class _Flow:
    """Where, within one loop or function, the value goes that is read on a line."""

    def __init__(self, scope: ast.AST, line: int) -> None:
        self._nodes = list(ast.walk(scope))
        self._line = line
        self._names: set[str] = set()
        before = -1
        while before < len(self._names):
            before = len(self._names)
            for node in self._nodes:
                self._names.update(self._assigned_by(node))

    def steered_line(self) -> int | None:
        for node in self._nodes:
            if isinstance(node, ast.If):
                steers = self._carries(node.test) and _does_something([*node.body, *node.orelse])
            elif isinstance(node, ast.IfExp):
                steers = self._carries(node.test) and _does_something([node.body, node.orelse])
            elif isinstance(node, ast.While):
                steers = self._carries(node.test)
            elif isinstance(node, ast.Slice):
                steers = any(self._has_name(bound) or self._reads(bound) for bound in (node.lower, node.upper) if bound)
            elif isinstance(node, ast.Call) and _SIZING.fullmatch(_called(node)):
                steers = any(self._has_name(argument) or self._reads(argument) for argument in node.args)
            else:
                continue
            if steers:
                return node.lineno
        return None

    def is_returned(self) -> bool:
        return any(isinstance(node, ast.Return) and node.value and self._carries(node.value) for node in self._nodes)

    def _assigned_by(self, node: ast.AST) -> Iterator[str]:
        """Yield the variables that get the value, or that are set according to it."""
        if isinstance(node, ast.If) and self._carries(node.test):
            sets = [inner for branch in (*node.body, *node.orelse) for inner in ast.walk(branch)]
        elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
            if not self._carries(node.value):
                return
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            sets = [inner for target in targets for inner in ast.walk(target)]
        else:
            return
        for target in sets:
            if isinstance(getattr(target, "ctx", None), ast.Store) and not isinstance(target, ast.Tuple):
                yield ast.unparse(target)

    def _carries(self, expression: ast.expr) -> bool:
        """Return whether the expression's result depends on the value."""
        on_the_line = any(_holds(part, self._line) for part in _parts(expression))
        return on_the_line or self._has_name(expression)

    def _has_name(self, expression: ast.expr) -> bool:
        variables = (part for part in _parts(expression) if isinstance(part, ast.Name | ast.Attribute | ast.Subscript))
        return any(ast.unparse(variable) in self._names for variable in variables)

    def _reads(self, expression: ast.expr) -> bool:
        """Return whether the expression is on the line, and turns a tensor into a number."""
        calls = (part for part in _parts(expression) if isinstance(part, ast.Call) and _holds(part, self._line))
        return any(_called(call) in ("item", "tolist", "int") for call in calls)


def _parts(expression: ast.AST) -> Iterator[ast.expr]:
    """Yield an expression and its parts, but for those whose result is the same for any finite number."""
    if isinstance(expression, ast.Call) and _WHATEVER_THE_VALUE.fullmatch(_called(expression)):
        return
    if isinstance(expression, ast.Attribute) and expression.attr in ("shape", "ndim", "dtype"):
        return
    if isinstance(expression, ast.Compare):
        with_itself = ast.dump(expression.left) == ast.dump(expression.comparators[0])
        if with_itself or isinstance(expression.ops[0], ast.Is | ast.IsNot):
            return
    if isinstance(expression, ast.expr) and not isinstance(expression, ast.UnaryOp | ast.BoolOp):
        yield expression
    for child in ast.iter_child_nodes(expression):
        yield from _parts(child)


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _does_something(branches: Sequence[ast.AST]) -> bool:
    """Return whether the branches leave the loop's usual course, or call more than logging and arithmetic."""
    for branch in branches:
        if isinstance(branch, ast.Raise):
            continue
        for node in ast.walk(branch):
            if isinstance(node, ast.Break | ast.Continue | ast.Return):
                return True
            if isinstance(node, ast.Call) and not _HARMLESS.fullmatch(_called(node)):
                return True
    return False
