"""Finds, on the live heap, every name by which the user's code can get at some objects."""

import ast
import contextlib
import enum
import functools
import gc
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from types import BuiltinMethodType, FunctionType, GeneratorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from orchestrator.measure.tuning.proofs import known
from orchestrator.measure.tuning.proofs.program import Program, Running, word
from orchestrator.node.child import is_users

CONTAINERS = (list, tuple, set, frozenset, dict, deque)
MOST_LIBRARY_DEPTH = 4  # A trainer holds its loader a few objects deep. Beyond that lies the whole interpreter.


class Share(enum.Flag):
    """What an expression's value may have in common with the watched objects."""

    NONE = 0
    ITSELF = 1
    PARTS = 2
    """Its items or attributes."""
    BOTH = 3


def items_of(container: Any) -> list[Any]:
    """Return what a built-in container holds, less the immutable, without running any method of the user's."""
    base = next(kind for kind in CONTAINERS if issubclass(type(container), kind))
    items = [*dict.keys(container), *dict.values(container)] if base is dict else list(base.__iter__(container))
    if all(map(known.is_immutable_type, set(map(type, items)))):
        return []
    return [item for item in items if not known.is_immutable(item)]


def attributes_of(value: Any) -> dict[str, Any]:
    """Return an object's own attributes, with its slots, and with a module's layers, weights and buffers."""
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        found |= object.__getattribute__(value, "__dict__")
    for kind in (each for each in type(value).__mro__ if "__slots__" in vars(each)):
        for name, slot in vars(kind).items():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # It has no value yet.
                    found[name] = slot.__get__(value)
    for table in ("_modules", "_parameters", "_buffers"):
        if issubclass(type(found.get(table)), dict):
            found |= found[table]
    return found


def cells_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # It has no value yet.
            yield name, None


def _memory(value: Any) -> int | None:
    """Return where the memory behind an array or a tensor begins, which is the same for all its views."""
    while issubclass(type(value), np.ndarray) and (isinstance(value.base, np.ndarray) or known.is_tensor(value.base)):
        value = value.base
    if issubclass(type(value), np.ndarray):
        return int(value.ctypes.data) if value.size else None
    try:
        return (value.untyped_storage().data_ptr() or None) if known.is_tensor(value) else None
    except (RuntimeError, NotImplementedError, ValueError):  # Sparse, sharded and lazy tensors have no storage.
        return None


class Aliases:
    """The share of the watched objects in each variable and attribute that exists now.

    The search starts from the user's globals, running frames and objects, and goes through containers, closures and objects.
    """

    def __init__(self, program: Program, stack: Sequence[Running], watched: Iterable[Any]) -> None:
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
        self._memories = {_memory(each) for each in self._watched.values()} - {None}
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
        share = Share.BOTH if id(value) in self._watched or _memory(value) in self._memories else Share.NONE
        self._seen[id(value)] = value, share
        if issubclass(type(value), CONTAINERS):
            parts = [self._share(item, depth) for item in items_of(value)]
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
    names |= {"Thread", "Timer", "DataLoader", "DataLoaderShard"}
    kinds = {kind for kind in set(map(type, every)) if kind.__name__ in names}
    return [each for each in every if type(each) in kinds]


def is_users_class(kind: Any) -> bool:
    """A script's module may have ended, so a class is a library's only if a library's module is seen to hold it."""
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    if kind.__module__ == "__main__" or (file and is_users(file)):
        return True
    return any(type(each) is FunctionType and is_users(each.__code__.co_filename) for each in vars(kind).values())
