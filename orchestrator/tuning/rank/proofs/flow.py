"""Follows some watched objects through the user's code, and lists everything that is done with them.

A value's *aliasing* (`aliases.Aliasing`) says whether it may be a watched object, contain one, both or neither.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from operator import or_
from types import ModuleType
from typing import Any, Literal, NamedTuple

from orchestrator.tuning.rank.proofs import known
from orchestrator.tuning.rank.proofs.aliases import Aliases, Aliasing
from orchestrator.tuning.rank.proofs.program import (
    CONSTRUCTORS,
    Function,
    Loop,
    Program,
    Scope,
    body_of,
    parameters,
    word,
)

NONE = Aliasing.NONE
ITSELF = Aliasing.ITSELF
PARTS = Aliasing.PARTS
BOTH = Aliasing.BOTH
_RESULT = "<result>"
_ARGUMENTS = "<arguments>"
_CALL_METHODS = ("__call__", "forward")


class Use(NamedTuple):
    """One thing that the code may do with a watched object."""

    node: ast.AST
    kind: Literal["sets", "changes", "calls", "hands"]
    """The code sets its attribute, changes it in place, calls its method, or hands it to code that was not read."""
    name: str
    """The attribute, the method, or the function: a library's by its dotted path, and a method with a leading dot."""


def _any(aliasings: Iterable[Aliasing]) -> Aliasing:
    """Return the union of these `Aliasing` flags, for a value that may be any of several."""
    return reduce(or_, aliasings, NONE)


def _item(aliasing: Aliasing) -> Aliasing:
    """Return how an item may alias the watched objects, given how its container does."""
    return BOTH if aliasing & PARTS else NONE


def _holding(aliasing: Aliasing) -> Aliasing:
    """Return how a new container aliases the watched objects, given how a value in it does."""
    return PARTS if aliasing else NONE


class Flow:
    """Finds each use of the watched objects, by abstract interpretation in which every value is just its `Aliasing`.

    Inside a function, a variable has the share of what was last assigned to it, and after a branch or a loop of all
    that may have been. Between functions, shares pass through one table of parameters, results, outer variables and
    attributes. All the functions are read again until that table stops growing.

    The table's keys are an owner and a name. `(scope, "x")` is a variable, `(None, "x")` the attribute `x` of any
    object, and `(function, "<x>")` a parameter. `_ARGUMENTS` stands for all of a function's parameters, and `_RESULT`
    for what it returns. With the owner None, those two belong to any function that is called through a variable.
    """

    def __init__(
        self,
        program: Program,
        aliases: Aliases,
        region: Collection[ast.AST],
        given: Iterable[tuple[Function, Aliasing]] = (),
        transforms: bool = False,
    ) -> None:
        """Analyse the code, and collect in `uses` those whose node is in `region`.

        `given` has the `Aliasing` of the arguments that a library passes to certain functions. With `transforms`, a
        callable object may return its own argument.
        """
        self.uses: dict[Use, None] = {}
        self._program = program
        self._aliases = aliases
        self._region = region
        self._transforms = transforms
        self._table: dict[tuple[Any, str], Aliasing] = defaultdict(lambda: NONE)
        self._table |= {(function, _ARGUMENTS): BOTH for function in aliases.bound_functions}
        self._table |= {(function, _ARGUMENTS): aliasing for function, aliasing in given}
        self._read_until_settled()

    def _read_until_settled(self) -> None:
        """Interpret every scope of the region again and again, until the table stops growing."""
        program = self._program
        scopes = {program.scope_of(node) for node in self._region if node in program.parents}
        callbacks = [function for function in program.callbacks([]) if function in scopes]
        called_as_values = [
            function for function in callbacks if not program.class_of(function) or word(function) in _CALL_METHODS
        ]
        self._grew = True
        while self._grew:
            self._grew = False
            for scope in scopes:
                self._read(scope)
            for function in called_as_values:
                self._widen(function, _ARGUMENTS, self._table[None, _ARGUMENTS])
                self._widen(None, _RESULT, self._table[function, _RESULT])

    def sorted_uses(self) -> list[Use]:
        return sorted(self.uses, key=lambda use: (getattr(use.node, "lineno", 0), use.kind, use.name))

    def _widen(self, owner: Any, name: str, aliasing: Aliasing) -> None:
        """Merge `aliasing` into the table's entry, and note if it grew. Entries never shrink, so the analysis ends."""
        if aliasing not in self._table[owner, name]:
            self._table[owner, name] |= aliasing
            self._grew = True

    def _use(self, node: ast.AST, kind: Any, name: str = "") -> None:
        if node in self._region:
            self.uses[Use(node, kind, name)] = None

    def _read(self, scope: Scope) -> None:
        """Interpret one function or module, from its first line to its last."""
        self._scope = scope
        self._now: dict[str, Aliasing] = {}
        """The share of each local variable at the statement that is being read."""
        self._assigned: dict[str, Aliasing] = {}
        """All that each variable has been given since the present block began."""
        if not isinstance(scope, ast.Module):
            self._enter(scope)
        for node in body_of(scope):
            if isinstance(node, ast.stmt):
                self._run(node)
            else:
                self._widen(scope, _RESULT, self._aliasing(node))

    def _enter(self, function: Function) -> None:
        """Set each parameter's `Aliasing` from all the arguments that it may be called with, and from its default."""
        names = parameters(function)
        defaults = _defaults(function)
        for name in names:
            aliasing = self._table[function, _ARGUMENTS] | self._table[function, f"<{name}>"]
            default = defaults.get(name)
            # A default is made once, so one that can change is kept from call to call.
            is_kept = default is not None and not isinstance(default, ast.Constant | ast.UnaryOp)
            aliasing |= BOTH if is_kept and self._transforms else self._aliasing(default)
            self._set(name, aliasing)
        if self._takes_self(function) and word(function) not in CONSTRUCTORS:
            is_watched = word(self._program.class_of(function)) in self._aliases.classes
            self._set(names[0], BOTH if is_watched else self._table[function, f"<{names[0]}>"])

    def _takes_self(self, function: Function) -> bool:
        is_static = any(word(decorator) == "staticmethod" for decorator in getattr(function, "decorator_list", ()))
        return bool(self._program.class_of(function) and parameters(function)) and not is_static

    def _set(self, name: str, aliasing: Aliasing) -> None:
        """Assign an `Aliasing` to a variable of the present scope, and merge it into the table."""
        self._now[name] = aliasing
        self._assigned[name] = self._assigned.get(name, NONE) | aliasing
        self._widen(self._program.owner(self._scope, name), name, aliasing)

    def _join(self, before: dict[str, Aliasing]) -> None:
        """Merge each variable's `Aliasing` in `before` into its present one, since the code between may not run."""
        self._now = {name: aliasing | before.get(name, NONE) for name, aliasing in self._now.items()}

    def _maybe(self, block: Sequence[ast.AST]) -> None:
        """Interpret a block that may be skipped or left early: variables keep every `Aliasing` that they had in it."""
        before = dict(self._now)
        assigned_outside = self._assigned
        self._assigned = {}
        for statement in block:
            self._run(statement)
        for name, aliasing in self._assigned.items():
            before[name] = before.get(name, NONE) | aliasing
            assigned_outside[name] = assigned_outside.get(name, NONE) | aliasing
        self._now = before
        self._assigned = assigned_outside

    def _run(self, statement: ast.AST) -> None:
        """Interpret one statement. A simple one outside the region is skipped."""
        if isinstance(statement, ast.stmt) and not hasattr(statement, "body") and statement not in self._region:
            return  # It has run already, and the aliases show what it did.
        match statement:
            case ast.Assign() | ast.AnnAssign(value=ast.expr()) | ast.AugAssign() | ast.Delete():
                self._run_assignment(statement)
            case ast.Return(value):
                self._widen(self._scope, _RESULT, self._aliasing(value))
            case ast.With(items, body) | ast.AsyncWith(items, body):
                for item in items:
                    self._assign(item.optional_vars, self._aliasing(item.context_expr))
                for inner in body:
                    self._run(inner)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                pass  # Each function is read as a scope of its own.
            case _:
                self._run_compound(statement)

    def _run_assignment(self, statement: ast.AST) -> None:
        match statement:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, self._aliasing(value), value)
            case ast.AnnAssign(target, _, value):
                self._assign(target, self._aliasing(value), value)
            case ast.AugAssign(target, _, value):
                if self._aliasing(target) & ITSELF:
                    self._use(statement, "changes", word(target))
                added = _holding(self._aliasing(value)) if isinstance(value, ast.List | ast.Tuple) else NONE
                self._assign(target, self._aliasing(target) | added)
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, NONE)

    def _run_compound(self, statement: ast.AST) -> None:
        """Interpret an `if`, loop, `try` or other statement. A loop is repeated until no `Aliasing` grows."""
        while True:
            before = dict(self._now)
            header = _any(self._aliasing(child) for child in ast.iter_child_nodes(statement) if _is_read(child))
            if isinstance(statement, ast.For | ast.AsyncFor):
                self._assign(statement.target, _item(header))
            for case in getattr(statement, "cases", ()):
                for name in filter(None, map(word, ast.walk(case.pattern))):
                    self._set(name, BOTH if header else NONE)
            for field in ("body", "handlers", "cases", "orelse", "finalbody"):
                self._maybe(getattr(statement, field, ()))
            self._join(before)
            if not isinstance(statement, Loop) or self._now == before:
                return

    def _assign(self, target: ast.AST | None, aliasing: Aliasing, value: ast.AST | None = None) -> None:
        """Interpret an assignment of a value with this `Aliasing`. `value` is its expression, where there is one."""
        match target:
            case ast.Name(name):
                self._set(name, aliasing)
            case ast.Tuple(parts) | ast.List(parts):
                self._unpack(parts, aliasing, value)
            case ast.Starred(rest):
                self._assign(rest, _holding(aliasing))
            case ast.Attribute(holder, name):
                if self._aliasing(holder) & ITSELF:
                    self._use(target, "sets", name)
                if target in self._region:
                    self._widen(None, name, aliasing)
            case ast.Subscript(holder, index):
                self._aliasing(index)
                if self._aliasing(holder) & ITSELF:
                    self._use(target, "changes", word(holder))
                self._put_into(holder, aliasing)

    def _unpack(self, targets: Sequence[ast.expr], aliasing: Aliasing, value: ast.AST | None) -> None:
        """Interpret unpacking into several targets: pairwise for `a, b = x, y`, and otherwise each may be any item."""
        if isinstance(value, ast.Tuple) and len(value.elts) == len(targets):
            aliasings = [self._aliasing(element) for element in value.elts]
        else:
            aliasings = [_item(aliasing)] * len(targets)
        for target, target_share in zip(targets, aliasings, strict=True):
            self._assign(target, target_share)

    def _put_into(self, container: ast.AST, aliasing: Aliasing) -> None:
        """Mark a container's variable or attribute as containing a watched object, unless `aliasing` is NONE."""
        while isinstance(container, ast.Subscript):
            container = container.value
        if aliasing and isinstance(container, ast.Name):
            self._set(container.id, self._aliasing(container) | PARTS)
        elif aliasing and isinstance(container, ast.Attribute) and container in self._region:
            self._widen(None, container.attr, PARTS)

    def _aliasing(self, node: ast.AST | None) -> Aliasing:
        """Record an expression's uses of the watched objects, and return whether its value may be or contain one."""
        match node:
            case None | ast.Lambda():
                return NONE
            case ast.Name(name):
                return self._variable(name)
            case ast.Attribute():
                return self._attribute(node)
            case ast.Subscript():
                return self._subscript(node)
            case ast.Call():
                return self._call(node)
            case ast.NamedExpr(target, value):
                aliasing = self._aliasing(value) | self._aliasing(target)
                self._assign(target, aliasing)
                return aliasing
            case ast.Yield(value) | ast.YieldFrom(value):
                self._widen(self._scope, _RESULT, _holding(self._aliasing(value)))
                return NONE
        return self._composite(node)

    def _variable(self, name: str) -> Aliasing:
        owner = self._program.owner(self._scope, name)
        is_local = owner is self._scope and not isinstance(owner, ast.Module)
        assigned = self._now.get(name, NONE) if is_local else self._table[owner, name]
        return assigned | self._aliases.variables[owner, name]

    def _subscript(self, node: ast.Subscript) -> Aliasing:
        self._aliasing(node.slice)
        aliasing = self._aliasing(node.value)
        if not aliasing & ITSELF:
            if isinstance(node.slice, ast.Slice):  # A slice of a list holds the same items.
                return aliasing
            if isinstance(node.slice, ast.Tuple):  # Only arrays take a tuple.
                return NONE
        return _item(aliasing)

    def _composite(self, node: ast.AST) -> Aliasing:
        """Return the `Aliasing` of an operator's result, a literal container or a comprehension."""
        for loop in getattr(node, "generators", ()):
            before = dict(self._now)
            self._assign(loop.target, _item(self._aliasing(loop.iter)))
            self._join(before)
            for condition in loop.ifs:
                self._aliasing(condition)
        inner = _any(self._aliasing(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
        if isinstance(node, ast.BinOp):  # A sum may join two lists. Any other arithmetic makes new numbers.
            return inner & PARTS if isinstance(node.op, ast.Add | ast.BitOr) else NONE
        if isinstance(node, ast.Compare | ast.UnaryOp | ast.JoinedStr):
            return NONE
        if isinstance(node, ast.IfExp | ast.BoolOp | ast.Starred | ast.Await):  # Its value is one of its operands.
            return inner
        return _holding(inner)

    def _attribute(self, node: ast.Attribute) -> Aliasing:
        """Return the `Aliasing` of an attribute, matched by name alone against those of all objects."""
        holder = self._aliasing(node.value)
        name = node.attr
        properties = [function for function in self._program.callees(node) if _is_property(function)]
        aliasing = self._table[None, name] | self._aliases.other_attributes[name]
        aliasing |= _any(self._table[function, _RESULT] for function in properties)
        module = self._program.value(node.value)
        if isinstance(module, ModuleType):
            for tree, namespace in self._program.namespaces.items():
                if namespace is getattr(module, "__dict__", None):  # It is a global of one of the user's modules.
                    return aliasing | self._aliases.variables[tree, name]
        if self._program.library_path(node) or name in ("shape", "dtype", "device", "ndim"):
            return NONE
        if holder:
            aliasing |= self._aliases.own_attributes.get(name, _item(holder))
        return aliasing

    def _call(self, call: ast.Call) -> Aliasing:
        """Record a call's uses of the watched objects, pass on its arguments, and return its result's `Aliasing`."""
        name = word(call.func)
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        aliasings = [self._aliasing(argument) for argument in arguments]
        given = _any(aliasings)
        path = self._program.library_path(call.func)
        holder = call.func.value if isinstance(call.func, ast.Attribute) and not path else None
        receiver = self._aliasing(holder or call.func)
        if path == "builtins.super" and not isinstance(self._scope, ast.Module):
            return _any(self._now[first] for first in parameters(self._scope)[:1])

        self._note_changed_arguments(call, aliasings)
        self._pass_to_function_arguments(arguments, aliasings)
        callees = self._program.callees(call.func)
        result = _any(self._pass(call, function, receiver if holder else NONE, aliasings) for function in callees)
        # In `self.transform(x)`, the attribute may hold a callable value, and then it is no method.
        is_field = bool(holder) and name in self._aliases.fields and name not in known.MUTATORS
        self._note_method_call(call, holder, NONE if is_field else receiver, given)
        if is_field or not (path or holder or callees):
            return result | self._call_object(given)
        if callees and not (holder and known.only_reads(name)):  # Else it may be a library's method of that name.
            return result
        return result | self._call_unread(call, path, given, receiver)

    def _note_method_call(self, call: ast.Call, holder: ast.expr | None, receiver: Aliasing, given: Aliasing) -> None:
        """Record a method call on a watched object, and that a method like `append` stores its arguments.

        `holder` is the expression before the dot, `receiver` its `Aliasing`, and `given` that of all the arguments.
        """
        name = word(call.func)
        if holder and name in known.MUTATORS:
            self._put_into(holder, given)
        if name in self._aliases.bound_methods:
            self._use(call, "calls", self._aliases.bound_methods[name])
        if holder and receiver & ITSELF:
            self._use(call, "calls", name)

    def _call_unread(self, call: ast.Call, path: str | None, given: Aliasing, receiver: Aliasing) -> Aliasing:
        """Record that watched objects are handed to a library's function, and return its result's `Aliasing`.

        Unless it is known to copy, it may return what it got, or any part of that.
        """
        name = word(call.func)
        if given and (path or not receiver):
            self._use(call, "hands", path or f".{name}")
        if name in known.COPIES:
            return NONE
        inputs = given | receiver
        if name in known.SHALLOW_COPIES:
            return inputs & PARTS
        return BOTH if inputs & PARTS else inputs

    def _pass_to_function_arguments(self, arguments: list[ast.expr], aliasings: list[Aliasing]) -> None:
        """Let a function among a call's arguments receive the others or their items, as in `map(function, items)`."""
        functions: list[Function] = []
        others = NONE
        for argument, aliasing in zip(arguments, aliasings, strict=True):
            named = [argument] if isinstance(argument, ast.Lambda) else self._program.callees(argument)
            functions += named
            if not named:
                others |= aliasing
        for function in functions:
            self._widen(function, _ARGUMENTS, others | _item(others))

    def _note_changed_arguments(self, call: ast.Call, aliasings: list[Aliasing]) -> None:
        """Note a call that changes a watched object in place: its first argument, its receiver, or its `out`."""
        name = word(call.func)
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        is_method = isinstance(call.func, ast.Attribute) and not self._program.library_path(call.func)
        in_place = "inplace" in keywords and getattr(keywords["inplace"], "value", True) is not False
        changes_first = name in known.ARGUMENT_MUTATORS or in_place or (known.is_in_place(name) and not is_method)
        changed = _any(aliasings[:1]) if changes_first else NONE
        if name == "next" and call.args and isinstance(call.args[0], ast.Call | ast.GeneratorExp):
            changed = NONE  # The iterator was made just now.
        if in_place and is_method:
            changed |= self._aliasing(call.func.value)  # type: ignore[attr-defined]
        changed |= self._aliasing(keywords.get("out"))
        if changed & ITSELF:
            self._use(call, "changes", word(call.args[0]) if call.args else "")

    def _pass(self, call: ast.Call, function: Function, receiver: Aliasing, aliasings: list[Aliasing]) -> Aliasing:
        """Merge each argument's `Aliasing` into its parameter of `function`, and return that of the result."""
        names = parameters(function)
        if self._takes_self(function):
            self._widen(function, f"<{names.pop(0)}>", receiver)
        # With `*` or `**` on either side, there is no telling which parameter gets which argument.
        unpacks = any(isinstance(argument, ast.Starred) for argument in call.args)
        is_spread = unpacks or function.args.vararg or function.args.kwarg
        targets = [names[position] if position < len(names) else None for position in range(len(call.args))]
        targets += [keyword.arg for keyword in call.keywords]
        for name, aliasing in zip(targets, aliasings, strict=True):
            if name in names and not is_spread:
                self._widen(function, f"<{name}>", aliasing)
            elif aliasing:
                self._widen(function, _ARGUMENTS, BOTH)
        return self._table[function, _RESULT]

    def _call_object(self, given: Aliasing) -> Aliasing:
        """Return the `Aliasing` of calling an unknown callable, which may be any function that was passed as a value.

        `given` is the `Aliasing` of the arguments, which all those functions then receive.
        """
        results = self._table[None, _RESULT]
        self._widen(None, _ARGUMENTS, given)
        if self._transforms:
            return results | given
        return results if given else NONE


def _defaults(function: Function) -> dict[str, ast.expr]:
    """Return the default of each parameter that has one."""
    signature = function.args
    positional = [*signature.posonlyargs, *signature.args]
    pairs = [
        *zip(reversed(positional), reversed(signature.defaults), strict=False),
        *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
    ]
    return {parameter.arg: default for parameter, default in pairs if default}


def _is_read(node: ast.AST) -> bool:
    return isinstance(node, ast.expr) and not isinstance(getattr(node, "ctx", None), ast.Store)


def _is_property(function: Function) -> bool:
    return any("property" in word(decorator) for decorator in getattr(function, "decorator_list", ()))
