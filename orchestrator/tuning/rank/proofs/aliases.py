"""Finds, on the live heap, every name by which the user's code can get at some objects."""

import ast
import enum
import functools
import gc
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from orchestrator.trial.frames import is_users
from orchestrator.tuning.rank.proofs import known
from orchestrator.tuning.rank.proofs.heap import CONTAINERS, attributes_of, cells_of, is_users_class, memory_of
from orchestrator.tuning.rank.proofs.program import Program, Running, word

_HOLDERS = ("Thread", "Timer", "DataLoader", "DataLoaderShard")
MOST_INSTANCES = 200  # of one class. More are a data set's records.
MOST_LIBRARY_DEPTH = 4  # A trainer holds its loader a few objects deep. Beyond that lies the whole interpreter.


class Share(enum.Flag):
    """What an expression's value may have in common with the watched objects."""

    NONE = 0
    ITSELF = 1
    PARTS = 2
    """Its items or attributes."""
    BOTH = 3


class Aliases:
    """The share of the watched objects in each variable and attribute that exists now.

    The search starts from the user's globals, frames and objects, and goes through containers, closures and attributes.
    """

    def __init__(
        self, program: Program, stack: Sequence[Running], watched: Iterable[Any], bulk: Sequence[dict[int, Any]] = ()
    ) -> None:
        """The objects in `bulk` are watched too, but not looked into."""
        self._bulk = bulk
        self.variables: dict[tuple[ast.AST, str], Share] = defaultdict(lambda: Share.NONE)
        self.own_attributes: dict[str, Share] = defaultdict(lambda: Share.NONE)
        """By name, for the attributes of the watched objects."""
        self.other_attributes: dict[str, Share] = defaultdict(lambda: Share.NONE)
        """By name, for the attributes of all other objects."""
        self.fields: set[str] = set()
        """The names under which a watched object holds a value, and not a method."""
        self.bound_functions: set[ast.AST] = set()
        """The functions to which a partial or a thread will pass a watched object."""
        self.bound_methods: dict[str, str] = {}
        """The methods of watched objects, by the names that hold them, as after `add = samples.append`."""
        self._program, self._watched = program, {id(each): each for each in watched}
        self._memories = {memory_of(each) for each in self._watched.values()} - {None}
        self._seen: dict[int, tuple[Any, Share]] = {}
        self._pending: deque[tuple[Any, int]] = deque((each, 0) for each in self._watched.values())
        self._pending += [(each, 0) for each in _held_by_libraries(program)]
        self.classes = {kind.__name__ for each in self._watched.values() for kind in type(each).__mro__}
        for frame, _ in stack:
            for scope in program.definitions(frame.f_code, frame.f_globals):
                self._note_variables(scope, dict(frame.f_locals).items())
        for tree, namespace in list(program.namespaces.items()):
            self._note_variables(tree, [item for item in namespace.items() if item[0] != "__builtins__"])
        while self._pending:
            self._look_into(*self._pending.popleft())

    def _note_variables(self, scope: Any, variables: Iterable[tuple[str, Any]]) -> None:
        for name, value in variables:
            self.variables[self._program.owner(scope, name), name] |= self._named(name, value, 0)

    def _named(self, name: str, value: Any, depth: int) -> Share:
        if type(value) in (BuiltinMethodType, MethodType) and id(value.__self__) in self._watched:
            self.bound_methods[name] = value.__name__
        return self._share(value, depth)

    def _share(self, value: Any, depth: int) -> Share:
        if known.is_immutable(value):
            return Share.NONE
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        is_watched = id(value) in self._watched or any(id(value) in each for each in self._bulk)
        share = Share.BOTH if is_watched or memory_of(value) in self._memories else Share.NONE
        self._seen[id(value)] = value, share
        if issubclass(type(value), CONTAINERS):
            items, bulk = self._program.heap.contents(value)
            parts: list[Any] = [self._share(item, depth) for item in items]
            parts += [bulk and not bulk.keys().isdisjoint(each) for each in (self._watched, *self._bulk)]
            if type(value) in CONTAINERS:
                share = (share & Share.ITSELF) | (Share.PARTS if any(parts) else Share.NONE)
            elif any(parts):
                share |= Share.PARTS
            self._seen[id(value)] = value, share
        if type(value) not in CONTAINERS and id(value) not in self._watched:
            self._pending.append((value, depth))
        return share

    def _look_into(self, value: Any, depth: int) -> None:
        if type(value) is FunctionType and is_users(value.__code__.co_filename):
            for scope in self._program.definitions(value.__code__, value.__globals__):
                self._note_variables(scope, cells_of(value))
        elif type(value) is GeneratorType and (frame := value.gi_frame) and is_users(frame.f_code.co_filename):
            for scope in self._program.definitions(frame.f_code, frame.f_globals):
                self._note_variables(scope, dict(frame.f_locals).items())
        elif type(value) is MethodType:
            self._share(value.__self__, depth)
        elif type(value) is functools.partial:
            self._bind(value.func, [*value.args, *value.keywords.values()])
        elif issubclass(type(value), threading.Thread):
            own = attributes_of(value)
            self._bind(own.get("_target"), [*own.get("_args", ()), *own.get("_kwargs", {}).values()])
        if type(value) in (ModuleType, FunctionType) or known.is_tensor(value):
            return
        is_class = issubclass(type(value), type)
        users = is_users_class(value if is_class else type(value))
        if users or (not is_class and depth < MOST_LIBRARY_DEPTH):
            table = self.own_attributes if id(value) in self._watched else self.other_attributes
            for name, held in (dict(vars(value)) if is_class else attributes_of(value)).items():
                table[name] |= self._named(name, held, 0 if users else depth + 1)
                method = held if is_class else getattr(type(value), name, None)
                if table is self.own_attributes and type(method) not in (FunctionType, staticmethod, classmethod):
                    self.fields.add(name)

    def _bind(self, function: Any, arguments: list[Any]) -> None:
        self._share(function, 0)
        function = getattr(function, "__func__", function)
        shared = [self._share(each, 0) for each in arguments]
        if any(shared) and type(function) is FunctionType and is_users(function.__code__.co_filename):
            self.bound_functions.update(self._program.definitions(function.__code__, function.__globals__))


@functools.lru_cache(maxsize=1)
def _held_by_libraries(program: Program) -> list[Any]:
    """Return the threads, loaders and objects of the user's, since a library may hand any of them to a hook."""
    every = gc.get_objects()
    names = {word(node) for node in program.parents if isinstance(node, ast.ClassDef)}
    kinds = {
        kind
        for kind in set(map(type, every))
        if kind.__name__ in _HOLDERS or (kind.__name__ in names and is_users_class(kind))
    }
    instances = defaultdict(list)
    for each in [each for each in every if type(each) in kinds]:
        instances[type(each)].append(each)
    return [each for alike in instances.values() for each in alike[:MOST_INSTANCES]]
