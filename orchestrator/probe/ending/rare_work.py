"""Reads the user's loops for rare work, and compiles their tests so that a profile can follow them.

Three things are marked. `step % every == 0`, however it is spelled, becomes a call that the profile can make hold. Any
other test that can change as training goes on, and that guards heavy work, reports whether it held. And an inner loop
that heavy work follows reports whether it ever ended. Until a counter is forced, the code does what it did.
"""

import ast
import builtins
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from orchestrator.patching import on_import
from orchestrator.probe.ending import reading, syntax
from orchestrator.profiling.branches import Branches
from orchestrator.profiling.counters import Mark
from orchestrator.spec.recurring import Form

DUE, TESTED, LEAVING = "__orchestrator_due__", "__orchestrator_tested__", "__orchestrator_leaving__"
"""The built-in functions that marked code calls. `torch.compile` can trace these, but not an import."""

_HEAVY = re.compile(
    r"save|checkpoint|ckpt|dump|export|upload|push_to|eval(?!$)|valid|(^|[._])(val|test)(_|$)|infer|predict|generat"
    r"|sampl(e_|ing)|no_grad|plot|visuali|sleep|barrier|all_gather|^\.?collect$",
    re.IGNORECASE,
)
_PERIOD = re.compile(r"every|interval|freq|period", re.IGNORECASE)
_PER_SAMPLE = ("forward", "call", "__getitem__", "__iter__", "__next__", "__len__")
_COMPILED = re.compile(r"jit|script|compile|tf\.function|vectorize")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.While)


def install(branches: Branches, leaving: Callable[[], None]) -> None:
    """Have marked code report to `branches`, and call `leaving` before it breaks out of a training loop."""
    compiling: list[Callable[[], bool]] = [bool]
    on_import("torch", lambda torch: compiling.append(torch.compiler.is_compiling))

    def due(mark: tuple[Any, ...], value: Any, modulus: Any, remainder: Any, left: Any) -> Any:
        if compiling[-1]() or not all(isinstance(one, numbers.Integral) for one in (value, modulus, remainder)):
            return value % modulus == remainder
        if not 0 <= remainder < modulus:
            return value % modulus == remainder
        return branches.due(mark, int(value), int(modulus), int(remainder), left if isinstance(left, int) else None)

    def tested(mark: tuple[Any, ...], outcome: Any) -> Any:
        if compiling[-1]():
            return outcome
        held = bool(outcome)
        branches.tested(mark, held)
        return held

    def before_break() -> None:
        if not compiling[-1]():
            leaving()

    vars(builtins).update({DUE: due, TESTED: tested, LEAVING: before_break})


def may_hold_branches(source: bytes) -> bool:
    return b"%" in source or b"save" in source


def mark(tree: ast.Module, path: str) -> None:
    """Rewrite the tests of one of the user's files in place. Every line keeps its number."""
    _Marker(tree, path).block(tree.body, [], set())
    ast.fix_missing_locations(tree)


class _Marker:
    def __init__(self, tree: ast.Module, path: str) -> None:
        self._path = path
        self._functions = reading.functions_in([tree])
        self._from_len = syntax.names_from_len(tree)
        self._may_train: dict[ast.stmt, bool] = {}

    def block(self, body: list[ast.stmt], loops: list[ast.For | ast.While], parameters: set[str]) -> None:
        """Mark a list of statements. `loops` are those around it in its function, which has these `parameters`."""
        for statement in body:
            if isinstance(statement, _FUNCTIONS):
                decorators = " ".join(map(ast.unparse, statement.decorator_list))
                if statement.name not in _PER_SAMPLE and not _COMPILED.search(decorators):
                    self.block(statement.body, [], {argument.arg for argument in statement.args.args})
                continue
            self._statement(statement, loops, parameters)
            inner_loops = [*loops, statement] if isinstance(statement, _LOOPS) else loops
            for inner in reading.blocks(statement):
                self.block(inner, inner_loops, parameters)
            if isinstance(statement, _LOOPS):
                self._mark_end_of_inner_loop(statement.body)
        if body and isinstance(body[-1], ast.Break) and self._trains(loops[-1:]):
            body.insert(-1, _as_statement(_call(LEAVING), body[-1]))

    def _statement(self, statement: ast.stmt, loops: list[ast.For | ast.While], parameters: set[str]) -> None:
        in_training = self._trains(loops)
        if isinstance(statement, ast.If):
            is_heavy = self._is_heavy(statement.body)
            stops = syntax.stops(statement.body, in_a_loop=bool(loops))
            if stops and not syntax.is_negated(statement.test):
                return
            text = ast.unparse(statement.test)
            if is_heavy and not stops and not self._trains(statement.body):
                changing = syntax.assigned([*loops, *statement.body])
                statement.test = self._with_conditions(statement.test, changing, parameters)
            statement.test = self._with_counters(statement.test, text, loops, in_training or is_heavy, is_test=True)
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr) and statement.value:
            statement.value = self._with_counters(statement.value, "", loops, in_training, is_test=False)

    def _with_counters(
        self, node: ast.expr, text: str, loops: list[ast.For | ast.While], is_likely: bool, is_test: bool
    ) -> ast.expr:
        """Return the expression with a call for each test of a remainder. With `is_test`, only its truth matters.

        Unless it `is_likely` to be the loop's, the names must say that it is about steps or a period. `text` is that of
        the whole test, if there is one.
        """
        if isinstance(node, ast.BoolOp):
            node.values = [self._with_counters(value, text, loops, is_likely, is_test) for value in node.values]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self._with_counters(node.operand, text, loops, is_likely, is_test=True)
        elif isinstance(node, ast.IfExp):
            node.test = self._with_counters(node.test, text, loops, is_likely, is_test=True)
        elif isinstance(node, ast.Lambda):
            node.body = self._with_counters(node.body, text, [], is_likely=False, is_test=False)
        elif isinstance(node, ast.Call):
            passes_test = getattr(node.func, "id", None) == TESTED
            node.args = [self._with_counters(value, text, loops, is_likely, passes_test) for value in node.args]
            for keyword in node.keywords:
                keyword.value = self._with_counters(keyword.value, text, loops, is_likely, is_test=False)

        found = syntax.remainder_test(node, is_test)
        if not found:
            return node
        modulo, remainder, equal = found
        counts = syntax.what_it_counts(ast.unparse(modulo.left))
        if not (is_likely or counts or _PERIOD.search(ast.unparse(modulo.right))):
            return node
        from_len = syntax.is_from_len(modulo.right, self._from_len)
        facts = self._mark(node, "counter", text or ast.unparse(node), counts=counts, from_len=from_len)
        call: ast.expr = _call(DUE, facts, modulo.left, modulo.right, remainder, syntax.turns_left(modulo.left, loops))
        return ast.copy_location(call if equal else ast.UnaryOp(ast.Not(), call), node)

    def _with_conditions(self, test: ast.expr, changing: set[str], parameters: set[str]) -> ast.expr:
        """Return the test with a call around each of its requirements that can change, and that is no counter's."""
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
            test.values = [self._with_conditions(value, changing, parameters) for value in test.values]
            return test
        if not syntax.can_change(test, changing, parameters):
            return test
        return ast.copy_location(_call(TESTED, self._mark(test, "condition", ast.unparse(test)), test), test)

    def _mark_end_of_inner_loop(self, body: list[ast.stmt]) -> None:
        """Have the last statement of a loop that may train report its start and its end, if heavy work follows it."""
        training = [index for index, statement in enumerate(body) if self._takes_steps(statement)]
        if not training:
            return
        last = body[training[-1]]
        heavy = [statement for statement in body[training[-1] + 1 :] if self._is_heavy([statement])]
        if heavy:
            facts = self._mark(heavy[0], "loop", ast.unparse(last).partition("\n")[0].removesuffix(":"))
            began, ended = (_as_statement(_call(TESTED, facts, ast.Constant(done)), last) for done in (False, True))
            body[training[-1] : training[-1] + 1] = [began, last, ended]

    def _takes_steps(self, statement: ast.stmt) -> bool:
        """Return whether a statement is a loop or a call that may train. A scheduler's `step` is neither."""
        if any(reading.blocks(statement)) and not isinstance(statement, ast.For | ast.While | ast.With):
            return False
        called = set(reading.calls(statement))
        return reading.may_train(
            called if any(reading.blocks(statement)) else called - reading.ONE_STEP, self._functions
        )

    def _trains(self, statements: Sequence[ast.stmt]) -> bool:
        for statement in statements:
            if statement not in self._may_train:
                self._may_train[statement] = reading.may_train(reading.calls(statement), self._functions)
        return any(self._may_train[statement] for statement in statements)

    def _is_heavy(self, statements: Iterable[ast.stmt]) -> bool:
        called = [name for statement in statements for name in reading.calls(statement)]
        return any(map(_HEAVY.search, reading.reached(called, self._functions)))

    def _mark(self, node: ast.expr | ast.stmt, form: Form, text: str, **more: Any) -> ast.expr:
        facts: Any = tuple(Mark(self._path, node.lineno, node.col_offset, form, text, **more))
        return ast.Constant(facts)


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), list(arguments), [])


def _as_statement(call: ast.Call, beside: ast.stmt) -> ast.stmt:
    statement = ast.Expr(call)
    statement.lineno = statement.end_lineno = beside.lineno
    statement.col_offset = statement.end_col_offset = beside.col_offset
    return statement
