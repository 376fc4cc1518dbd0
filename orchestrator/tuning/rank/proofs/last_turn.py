"""Reads from a training loop's source how to tell, before the forward pass, that this turn will step."""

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
    loop: ast.For | ast.While
    backward: ast.Call
    test: ast.expr | None = None
    """It holds on the turns that step. There is none where the step follows the loop."""
    guarded: Sequence[ast.stmt] = ()
    """The statements that run only on those turns."""
    final: ast.expr | None = None
    """It holds on the loop's final turn, which is sure to make its backward pass."""
    counted: ast.expr | None = None
    """What `final` takes the length of."""


def last_turn(program: Program, scope: Scope, forward_line: int, step_line: int) -> Turn:
    loops = [each for each in nodes_in(*body_of(scope)) if isinstance(each, ast.For | ast.While)]
    loop = next((each for each in reversed(loops) if _holds(each, forward_line)), None)
    first = next((each for each in loop.body if _holds(each, forward_line)), None) if loop else None
    if not loop or not first:
        raise Unknown("the forward pass and the step are not in one function's loop")
    rest = loop.body[loop.body.index(first) :]
    certain = list(_certain(rest))
    backward = next((each for each in certain if isinstance(each, ast.Call) and word(each.func) == "backward"), None)
    if not backward or not any(isinstance(each, ast.Call) and _holds(each, forward_line) for each in certain):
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
        if isinstance(statement, ast.With) and not any("suppress" in ast.unparse(each) for each in statement.items):
            yield from _certain(statement.body)
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr):
            nodes = list(nodes_in(statement))
            yield from () if any(isinstance(each, ast.IfExp | ast.BoolOp) for each in nodes) else nodes


def _find_guard(program: Program, turn: Turn, rest: Sequence[ast.stmt], step_line: int) -> None:
    """Look for `if LAST: step()` or `if not LAST: continue`, after the backward pass."""
    for number, statement in enumerate(rest):
        if not isinstance(statement, ast.If) or statement.lineno <= turn.backward.lineno:
            continue
        if isinstance(statement.body[-1], ast.Continue) and statement.body[-1].lineno < step_line:
            test: ast.expr = ast.UnaryOp(ast.Not(), statement.test)
            turn.guarded = [*statement.orelse, *rest[number + 1 :]]
        elif any(_holds(each, step_line) for each in statement.body):
            test, turn.guarded = statement.test, statement.body
        else:
            continue
        test = _in_advance(program, test, rest[:number])
        is_boolean = isinstance(test, ast.Compare | ast.BoolOp | ast.Name | ast.UnaryOp)
        turn.test = test if is_boolean else ast.Call(ast.Name("bool"), [test], [])
        return
    raise Unknown(f"no test in the loop at {program.place(turn.loop)} is seen to guard the step")


def _find_final_turn(program: Program, turn: Turn) -> None:
    match turn.loop:
        case ast.For(ast.Name(index), ast.Call(ast.Name("range"), [total], [])):
            start, counted = 0, None
        case ast.For(ast.Tuple([ast.Name(index), _]), ast.Call(ast.Name("enumerate"), [counted, *more], keywords)):
            start = next((getattr(each, "value", None) for each in (*more, *(each.value for each in keywords))), 0)  # type: ignore[assignment]
            total = ast.Call(ast.Name("len"), [counted], [])
        case _:
            return
    if start not in (0, 1) or any(_may_skip_the_final_pass(each, turn) for each in nodes_in(*turn.loop.body)):
        return
    if any(getattr(each, "handlers", None) for each in program.ancestors(turn.loop)):
        return  # The script goes on after an exception in the loop.
    number = ast.Name(index) if start else ast.BinOp(ast.Name(index), ast.Add(), ast.Constant(1))
    final = ast.Compare(number, [ast.Eq()], [total])
    try:
        if ast.unparse(_in_advance(program, final, turn.loop.body)) == ast.unparse(final):
            turn.final, turn.counted = final, counted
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
    parts = [node for node in ast.walk(test) if word(node)]
    names = {word(node) for node in parts} - {"self", "len"}
    sized = {word(each) for node in ast.walk(test) if isinstance(node, ast.Call) for each in node.args}
    sized |= {word(node.value) for node in ast.walk(test) if isinstance(node, ast.Subscript)}
    holders = {word(node.value) for node in parts if isinstance(node, ast.Attribute)} - {"self"}
    if any(word(function) in names and program.class_of(function) for function in program.functions):
        return True  # It may be a property.
    scope = program.scope_of(statement)
    for node in program.reachable(nodes_in(statement)):
        if is_stored(node) and node is not substituted:
            name = word(node.value if isinstance(node, ast.Subscript) else node)
            is_variable = isinstance(node, ast.Name)
            if name in names and (
                not is_variable or program.owner(program.scope_of(node), name) is program.owner(scope, name)
            ):
                return True
        if isinstance(node, ast.Call):
            receiver = word(getattr(node.func, "value", None))
            if receiver in sized | holders and not known.only_reads(word(node.func)):
                return True
            if word(node.func) != "len" and sized & {word(each) for each in node.args}:
                return True
    return False


def _replaced(test: ast.expr, name: ast.expr, value: ast.expr) -> ast.expr:
    class Replacing(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            return value if ast.unparse(node) == ast.unparse(name) else self.generic_visit(node)

    replaced: ast.expr = Replacing().visit(copy.deepcopy(test))
    return replaced
