"""The user's source as syntax trees: what its names refer to, and which parts can still run."""

import ast
import builtins
import functools
import linecache
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from orchestrator.trial.frames import is_users
from orchestrator.tuning.rank.proofs.heap import Heap

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Scope = Function | ast.Module
Loop = ast.For | ast.AsyncFor | ast.While
MISSING = object()
_IDENTIFIERS: dict[type, str] = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg", ast.keyword: "arg"}
_IDENTIFIERS |= dict.fromkeys([ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.MatchAs, ast.MatchStar], "name")

CONSTRUCTORS = {"__init__", "__post_init__", "__new__", "__init_subclass__"}
_SET_UP_HOOKS = {"setup", "prepare_data", "train_dataloader", "val_dataloader", "configure_optimizers"}
"""Lightning calls these before training."""
_CALLED_BY_LIBRARIES = {"forward", "backward", "train", "set_epoch", "step", "state_dict", "load_state_dict"}
_BASES_WITHOUT_HOOKS = {"object", "Dataset", "IterableDataset", "Sampler", "Module", "ABC", "NamedTuple"}


class Running(NamedTuple):
    """A frame of the user's, and the line that it had reached."""

    frame: FrameType
    line: int


def running(frames: Iterable[FrameType]) -> list[Running]:
    return [Running(frame, frame.f_lineno) for frame in frames]


def users_modules() -> list[dict[str, Any]]:
    """Return the namespace of each module of the user's that has been imported."""
    namespaces = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    is_users_folder = functools.cache(lambda folder: is_users(f"{folder}/"))  # Thousands of modules share few folders.
    users = []
    for namespace in namespaces:
        file = str(namespace.get("__file__"))
        if file.endswith(".py") and is_users_folder(file.rpartition("/")[0]):
            users.append(namespace)
    return users


def nodes_in(*roots: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that run when these do, which leaves out the bodies of the functions that they define."""
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, Function):
            pending += reversed(list(ast.iter_child_nodes(node)))


def body_of(scope: Scope) -> Sequence[ast.AST]:
    return [scope.body] if isinstance(scope, ast.Lambda) else scope.body


def parameters(function: Function) -> list[str]:
    """Return the names of a function's parameters, in order."""
    signature = function.args
    slots = [*signature.posonlyargs, *signature.args, signature.vararg, *signature.kwonlyargs, signature.kwarg]
    return [parameter.arg for parameter in slots if parameter]


def word(node: ast.AST | None) -> str:
    """Return the identifier that a node ends in, such as `step` for `self.optimizer.step`, or an empty string."""
    field = _IDENTIFIERS.get(type(node))
    if not field:
        return ""
    return getattr(node, field) or ""


def is_generator(scope: Scope) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes_in(*body_of(scope)))


def is_stored(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)


class Program:
    """An index of the user's files. Functions are matched to calls by name, which finds too many and never too few."""

    def __init__(self, namespaces: Iterable[dict[str, Any]]) -> None:
        self.heap = Heap()
        self.parents: dict[ast.AST, ast.AST] = {}
        self.namespaces: dict[ast.AST, dict[str, Any]] = {}
        self.functions: list[Function] = []
        self.files: dict[str, ast.Module] = {}
        self._named: dict[str, list[Function | ast.ClassDef]] = defaultdict(list)
        self._methods: dict[str, list[Function]] = defaultdict(list)
        self._locals: dict[ast.AST, set[str]] = {}
        self._imports: dict[tuple[ast.AST, str], str] = {}
        self._scopes: dict[ast.AST, Scope] = {}
        self._starting_at: dict[tuple[str, int, str], list[Scope]] = defaultdict(list)
        self._callees: dict[ast.AST, list[Function]] = {}
        self._indirect: tuple[set[Function], set[Function]] | None = None
        for namespace in namespaces:
            self._read(namespace["__file__"], namespace)

    def definitions(self, code: CodeType, namespace: dict[str, Any]) -> list[Scope]:
        """Return the syntax nodes that define a code object: one, or several for lambdas that share a line."""
        tree = self._read(code.co_filename, namespace)
        if code.co_name == "<module>":
            return [tree]
        return self._starting_at[code.co_filename, code.co_firstlineno, code.co_name]

    def scopes_of(self, stack: Sequence[Running]) -> list[Scope]:
        """Return the source of the functions and modules that are under way in these frames."""
        scopes = []
        for frame, _ in stack:
            scopes += self.definitions(frame.f_code, frame.f_globals)
        return scopes

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def module_of(self, node: ast.AST) -> ast.AST:
        return [node, *self.ancestors(node)][-1]

    def scope_of(self, node: ast.AST) -> Scope:
        return self._scopes[node]

    def class_of(self, function: ast.AST) -> ast.ClassDef | None:
        parent = self.parents.get(function)
        return parent if isinstance(parent, ast.ClassDef) else None

    def place(self, node: ast.AST) -> str:
        """Return where a node is, as `file.py:line`."""
        file = next(file for file, tree in self.files.items() if tree is self.module_of(node))
        return f"{Path(file).name}:{getattr(node, 'lineno', 1)}"

    def owner(self, scope: Scope, name: str) -> Scope:
        """Return the scope whose variable a name is, when it is used in `scope`."""
        while not isinstance(scope, ast.Module) and name not in self._locals[scope]:
            scope = self.scope_of(scope)
        return scope

    def value(self, node: ast.AST) -> Any:
        """Return the live value of a global, an import or a module's attribute, or MISSING for anything else."""
        if isinstance(node, ast.Attribute):
            holder = self.value(node.value)
            return getattr(holder, node.attr, MISSING) if isinstance(holder, ModuleType) else MISSING
        if not isinstance(node, ast.Name):
            return MISSING
        owner = self.owner(self.scope_of(node), node.id)
        if isinstance(owner, ast.Module):
            return self.namespaces[owner].get(node.id, vars(builtins).get(node.id, MISSING))
        path = self._imports.get((owner, node.id), "")
        module, _, name = path.rpartition(".")
        return sys.modules.get(path) or getattr(sys.modules.get(module), name, MISSING)

    def library_path(self, node: ast.AST) -> str | None:
        """Return the dotted name of a library's member, as the user imported it, or None if this is not one."""
        if isinstance(node, ast.Attribute):
            holder = self.value(node.value)
            return f"{holder.__name__}.{node.attr}" if _is_library(holder) else None
        if not isinstance(node, ast.Name):
            return None
        owner = self.owner(self.scope_of(node), node.id)
        path = self._imports.get((owner, node.id))
        if path:
            package = sys.modules.get(path.partition(".")[0])
            return path if path[0] != "." and (package is None or _is_library(package)) else None
        if not isinstance(owner, ast.Module) or node.id in self._locals[owner]:
            return None
        if node.id not in self.namespaces[owner]:
            return f"builtins.{node.id}" if hasattr(builtins, node.id) else None
        module = getattr(self.value(node), "__module__", None)  # It came from a star import.
        return f"{module}.{node.id}" if _is_library(sys.modules.get(str(module))) else None

    def callees(self, node: ast.AST) -> list[Function]:
        """Return the user's functions that a name or an attribute may stand for. A class stands for its constructor."""
        if node not in self._callees:
            self._callees[node] = self._find_callees(node)
        return self._callees[node]

    def _find_callees(self, node: ast.AST) -> list[Function]:
        if isinstance(node, ast.Call) and word(node.func) == "getattr" and node.args[1:]:
            return self._looked_up(node)
        if not isinstance(node, ast.Name | ast.Attribute) or is_stored(node) or self.library_path(node):
            return []
        if isinstance(node, ast.Name):
            named = self._definitions_named(node)
        elif isinstance(self.value(node.value), ModuleType):
            named = self._named.get(node.attr, [])
        elif node.attr in CONSTRUCTORS:
            return []  # A class stands for those of its bases too.
        else:
            return self._methods.get(node.attr, [])
        functions = []
        for definition in named:
            functions += self._entered(definition)
        return functions

    def _definitions_named(self, name: ast.Name) -> list[Function | ast.ClassDef]:
        """Return the functions and classes that a name may stand for. A name that a scope defines means its own."""
        owner = self.owner(self.scope_of(name), name.id)
        imported = self._imports.get((owner, name.id))
        if imported:
            return self._named.get(imported.rpartition(".")[2], [])
        named = self._named.get(name.id, [])
        if not isinstance(owner, ast.Module) or name.id in self._locals[owner]:
            return [definition for definition in named if self.scope_of(definition) is owner]
        return named

    def reachable(self, nodes: Iterable[ast.AST], avoiding: Collection[ast.AST] = ()) -> set[ast.AST]:
        """Return these nodes, with those of every function that they name, and so on."""
        reached: set[ast.AST] = set()
        entered: set[Function] = set()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node in avoiding:
                continue
            reached.add(node)
            for function in self.callees(node):
                if function not in entered:
                    entered.add(function)
                    pending += nodes_in(*body_of(function))
        return reached

    def callbacks(self, stack: Sequence[Running]) -> list[Function]:
        """Return the functions that can run without being named at that moment: hooks, and those passed as values."""
        if self._indirect is None:
            self._indirect = self._find_indirect()
        hooks, passed = self._indirect
        callable_now = hooks | (passed - set(self.scopes_of(stack)))
        return [function for function in self.functions if function in callable_now]

    def callback_nodes(self, stack: Sequence[Running]) -> list[ast.AST]:
        """Return the nodes in the bodies of the callbacks."""
        nodes: list[ast.AST] = []
        for function in self.callbacks(stack):
            nodes += nodes_in(*body_of(function))
        return nodes

    def _find_indirect(self) -> tuple[set[Function], set[Function]]:
        """Return the functions that a library may call as hooks, and those that are passed around as values."""
        passed: set[Function] = set()
        named: set[Function] = set()
        for node, parent in list(self.parents.items()):
            callees = self.callees(node)
            named.update(callees)
            is_called = isinstance(parent, ast.Call) and parent.func is node
            if not is_called:
                passed.update(function for function in callees if word(function) not in CONSTRUCTORS)
        hooks = {function for function in self.functions if self._is_hook(function, function in named)}
        return hooks, passed

    def remaining(self, stack: Sequence[Running]) -> list[ast.AST]:
        """Return the nodes that these frames have yet to run: what follows their lines, and the loops around them."""
        remaining: list[ast.AST] = []
        for frame, line in stack:
            for scope in self.definitions(frame.f_code, frame.f_globals):
                for node in nodes_in(*body_of(scope)):
                    repeats = isinstance(node, Loop) and node.lineno <= line <= (node.end_lineno or line)
                    follows = isinstance(node, ast.stmt) and node.lineno > line
                    if repeats or follows:
                        remaining += nodes_in(node)
        return remaining

    def later(self, stack: Sequence[Running]) -> set[ast.AST]:
        """Return every node that can still run, from the moment at which this was the stack."""
        callbacks = self.callback_nodes(stack)
        return self.reachable([*self.remaining(stack), *callbacks])

    def in_order(self, nodes: Iterable[ast.AST]) -> list[ast.AST]:
        """Sort nodes by their place in the source, so that the same obstacle is named each time."""
        wanted = set(nodes)
        in_reading_order = [node for node in self.parents if node in wanted]
        return sorted(in_reading_order, key=lambda node: getattr(node, "lineno", 0))

    def _looked_up(self, call: ast.Call) -> list[Function]:
        """Return the user's methods that a `getattr` call may return. With a computed name, that may be any."""
        holder, name = call.args[:2]
        if isinstance(name, ast.Constant):
            return self._methods.get(str(name.value), [])
        is_called = getattr(self.parents[call], "func", None) is call or word(holder) == "self"
        if not is_called or _is_library(self.value(holder)):
            return []
        methods = [function for function in self.functions if self.class_of(function)]
        return [method for method in methods if word(method) not in CONSTRUCTORS]

    def _is_hook(self, function: Function, is_named: bool) -> bool:
        """Tell whether a library or Python may call a function. `is_named` says that the user's own code names it."""
        if isinstance(function, ast.Lambda) or is_generator(function):  # A generator may be half way through.
            return True
        owner = self.class_of(function)
        if not owner:
            return bool(function.decorator_list) and not is_named
        if function.name in CONSTRUCTORS | _SET_UP_HOOKS:
            return False
        if function.name.startswith("__") and function.name.endswith("__"):
            return True
        if function.name in _CALLED_BY_LIBRARIES and (owner.bases or not is_named):
            return True
        bases_with_hooks = {word(base) for base in owner.bases} - _BASES_WITHOUT_HOOKS
        if is_named:  # A base of the user's own calls it by name, and that has been followed.
            bases_with_hooks -= self._named.keys()
        return bool(bases_with_hooks)

    def _entered(self, named: Function | ast.ClassDef) -> list[Function]:
        """Return the functions that run when this is called: for a class, its constructors and those of its bases."""
        if not isinstance(named, ast.ClassDef):
            return [named]
        functions: list[Function] = [
            member for member in named.body if isinstance(member, ast.FunctionDef) and member.name in CONSTRUCTORS
        ]
        for base in named.bases:
            if word(base) != named.name:
                for definition in self._named.get(word(base), []):
                    functions += self._entered(definition)
        return functions

    def _read(self, file: str, namespace: dict[str, Any]) -> ast.Module:
        """Parse a file and add it to the index, unless that has been done."""
        if file in self.files:
            return self.files[file]
        tree = self.files[file] = ast.parse("".join(linecache.getlines(file)))
        self.namespaces[tree] = namespace
        self._indirect = None
        self._callees.clear()
        for node in ast.walk(tree):
            for child in ast.iter_child_nodes(node):
                if not _is_shared_node(child):
                    self.parents[child] = node
                    self._scopes[child] = node if isinstance(node, Scope) else self._scopes[node]
            if isinstance(node, Scope):
                self._index_variables(node)
            if isinstance(node, Function):
                self.functions.append(node)
                first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
                self._starting_at[file, first_line, word(node) or "<lambda>"].append(node)
            if isinstance(node, Function) and self.class_of(node):
                self._methods[word(node)].append(node)
            elif isinstance(node, Function | ast.ClassDef):
                self._named[word(node)].append(node)
        return tree

    def _index_variables(self, scope: Scope) -> None:
        """Record a scope's local names, and the dotted path behind each name that it imports."""
        names = set() if isinstance(scope, ast.Module) else set(parameters(scope))
        outer: set[str] = set()
        for node in nodes_in(*body_of(scope)):
            if isinstance(node, Function | ast.ClassDef) or (isinstance(node, ast.Name) and is_stored(node)):
                names.add(word(node))
            elif isinstance(node, ast.Global | ast.Nonlocal):
                outer.update(node.names)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name, path in _imported(node):
                    names.add(name)
                    self._imports[scope, name] = path
        self._locals[scope] = names - outer


def _imported(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    """Yield each name that an import binds, with the dotted path that it stands for."""
    for alias in statement.names:
        if isinstance(statement, ast.ImportFrom):
            yield alias.asname or alias.name, f"{'.' * statement.level}{statement.module or ''}.{alias.name}"
        elif alias.asname:
            yield alias.asname, alias.name
        else:
            package = alias.name.partition(".")[0]
            yield package, package


def _is_shared_node(node: ast.AST) -> bool:
    """Return whether a node is an operator or a context. Python reuses those, so they have no single parent."""
    return isinstance(node, ast.expr_context | ast.operator | ast.cmpop | ast.boolop | ast.unaryop)


def _is_library(value: Any) -> bool:
    return isinstance(value, ModuleType) and _is_library_module(value)


@functools.cache
def _is_library_module(value: ModuleType) -> bool:
    place = vars(value).get("__file__") or next(iter(vars(value).get("__path__", ())), None)
    return not place or not is_users(f"{place}/")
