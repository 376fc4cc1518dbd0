"""Reads the user's loops for rare work, and compiles their tests so that a profile can follow them.

Three things are marked. `step % every == 0`, however it is spelled, becomes a call that the profile can make hold. Any
other test that can change as training goes on, and that guards heavy work, reports whether it held. And an inner loop
that heavy work follows reports whether it ever ended. Until a counter is forced, the code does what it did.
"""

import ast
import builtins
import numbers
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from orchestrator.patching import on_import
from orchestrator.probe.ending import reading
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
_STEPS = re.compile(r"step|iter|batch|idx|update|count|episode|round|^\(?(i|it)\b", re.IGNORECASE)
_PERIOD = re.compile(r"every|interval|freq|period", re.IGNORECASE)
_PER_SAMPLE = ("forward", "call", "__getitem__", "__iter__", "__next__", "__len__")
_COMPILED = re.compile(r"jit|script|compile|tf\.function|vectorize")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.While)
_TESTS = (ast.BoolOp, ast.UnaryOp, ast.Compare)
_PURE = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.BinOp, ast.operator, ast.expr_context)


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
        self._from_len = _names_from_len(tree)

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
            stops = _stops(statement.body, in_a_loop=bool(loops))
            if stops and not _is_negated(statement.test):
                return
            text = ast.unparse(statement.test)
            if is_heavy and not stops and not self._trains(statement.body):
                changing = _assigned([*loops, *statement.body])
                statement.test = self._with_conditions(statement.test, changing, parameters)
            statement.test = self._with_counters(statement.test, text, loops, in_training or is_heavy, is_test=True)
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return) and isinstance(statement.value, _TESTS):
            text = ast.unparse(statement.value)
            statement.value = self._with_counters(statement.value, text, loops, in_training, is_test=False)

    def _with_counters(
        self, node: ast.expr, text: str, loops: list[ast.For | ast.While], is_likely: bool, is_test: bool
    ) -> ast.expr:
        """Return the expression with a call for each test of a remainder. With `is_test`, only its truth matters.

        Unless it `is_likely` to be the loop's, the names must say that it is about steps or a period.
        """
        if isinstance(node, ast.BoolOp):
            node.values = [self._with_counters(value, text, loops, is_likely, is_test) for value in node.values]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self._with_counters(node.operand, text, loops, is_likely, is_test=True)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == TESTED:
            node.args[1] = self._with_counters(node.args[1], text, loops, is_likely, is_test=True)

        found = _remainder_test(node, is_test)
        if not found:
            return node
        modulo, remainder, equal = found
        counts = _what_it_counts(ast.unparse(modulo.left))
        if not (is_likely or counts or _PERIOD.search(ast.unparse(modulo.right))):
            return node
        from_len = bool(_names(modulo.right) & self._from_len)
        facts = self._mark(node, "counter", text, counts=counts, from_len=from_len)
        call: ast.expr = _call(DUE, facts, modulo.left, modulo.right, remainder, _turns_left(modulo.left, loops))
        return ast.copy_location(call if equal else ast.UnaryOp(ast.Not(), call), node)

    def _with_conditions(self, test: ast.expr, changing: set[str], parameters: set[str]) -> ast.expr:
        """Return the test with a call around each of its requirements that can change, and that is no counter's."""
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
            test.values = [self._with_conditions(value, changing, parameters) for value in test.values]
            return test
        if not _can_change(test, changing, parameters):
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

    def _trains(self, statements: Iterable[ast.stmt]) -> bool:
        return any(reading.may_train(reading.calls(statement), self._functions) for statement in statements)

    def _is_heavy(self, statements: Iterable[ast.stmt]) -> bool:
        called = [name for statement in statements for name in reading.calls(statement)]
        return any(map(_HEAVY.search, reading.reached(called, self._functions)))

    def _mark(self, node: ast.expr | ast.stmt, form: Form, text: str, **more: Any) -> ast.expr:
        facts: Any = tuple(Mark(self._path, node.lineno, node.col_offset, form, text, **more))
        return ast.Constant(facts)


def _remainder_test(node: ast.expr, is_test: bool) -> tuple[ast.BinOp, ast.expr, bool] | None:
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


def _is_negated(test: ast.expr) -> bool:
    """Return whether a test holds where a counter is not due, as in `if step % every: return`."""
    if isinstance(test, ast.BoolOp):
        return any(map(_is_negated, test.values))
    found = _remainder_test(test, is_test=True)
    return bool(found and not found[2])


def _stops(body: list[ast.stmt], in_a_loop: bool) -> bool:
    """Return whether a branch always ends its loop or the program."""
    last = body[-1]
    if isinstance(last, ast.Break | ast.Raise) or (in_a_loop and isinstance(last, ast.Return)):
        return True
    return isinstance(last, ast.Expr) and bool({"exit", ".exit", "._exit", "quit"} & set(reading.calls(last)))


def _what_it_counts(counter: str) -> str:
    if _STEPS.search(counter):
        return "steps"
    return "epochs" if re.search(r"epoch|^\(?ep?\b", counter, re.IGNORECASE) else ""


def _turns_left(counter: ast.expr, loops: list[ast.For | ast.While]) -> ast.expr:
    """Return an expression for the turns that are left of the `range` which the counter follows, or one for None."""
    if isinstance(counter, ast.BinOp) and isinstance(counter.op, ast.Add | ast.Sub):
        counter = counter.left if isinstance(counter.right, ast.Constant) else counter
    for loop in reversed(loops):
        if isinstance(loop, ast.For) and isinstance(counter, ast.Name) and ast.unparse(loop.target) == counter.id:
            call = loop.iter
            if isinstance(call, ast.Call) and ast.unparse(call.func) == "range" and call.args:
                stop = call.args[:2][-1]
                if all(isinstance(part, _PURE) for part in ast.walk(stop)) and not _names(stop) & _assigned([loop]):
                    return ast.parse(f"({ast.unparse(stop)}) - {counter.id}", mode="eval").body
    return ast.Constant(None)


def _can_change(test: ast.expr, changing: set[str], parameters: set[str]) -> bool:
    """Return whether a test is a flag that the loop sets, or compares the size of something that changes."""
    if isinstance(test, ast.BoolOp):
        return any(_can_change(value, changing, parameters) for value in test.values)
    if isinstance(test, ast.Name | ast.Attribute):
        return ast.unparse(test) in changing or bool(re.search(r"best|improved", ast.unparse(test)))
    if not (isinstance(test, ast.Compare) and any(isinstance(operator, _ORDERINGS) for operator in test.ops)):
        return False
    if _remainder_test(test, is_test=True):
        return False
    sides = [test.left, *test.comparators]
    is_switch = any(isinstance(side, ast.Constant) for side in sides)  # as in `save_every > 0`
    return bool(_names(test) & changing) or (not is_switch and bool({*map(ast.unparse, sides)} & parameters))


def _assigned(statements: Iterable[ast.stmt]) -> set[str]:
    """Return the variables and attributes that these statements set."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store)
    }


def _names(node: ast.AST) -> set[str]:
    return {ast.unparse(part) for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute)}


def _names_from_len(tree: ast.Module) -> set[str]:
    """Return `len`, and the variables that are worked out from the `len` of what may be a loader."""
    assignments = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    names = {"len"}
    for assignment in sorted(assignments, key=lambda node: node.lineno):
        text = ast.unparse(assignment.value)
        if re.search(r"len\([\w.]*(loader|dl)\w*\)", text, re.IGNORECASE) or _names(assignment.value) & (
            names - {"len"}
        ):
            names.update(_targets(assignment))
    return names


def _targets(assignment: ast.Assign) -> Iterator[str]:
    return (ast.unparse(target) for target in assignment.targets if isinstance(target, ast.Name | ast.Attribute))


def _call(function: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), list(arguments), [])


def _as_statement(call: ast.Call, beside: ast.stmt) -> ast.stmt:
    statement = ast.Expr(call)
    statement.lineno = statement.end_lineno = beside.lineno
    statement.col_offset = statement.end_col_offset = beside.col_offset
    return statement
