"""Recognises how training loops spell their tests: counters, their ranges, and conditions that can change."""

import ast
import copy
import re
from collections.abc import Iterable

from orchestrator.probe.ending import reading

_STEPS = re.compile(r"step|iter|batch|idx|update|count|episode|round|^\(?(i|it)\b", re.IGNORECASE)
_LEN_OF_LOADER = re.compile(r"len\([\w.]*(loader|dl)\w*\)", re.IGNORECASE)
_ARITHMETIC = {"len", "int", "round", "ceil", "floor", "max", "min"}
_DECIDES = re.compile(r"(^|\.)(is_(best|better|due|time)|should_|time_to_)|improved")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_PURE = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.BinOp, ast.operator, ast.expr_context)


def remainder_test(node: ast.expr, is_test: bool) -> tuple[ast.BinOp, ast.expr, bool] | None:
    """Read `a % b == c` and its likes. Return the modulo, the remainder, and whether they are to be equal."""
    if _is_modulo(node) and is_test:
        assert isinstance(node, ast.BinOp)
        return node, ast.Constant(0), False
    if not isinstance(node, ast.Compare) or len(node.ops) > 1:
        return None
    operator, sides = node.ops[0], (node.left, node.comparators[0])
    for modulo, other in (sides, sides[::-1]):
        if isinstance(modulo, ast.BinOp) and _is_modulo(modulo):
            if isinstance(operator, ast.Eq | ast.NotEq):
                return modulo, other, isinstance(operator, ast.Eq)
            if isinstance(operator, ast.Gt) and modulo is node.left and ast.unparse(other) == "0":
                return modulo, other, False
    return None


def _is_modulo(node: ast.expr) -> bool:
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)):
        return False
    return not isinstance(node.left, ast.Constant | ast.JoinedStr)  # That would be text being formatted.


def is_negated(test: ast.expr) -> bool:
    """Return whether a test holds where a counter is not due, as in `if step % every: return`."""
    if isinstance(test, ast.BoolOp):
        return any(map(is_negated, test.values))
    found = remainder_test(test, is_test=True)
    return bool(found and not found[2])


def stops(body: list[ast.stmt], in_a_loop: bool) -> bool:
    """Return whether a branch always ends its loop or the program."""
    last = body[-1]
    if isinstance(last, ast.Break | ast.Raise) or (in_a_loop and isinstance(last, ast.Return)):
        return True
    return isinstance(last, ast.Expr) and bool({"exit", ".exit", "._exit", "quit"} & set(reading.calls(last)))


def what_it_counts(counter: str) -> str:
    if _STEPS.search(counter):
        return "steps"
    return "epochs" if re.search(r"epoch|^\(?ep?\b", counter, re.IGNORECASE) else ""


def turns_left(counter: ast.expr, loops: list[ast.For | ast.While]) -> ast.expr:
    """Return an expression for the turns that are left of the `range` which the counter follows, or one for None."""
    if isinstance(counter, ast.BinOp) and isinstance(counter.op, ast.Add | ast.Sub):
        counter = counter.left if isinstance(counter.right, ast.Constant) else counter
    for loop in reversed(loops):
        if isinstance(loop, ast.For) and isinstance(counter, ast.Name) and ast.unparse(loop.target) == counter.id:
            call = loop.iter
            if isinstance(call, ast.Call) and ast.unparse(call.func) == "range" and call.args:
                stop = call.args[:2][-1]
                if all(isinstance(part, _PURE) for part in ast.walk(stop)) and not names(stop) & assigned([loop]):
                    return ast.BinOp(_without_position(stop), ast.Sub(), ast.Name(counter.id, ast.Load()))
    return ast.Constant(None)


def _without_position(expression: ast.expr) -> ast.expr:
    """Return a copy that takes the line of wherever it is put."""
    copied = copy.deepcopy(expression)
    for node in ast.walk(copied):
        for name in ("lineno", "end_lineno", "col_offset", "end_col_offset"):
            vars(node).pop(name, None)
    return copied


def can_change(test: ast.expr, changing: set[str], parameters: set[str]) -> bool:
    """Return whether a test is a flag that the loop sets, asks for a decision, or compares what changes."""
    if isinstance(test, ast.BoolOp):
        return any(can_change(value, changing, parameters) for value in test.values)
    if isinstance(test, ast.Name | ast.Attribute):
        return ast.unparse(test) in changing or bool(_DECIDES.search(ast.unparse(test)))
    if isinstance(test, ast.Call):
        called = ast.unparse(test.func)
        return called.removesuffix(".item") in changing or bool(_DECIDES.search(called))
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq):  # as in `step == next_evaluation`
        return all(ast.unparse(side) in changing for side in (test.left, *test.comparators))
    if not (isinstance(test, ast.Compare) and any(isinstance(operator, _ORDERINGS) for operator in test.ops)):
        return False
    if remainder_test(test, is_test=True):
        return False
    sides = [test.left, *test.comparators]
    is_switch = any(isinstance(side, ast.Constant) for side in sides)  # as in `save_every > 0`
    return bool(names(test) & changing) or (not is_switch and bool({*map(ast.unparse, sides)} & parameters))


def assigned(statements: Iterable[ast.stmt]) -> set[str]:
    """Return the variables and attributes that these statements set."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store)
    }


def names(node: ast.AST) -> set[str]:
    return {ast.unparse(part) for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute)}


def names_from_len(tree: ast.Module) -> set[str]:
    """Return the variables that are worked out from the `len` of what may be a loader."""
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    derived: set[str] = set()
    for assignment in sorted(assignments, key=lambda node: node.lineno):
        if is_from_len(assignment.value, derived) and _is_arithmetic(assignment.value):
            derived |= assigned([assignment])
    return derived


def _is_arithmetic(expression: ast.expr) -> bool:
    """Return whether an expression calls nothing but rounding and the like. A scheduler that takes a length is none."""
    return {name.lstrip(".") for name in reading.calls(expression)} <= _ARITHMETIC


def is_from_len(expression: ast.expr, derived: set[str]) -> bool:
    return bool(_LEN_OF_LOADER.search(ast.unparse(expression)) or names(expression) & derived)
