"""Follows some watched objects through the user's code, and lists everything that is done with them."""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from operator import or_
from types import ModuleType
from typing import Any, Literal, NamedTuple

from orchestrator.tuning.rank.proofs import known
from orchestrator.tuning.rank.proofs.aliases import Aliases, Share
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

NONE, ITSELF, PARTS, BOTH = Share.NONE, Share.ITSELF, Share.PARTS, Share.BOTH
_RESULT, _ARGUMENTS = "<result>", "<arguments>"


class Use(NamedTuple):
    node: ast.AST
    kind: Literal["sets", "changes", "calls", "hands"]
    """The code sets its attribute, changes it in place, calls its method, or hands it to code that was not read."""
    name: str
    """The attribute, the method, or the function: a library's by its dotted path, and a method with a leading dot."""


def _any(shares: Iterable[Share]) -> Share:
    return reduce(or_, shares, NONE)


def _item(share: Share) -> Share:
    return BOTH if share & PARTS else NONE


def _holding(share: Share) -> Share:
    return PARTS if share else NONE


class Flow:
    """An abstract interpreter whose only values are shares.

    Inside a function, a variable has the share of what was last assigned to it, and after a branch or a loop of all
    that may have been. Between functions, shares pass through one table of parameters, results, outer variables and
    attributes. All the functions are read again until that table stops growing.
    """

    def __init__(
        self,
        program: Program,
        aliases: Aliases,
        region: Collection[ast.AST],
        given: Iterable[tuple[Function, Share]] = (),
        transforms: bool = False,
    ) -> None:
        """Only uses in `region` count. With `transforms`, a callable object may return its own argument."""
        self.uses: dict[Use, None] = {}
        self._program, self._aliases, self._region, self._transforms = program, aliases, region, transforms
        self._table: dict[tuple[Any, str], Share] = defaultdict(lambda: NONE)
        self._table |= {(function, _ARGUMENTS): BOTH for function in aliases.bound_functions}
        self._table |= {(function, _ARGUMENTS): share for function, share in given}
        scopes = {program.scope_of(node) for node in region if node in program.parents}
        callbacks = [each for each in program.callbacks([]) if each in scopes]
        held = [each for each in callbacks if not program.class_of(each) or word(each) in ("__call__", "forward")]
        self._grew = True
        while self._grew:
            self._grew = False
            for scope in scopes:
                self._read(scope)
            for function in held:
                self._widen(function, _ARGUMENTS, self._table[None, _ARGUMENTS])
                self._widen(None, _RESULT, self._table[function, _RESULT])

    def sorted_uses(self) -> list[Use]:
        return sorted(self.uses, key=lambda use: (getattr(use.node, "lineno", 0), use.kind, use.name))

    def _widen(self, owner: Any, name: str, share: Share) -> None:
        if share not in self._table[owner, name]:
            self._table[owner, name] |= share
            self._grew = True

    def _use(self, node: ast.AST, kind: Any, name: str = "") -> None:
        if node in self._region:
            self.uses[Use(node, kind, name)] = None

    def _read(self, scope: Scope) -> None:
        self._scope = scope
        self._now: dict[str, Share] = {}
        self._assigned: dict[str, Share] = {}
        if not isinstance(scope, ast.Module):
            self._enter(scope)
        for node in body_of(scope):
            if isinstance(node, ast.stmt):
                self._run(node)
            else:
                self._widen(scope, _RESULT, self._share(node))

    def _enter(self, function: Function) -> None:
        names, given = parameters(function), function.args
        defaults = dict(zip(reversed([*given.posonlyargs, *given.args]), reversed(given.defaults), strict=False))
        defaults |= {name: value for name, value in zip(given.kwonlyargs, given.kw_defaults, strict=True) if value}
        # A default is made once, so one that can change is kept from call to call.
        kept = {name.arg for name, value in defaults.items() if not isinstance(value, ast.Constant | ast.UnaryOp)}
        for name in names:
            share = self._table[function, _ARGUMENTS] | self._table[function, f"<{name}>"]
            default = next((value for key, value in defaults.items() if key.arg == name), None)
            self._set(name, share | (BOTH if name in kept and self._transforms else self._share(default)))
        if self._takes_self(function) and word(function) not in CONSTRUCTORS:
            is_watched = word(self._program.class_of(function)) in self._aliases.classes
            self._set(names[0], BOTH if is_watched else self._table[function, f"<{names[0]}>"])

    def _takes_self(self, function: Function) -> bool:
        static = any(word(each) == "staticmethod" for each in getattr(function, "decorator_list", ()))
        return bool(self._program.class_of(function) and parameters(function)) and not static

    def _set(self, name: str, share: Share) -> None:
        self._now[name] = share
        self._assigned[name] = self._assigned.get(name, NONE) | share
        self._widen(self._program.owner(self._scope, name), name, share)

    def _maybe(self, block: Sequence[ast.AST]) -> None:
        """Run statements that may be skipped, or left at any point."""
        before, outer, self._assigned = dict(self._now), self._assigned, {}
        for statement in block:
            self._run(statement)
        for name, share in self._assigned.items():
            before[name] = before.get(name, NONE) | share
            outer[name] = outer.get(name, NONE) | share
        self._now, self._assigned = before, outer

    def _run(self, statement: ast.AST) -> None:
        if isinstance(statement, ast.stmt) and not hasattr(statement, "body") and statement not in self._region:
            return  # It has run already, and the aliases show what it did.
        match statement:
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, self._share(value), value)
            case ast.AnnAssign(target, _, value) if value:
                self._assign(target, self._share(value), value)
            case ast.AugAssign(target, _, value):
                if self._share(target) & ITSELF:
                    self._use(statement, "changes", word(target))
                added = _holding(self._share(value)) if isinstance(value, ast.List | ast.Tuple) else NONE
                self._assign(target, self._share(target) | added)
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, NONE)
            case ast.Return(value):
                self._widen(self._scope, _RESULT, self._share(value))
            case ast.With(items, body) | ast.AsyncWith(items, body):
                for item in items:
                    self._assign(item.optional_vars, self._share(item.context_expr))
                for each in body:
                    self._run(each)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                pass
            case _:
                self._run_compound(statement)

    def _run_compound(self, statement: ast.AST) -> None:
        while True:
            before = dict(self._now)
            shares = [self._share(each) for each in ast.iter_child_nodes(statement) if _is_read(each)]
            if isinstance(statement, ast.For | ast.AsyncFor):
                self._assign(statement.target, _item(_any(shares)))
            for case in getattr(statement, "cases", ()):
                for name in filter(None, map(word, ast.walk(case.pattern))):
                    self._set(name, BOTH if _any(shares) else NONE)
            for field in ("body", "handlers", "cases", "orelse", "finalbody"):
                self._maybe(getattr(statement, field, ()))
            self._now = {name: share | before.get(name, NONE) for name, share in self._now.items()}
            if not isinstance(statement, Loop) or self._now == before:
                return

    def _assign(self, target: ast.AST | None, share: Share, value: ast.AST | None = None) -> None:
        match target:
            case ast.Name(name):
                self._set(name, share)
            case ast.Tuple(parts) | ast.List(parts):
                shares = [_item(share)] * len(parts)
                if isinstance(value, ast.Tuple) and len(value.elts) == len(parts):
                    shares = [self._share(each) for each in value.elts]
                for part, its in zip(parts, shares, strict=True):
                    self._assign(part, its)
            case ast.Starred(rest):
                self._assign(rest, _holding(share))
            case ast.Attribute(holder, name):
                if self._share(holder) & ITSELF:
                    self._use(target, "sets", name)
                if target in self._region:
                    self._widen(None, name, share)
            case ast.Subscript(holder, index):
                self._share(index)
                if self._share(holder) & ITSELF:
                    self._use(target, "changes", word(holder))
                self._put_into(holder, share)

    def _put_into(self, container: ast.AST, share: Share) -> None:
        while isinstance(container, ast.Subscript):
            container = container.value
        if share and isinstance(container, ast.Name):
            self._set(container.id, self._share(container) | PARTS)
        elif share and isinstance(container, ast.Attribute) and container in self._region:
            self._widen(None, container.attr, PARTS)

    def _share(self, node: ast.AST | None) -> Share:
        match node:
            case None | ast.Lambda():
                return NONE
            case ast.Name(name):
                owner = self._program.owner(self._scope, name)
                is_local = owner is self._scope and not isinstance(owner, ast.Module)
                assigned = self._now.get(name, NONE) if is_local else self._table[owner, name]
                return assigned | self._aliases.variables[owner, name]
            case ast.Attribute():
                return self._attribute(node)
            case ast.Subscript(holder, index):
                self._share(index)
                share = self._share(holder)
                if not share & ITSELF and isinstance(index, ast.Slice | ast.Tuple):  # Only arrays take a tuple.
                    return share if isinstance(index, ast.Slice) else NONE
                return _item(share)
            case ast.Call():
                return self._call(node)
            case ast.NamedExpr(target, value):
                self._assign(target, share := self._share(value) | self._share(target))
                return share
            case ast.Yield(value) | ast.YieldFrom(value):
                self._widen(self._scope, _RESULT, _holding(self._share(value)))
                return NONE
        for loop in getattr(node, "generators", ()):
            before = dict(self._now)
            self._assign(loop.target, _item(self._share(loop.iter)))
            self._now = {name: share | before.get(name, NONE) for name, share in self._now.items()}
            _any(map(self._share, loop.ifs))
        inner = _any(self._share(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        if isinstance(node, ast.BinOp):  # A sum may join two lists. Any other arithmetic makes new numbers.
            return inner & PARTS if isinstance(node.op, ast.Add | ast.BitOr) else NONE
        if isinstance(node, ast.Compare | ast.UnaryOp | ast.JoinedStr):
            return NONE
        return inner if isinstance(node, ast.IfExp | ast.BoolOp | ast.Starred | ast.Await) else _holding(inner)

    def _attribute(self, node: ast.Attribute) -> Share:
        holder, aliases, name = self._share(node.value), self._aliases, node.attr
        share = self._table[None, name] | aliases.other_attributes[name]
        share |= _any(self._table[each, _RESULT] for each in self._program.callees(node) if _is_property(each))
        module = self._program.value(node.value)
        for tree, namespace in self._program.namespaces.items() if isinstance(module, ModuleType) else ():
            if namespace is getattr(module, "__dict__", None):
                return share | aliases.variables[tree, name]
        if self._program.library_path(node) or name in ("shape", "dtype", "device", "ndim"):
            return NONE
        return share | (aliases.own_attributes.get(name, _item(holder)) if holder else NONE)

    def _call(self, call: ast.Call) -> Share:
        program, name = self._program, word(call.func)
        arguments = [*call.args, *(each.value for each in call.keywords)]
        shares = [self._share(each) for each in arguments]
        given, path = _any(shares), program.library_path(call.func)
        holder = call.func.value if isinstance(call.func, ast.Attribute) and not path else None
        receiver = self._share(holder or call.func)
        if path == "builtins.super" and not isinstance(self._scope, ast.Module):
            return _any(self._now[each] for each in parameters(self._scope)[:1])
        self._note_changed_arguments(call, shares)
        self._pass_to_function_arguments(arguments, shares)
        result = _any(
            self._pass(call, each, receiver if holder else NONE, shares) for each in program.callees(call.func)
        )
        is_field = bool(holder) and name in self._aliases.fields and name not in known.MUTATORS
        if holder and name in known.MUTATORS:
            self._put_into(holder, given)
        if name in self._aliases.bound_methods:
            self._use(call, "calls", self._aliases.bound_methods[name])
        if holder and receiver & ITSELF and not is_field:
            self._use(call, "calls", name)
        if is_field or not (path or holder or program.callees(call.func)):
            return result | self._call_object(given)
        if program.callees(call.func) and not (holder and known.only_reads(name)):
            return result
        if given and (path or not receiver):
            self._use(call, "hands", path or f".{name}")
        if name in known.COPIES:
            return result
        every = given | receiver
        return result | (every & PARTS if name in known.SHALLOW_COPIES else BOTH if every & PARTS else every)

    def _pass_to_function_arguments(self, arguments: list[ast.expr], shares: list[Share]) -> None:
        """A function that is an argument may be given the others, or their items, as in `map(function, items)`."""
        functions = [[each] if isinstance(each, ast.Lambda) else self._program.callees(each) for each in arguments]
        others = _any(share for share, named in zip(shares, functions, strict=True) if not named)
        for function in (function for named in functions for function in named):
            self._widen(function, _ARGUMENTS, others | _item(others))

    def _note_changed_arguments(self, call: ast.Call, shares: list[Share]) -> None:
        name, keywords = word(call.func), {each.arg: each.value for each in call.keywords}
        is_method = isinstance(call.func, ast.Attribute) and not self._program.library_path(call.func)
        in_place = keywords.get("inplace") is not None and getattr(keywords["inplace"], "value", True) is not False
        changes_first = name in known.ARGUMENT_MUTATORS or in_place or (known.is_in_place(name) and not is_method)
        changed = _any(shares[:1]) if changes_first else NONE
        if name == "next" and call.args and isinstance(call.args[0], ast.Call | ast.GeneratorExp):
            changed = NONE  # The iterator was made just now.
        if in_place and is_method:
            changed |= self._share(call.func.value)  # type: ignore[attr-defined]
        if (changed | self._share(keywords.get("out"))) & ITSELF:
            self._use(call, "changes", word(next(iter(call.args), None)))

    def _pass(self, call: ast.Call, function: Function, receiver: Share, shares: list[Share]) -> Share:
        """Give a function the shares of a call's arguments, and return that of its result."""
        names = parameters(function)
        if self._takes_self(function):
            self._widen(function, f"<{names.pop(0)}>", receiver)
        spread = function.args.vararg or function.args.kwarg or any(isinstance(each, ast.Starred) for each in call.args)
        targets = [names[number] if number < len(names) else None for number in range(len(call.args))]
        for name, share in zip([*targets, *(each.arg for each in call.keywords)], shares, strict=True):
            if name in names and not spread:
                self._widen(function, f"<{name}>", share)
            elif share:
                self._widen(function, _ARGUMENTS, BOTH)
        return self._table[function, _RESULT]

    def _call_object(self, given: Share) -> Share:
        """Call a value, which may be any function that was passed around, any callable object, or a chain of them."""
        results = self._table[None, _RESULT]
        self._widen(None, _ARGUMENTS, given)
        return results | given if self._transforms else results if given else NONE


def _is_read(node: ast.AST) -> bool:
    return isinstance(node, ast.expr) and not isinstance(getattr(node, "ctx", None), ast.Store)


def _is_property(function: Function) -> bool:
    return any("property" in word(each) for each in getattr(function, "decorator_list", ()))
