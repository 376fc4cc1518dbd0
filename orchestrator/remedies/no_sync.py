"""Finds what tells a loop's last micro-batch, and has DDP sync only then."""

import ast
from collections.abc import Sequence
from typing import Any

import libcst as cst

from orchestrator.remedies.source import Source, Unsafe
from orchestrator.spec.tuning import Built


def write(source: Source, forward: cst.Call, built: Built) -> None:
    loop: Any = next((each for each in source.statements(forward) if isinstance(each, cst.For | cst.While)), None)
    if not loop or not built.name:
        raise Unsafe
    body = list(loop.body.body)
    first = next((each for each in source.statements(forward) if each in body), None)
    if not first:
        raise Unsafe

    def steps(statement: cst.CSTNode) -> bool:
        return bool(
            source.positions[statement].start.line <= built.facts["step_line"] <= source.positions[statement].end.line
        )

    later = body[body.index(first) :]
    if steps(loop):
        upto = next((number for number, each in enumerate(later) if steps(each)), 0)
        last = _stepping(
            [_parsed(source, each) for each in later[: upto + 1]],
            built.facts["step_line"] - source.positions[later[upto]].start.line,
        )
    else:
        last = _final_turn(_parsed(source, loop))
    source.insert(first, f"{built.name}.require_backward_grad_sync = {ast.unparse(last)}")


def _parsed(source: Source, statement: Any) -> ast.stmt:
    return ast.parse(source.code(statement.with_changes(leading_lines=()))).body[0]


def _stepping(statements: Sequence[ast.stmt], step_offset: int) -> ast.expr:
    """From `if LAST: step()` or `if not LAST: continue`, as it would have read before the first of these."""
    for number, statement in enumerate(statements):
        match statement:
            case ast.If(test, [ast.Continue()], []):
                return _known_before(ast.UnaryOp(ast.Not(), test), statements[:number])
            case ast.If(test, body) if (
                statement is statements[-1] and number and step_offset < (body[-1].end_lineno or 0)
            ):
                known = _known_before(test, statements[:number])
                return (
                    known
                    if isinstance(known, ast.Compare | ast.BoolOp | ast.Name)
                    else ast.Call(ast.Name("bool"), [known], [])
                )
    raise Unsafe


def _known_before(test: ast.expr, statements: Sequence[ast.stmt]) -> ast.expr:
    for statement in reversed(statements):
        match statement:
            case ast.Assign([name], value):
                test = _replaced(test, name, value)
            case ast.AugAssign(name, operator, value):
                test = _replaced(test, name, ast.BinOp(name, operator, value))
        bound = [each for each in ast.walk(statement) if isinstance(getattr(each, "ctx", None), ast.Store)]
        simple = isinstance(statement, ast.Assign | ast.AugAssign) and len(bound) == 1
        if not simple and {*map(ast.unparse, bound)} & {*map(ast.unparse, ast.walk(test))}:
            raise Unsafe
    if any(isinstance(each, ast.Call) and ast.unparse(each.func) != "len" for each in ast.walk(test)):
        raise Unsafe  # It might do something, or depend on the loss.
    return test


def _replaced(test: ast.expr, name: ast.expr, value: ast.expr) -> ast.expr:
    class Replacing(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            return value if ast.unparse(node) == ast.unparse(name) else self.generic_visit(node)

    replaced: ast.expr = Replacing().visit(test)
    return replaced


def _final_turn(loop: ast.stmt) -> ast.expr:
    """Of an inner loop, after which the step comes."""
    match loop:
        case ast.For(ast.Name(index), ast.Call(ast.Name("range"), [count], [])):
            total = ast.unparse(_known_before(count, []))
        case ast.For(ast.Tuple([ast.Name(index), _]), ast.Call(ast.Name("enumerate"), [ast.Name(batches)], [])):
            total = f"len({batches})"
        case _:
            raise Unsafe
    if any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(loop)):
        raise Unsafe
    return ast.Compare(
        ast.BinOp(ast.Name(index), ast.Add(), ast.Constant(1)), [ast.Eq()], [ast.parse(total, mode="eval").body]
    )
