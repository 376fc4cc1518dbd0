"""Derives from a training loop's source a test, valid before the forward pass, for whether this iteration steps.

An iteration is called a *turn* here.
"""

import ast
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.tuning.rank.proofs import known
from orchestrator.tuning.rank.proofs.program import Program, Scope, body_of, is_stored, nodes_in, word

_ARITHMETIC = (ast.Name, ast.Attribute, ast.Constant, ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.Subscript)


class Unknown(Exception):
    """The loop has no shape that is known to be safe."""


@dataclass
class Turn:
    """One turn of a loop that accumulates gradients, and the tests that tell on which turns they must be synced."""

    loop: ast.For | ast.While
    backward: ast.Call
    test: ast.expr | None = None
    """An expression that is true on the turns that step, or None where the step follows the loop."""
    guarded: Sequence[ast.stmt] = ()
    """The statements that run only on those turns."""
    final: ast.expr | None = None
    """An expression that is true on the loop's final turn, which is sure to make its backward pass."""
    counted: ast.expr | None = None
    """What `final` takes the length of."""


def last_turn(program: Program, scope: Scope, forward_line: int, step_line: int) -> Turn:
    """Return the tests for which iterations of the innermost loop around the forward pass must be synced.

    Raise `Unknown` if the loop has no shape that is known to be safe.
    """
    loops = [node for node in nodes_in(*body_of(scope)) if isinstance(node, ast.For | ast.While)]
    loop = next((loop for loop in reversed(loops) if _holds(loop, forward_line)), None)
    body = loop.body if loop else []
    first = next((statement for statement in body if _holds(statement, forward_line)), None)
    if not loop or not first:
        raise Unknown("the forward pass and the step are not in one function's loop")
    rest = body[body.index(first) :]
    certain_calls = [node for node in _certain(rest) if isinstance(node, ast.Call)]
    backward = next((call for call in certain_calls if word(call.func) == "backward"), None)
    if not backward or not any(_holds(call, forward_line) for call in certain_calls):
        raise Unknown(f"the loop at {program.place(loop)} is not seen to make both passes on every turn")
    turn = Turn(loop, backward)
    if _holds(loop, step_line):
        _find_guard(program, turn, rest, step_line)
    _find_final_turn(program, turn)
    return turn


def _holds(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def _certain(statements: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    """Yield the nodes that run whenever these statements do, so none under a condition."""
    for statement in statements:
        if isinstance(statement, ast.With) and not any("suppress" in ast.unparse(item) for item in statement.items):
            yield from _certain(statement.body)
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr):
            nodes = list(nodes_in(statement))
            if not any(isinstance(node, ast.IfExp | ast.BoolOp) for node in nodes):
                yield from nodes


def _find_guard(program: Program, turn: Turn, rest: Sequence[ast.stmt], step_line: int) -> None:
    """Set `turn.test` and `turn.guarded` from the `if` that guards the step, or raise `Unknown`.

    It is `if LAST: step()` or `if not LAST: continue`, after the backward pass. `rest` starts at the forward pass.
    """
    for number, statement in enumerate(rest):
        if not isinstance(statement, ast.If) or statement.lineno <= turn.backward.lineno:
            continue
        if isinstance(statement.body[-1], ast.Continue) and statement.body[-1].lineno < step_line:
            test: ast.expr = ast.UnaryOp(ast.Not(), statement.test)
            turn.guarded = [*statement.orelse, *rest[number + 1 :]]
        elif any(_holds(inner, step_line) for inner in statement.body):
            test = statement.test
            turn.guarded = statement.body
        else:
            continue
        test = _in_advance(program, test, rest[:number])
        is_boolean = isinstance(test, ast.Compare | ast.BoolOp | ast.Name | ast.UnaryOp)
        turn.test = test if is_boolean else ast.Call(ast.Name("bool"), [test], [])
        return
    raise Unknown(f"no test in the loop at {program.place(turn.loop)} is seen to guard the step")


def _find_final_turn(program: Program, turn: Turn) -> None:
    """Set `turn.final` and `turn.counted`, if the loop is over `range` or `enumerate` and cannot end early."""
    start: Any
    match turn.loop:
        case ast.For(ast.Name(index), ast.Call(ast.Name("range"), [total], [])):
            start = 0
            counted = None
        case ast.For(ast.Tuple([ast.Name(index), _]), ast.Call(ast.Name("enumerate"), [counted, *more], keywords)):
            starts = [*more, *(keyword.value for keyword in keywords)]
            start = getattr(starts[0], "value", None) if starts else 0
            total = ast.Call(ast.Name("len"), [counted], [])
        case _:
            return
    if start not in (0, 1) or any(_may_skip_the_final_pass(node, turn) for node in nodes_in(*turn.loop.body)):
        return
    if any(getattr(ancestor, "handlers", None) for ancestor in program.ancestors(turn.loop)):
        return  # The script goes on after an exception in the loop.
    number = ast.Name(index) if start else ast.BinOp(ast.Name(index), ast.Add(), ast.Constant(1))
    final = ast.Compare(number, [ast.Eq()], [total])
    try:
        if ast.unparse(_in_advance(program, final, turn.loop.body)) == ast.unparse(final):
            turn.final = final
            turn.counted = counted
    except Unknown:
        return


def _may_skip_the_final_pass(node: ast.AST, turn: Turn) -> bool:
    if isinstance(node, ast.Continue):
        return node.lineno < turn.backward.lineno
    return isinstance(node, ast.Break | ast.Return | ast.Raise | ast.Yield)


def _in_advance(program: Program, test: ast.expr, statements: Sequence[ast.stmt]) -> ast.expr:
    """Rewrite a test that follows these statements so that it gives the same answer before them.

    Plain assignments are substituted, last first. Anything else that might change a part of the test is an obstacle.
    """
    unknown = Unknown("the test that guards the step cannot be worked out before the forward pass")
    for statement in reversed(statements):
        substituted: ast.AST | None = None
        match statement:
            case ast.Assign([ast.Name() | ast.Attribute() as substituted], value):
                test = _replaced(test, substituted, value)
            case ast.AugAssign(ast.Name() | ast.Attribute() as substituted, operator, value):
                test = _replaced(test, substituted, ast.BinOp(substituted, operator, value))
        if _may_change(program, test, statement, substituted):
            raise unknown
    for node in ast.walk(test):
        is_length = isinstance(node, ast.Call) and word(node.func) == "len"
        if isinstance(node, ast.expr) and not (is_length or isinstance(node, _ARITHMETIC)):
            raise unknown  # It might do something, or depend on the loss.
    return test


def _may_change(program: Program, test: ast.expr, statement: ast.stmt, substituted: ast.AST | None) -> bool:
    """Return whether a statement, or code that it calls, may change a test's value.

    Its assignment to `substituted` is ignored, since that has been substituted into the test.
    """
    names = {word(node) for node in ast.walk(test)} - {"", "self", "len"}
    if any(word(function) in names and program.class_of(function) for function in program.functions):
        return True  # It may be a property.
    containers = _containers_in(test)
    holders = {word(node.value) for node in ast.walk(test) if isinstance(node, ast.Attribute)} - {"self"}
    scope = program.scope_of(statement)
    for node in program.reachable(nodes_in(statement)):
        if is_stored(node) and node is not substituted and _assigns_to(program, node, names, scope):
            return True
        if isinstance(node, ast.Call) and _may_mutate(node, containers, holders):
            return True
    return False


def _containers_in(test: ast.expr) -> set[str]:
    """Return the names whose length or items a test reads."""
    containers = set()
    for node in ast.walk(test):
        if isinstance(node, ast.Call):
            containers |= {word(argument) for argument in node.args}
        elif isinstance(node, ast.Subscript):
            containers.add(word(node.value))
    return containers


def _assigns_to(program: Program, target: ast.AST, names: set[str], scope: Scope) -> bool:
    """Tell whether a target is one of these names as `scope` sees them, or an attribute or item that may be."""
    name = word(target.value if isinstance(target, ast.Subscript) else target)
    if name not in names:
        return False
    if isinstance(target, ast.Name):
        return program.owner(program.scope_of(target), name) is program.owner(scope, name)
    return True


def _may_mutate(call: ast.Call, containers: set[str], holders: set[str]) -> bool:
    """Tell whether a call may change one of these objects: as its method, or by being given a container."""
    receiver = word(getattr(call.func, "value", None))
    if receiver in containers | holders and not known.only_reads(word(call.func)):
        return True
    return word(call.func) != "len" and any(word(argument) in containers for argument in call.args)


def _replaced(test: ast.expr, name: ast.expr, value: ast.expr) -> ast.expr:
    """Return a copy of a test with a value in place of a name."""

    class Replacing(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            return value if ast.unparse(node) == ast.unparse(name) else self.generic_visit(node)

    replaced: ast.expr = Replacing().visit(copy.deepcopy(test))
    return replaced
