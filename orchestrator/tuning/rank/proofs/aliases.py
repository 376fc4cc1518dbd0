"""Finds, on the live heap, every name by which the user's code can get at some objects."""

import ast
import enum
import functools
import gc
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from types import BuiltinMethodType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from orchestrator.trial.frames import is_users
from orchestrator.tuning.rank.proofs import known
from orchestrator.tuning.rank.proofs.heap import CONTAINERS, attributes_of, cells_of, is_users_class, memory_of
from orchestrator.tuning.rank.proofs.program import Program, Running, word

_HOLDERS = ("Thread", "Timer", "DataLoader", "DataLoaderShard")
MOST_INSTANCES = 200  # of one class. More are a data set's records.
MOST_LIBRARY_DEPTH = 4  # A trainer holds its loader a few objects deep. Beyond that lies the whole interpreter.


class Aliasing(enum.Flag):
    """How a value may alias the watched objects: not at all, by being one, by containing one, or both."""

    NONE = 0
    ITSELF = 1
    PARTS = 2
    """The value's items or attributes may be watched objects."""
    BOTH = 3


class Aliases:
    """Records, for each live variable and attribute, whether it is or contains a watched object: its `Aliasing`.

    The search starts from the user's globals, frames and objects, and goes through containers, closures and attributes.
    """

    def __init__(
        self, program: Program, stack: Sequence[Running], watched: Iterable[Any], bulk: Sequence[dict[int, Any]] = ()
    ) -> None:
        """Search for aliases of `watched`. Objects in `bulk`, by id, are watched too, but not looked into."""
        self._bulk = bulk
        self.variables: dict[tuple[ast.AST, str], Aliasing] = defaultdict(lambda: Aliasing.NONE)
        self.own_attributes: dict[str, Aliasing] = defaultdict(lambda: Aliasing.NONE)
        """By name, for the attributes of the watched objects."""
        self.other_attributes: dict[str, Aliasing] = defaultdict(lambda: Aliasing.NONE)
        """By name, for the attributes of all other objects."""
        self.fields: set[str] = set()
        """The names under which a watched object holds a value, and not a method."""
        self.bound_functions: set[ast.AST] = set()
        """The functions to which a partial or a thread will pass a watched object."""
        self.bound_methods: dict[str, str] = {}
        """The methods of watched objects, by the names that hold them, as after `add = samples.append`."""
        self._program = program
        self._watched = {id(value): value for value in watched}
        self._memories = {memory_of(value) for value in self._watched.values()} - {None}
        self._seen: dict[int, tuple[Any, Aliasing]] = {}
        """By identity. Each value is held on to, so that no other can take its id."""
        self._pending: deque[tuple[Any, int]] = deque()
        """The objects to look into, each with how many objects of libraries lie between it and the user's code."""
        self.classes: set[str] = set()
        """The names of the watched objects' classes and base classes."""
        for value in self._watched.values():
            self.classes.update(kind.__name__ for kind in type(value).__mro__)
        self._search(stack)

    def _search(self, stack: Sequence[Running]) -> None:
        """Visit all that the watched objects, the stack's frames and the user's globals lead to, breadth first."""
        roots = [*self._watched.values(), *_held_by_libraries(self._program)]
        self._pending.extend((root, 0) for root in roots)
        for frame, _ in stack:
            self._note_frame(frame)
        for tree, namespace in list(self._program.namespaces.items()):
            self._note_variables(tree, [(name, value) for name, value in namespace.items() if name != "__builtins__"])
        while self._pending:
            value, depth = self._pending.popleft()
            self._look_into_callable(value, depth)
            self._look_into_attributes(value, depth)

    def _note_frame(self, frame: FrameType) -> None:
        for scope in self._program.definitions(frame.f_code, frame.f_globals):
            self._note_variables(scope, dict(frame.f_locals).items())

    def _note_variables(self, scope: Any, variables: Iterable[tuple[str, Any]]) -> None:
        for name, value in variables:
            self.variables[self._program.owner(scope, name), name] |= self._named(name, value, 0)

    def _named(self, name: str, value: Any, depth: int) -> Aliasing:
        """Return the `Aliasing` of the value called `name`, and record the name if it is a watched object's method."""
        if type(value) in (BuiltinMethodType, MethodType) and id(value.__self__) in self._watched:
            self.bound_methods[name] = value.__name__
        return self._share(value, depth)

    def _share(self, value: Any, depth: int) -> Aliasing:
        """Return whether a live value is or contains a watched object. Queue other objects to be looked into."""
        if known.is_immutable(value):
            return Aliasing.NONE
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        is_watched = id(value) in self._watched or any(id(value) in bulk for bulk in self._bulk)
        share = Aliasing.BOTH if is_watched or memory_of(value) in self._memories else Aliasing.NONE
        self._seen[id(value)] = value, share  # before the items, since a container may hold itself
        if issubclass(type(value), CONTAINERS):
            if type(value) in CONTAINERS:  # It has no attributes, so its items alone decide about its parts.
                share &= Aliasing.ITSELF
            if self._holds_watched(value, depth):
                share |= Aliasing.PARTS
            self._seen[id(value)] = value, share
        if type(value) not in CONTAINERS and id(value) not in self._watched:
            self._pending.append((value, depth))
        return share

    def _holds_watched(self, container: Any, depth: int) -> bool:
        """Return whether any item of a container is or contains a watched object."""
        contents = self._program.heap.contents(container)
        shares = [self._share(item, depth) for item in contents.items]  # all of them, so that each is looked into
        if any(shares):
            return True
        if not contents.bulk:
            return False
        return any(not contents.bulk.keys().isdisjoint(watched) for watched in (self._watched, *self._bulk))

    def _look_into_callable(self, value: Any, depth: int) -> None:
        """Note what code carries with it: a closure, a generator's frame, a method's object, or bound arguments."""
        if _is_users_function(value):
            for scope in self._program.definitions(value.__code__, value.__globals__):
                self._note_variables(scope, cells_of(value))
        elif type(value) is GeneratorType and value.gi_frame and is_users(value.gi_frame.f_code.co_filename):
            self._note_frame(value.gi_frame)
        elif type(value) is MethodType:
            self._share(value.__self__, depth)
        elif type(value) is functools.partial:
            self._bind(value.func, [*value.args, *value.keywords.values()])
        elif issubclass(type(value), threading.Thread):
            thread = attributes_of(value)
            self._bind(thread.get("_target"), [*thread.get("_args", ()), *thread.get("_kwargs", {}).values()])

    def _look_into_attributes(self, value: Any, depth: int) -> None:
        """Note the attributes of the user's classes and objects, and of a library's objects that are near enough."""
        if type(value) in (ModuleType, FunctionType) or known.is_tensor(value):
            return
        is_class = issubclass(type(value), type)
        belongs_to_user = is_users_class(value if is_class else type(value))
        if not belongs_to_user and (is_class or depth >= MOST_LIBRARY_DEPTH):
            return
        is_watched = id(value) in self._watched
        table = self.own_attributes if is_watched else self.other_attributes
        attributes = dict(vars(value)) if is_class else attributes_of(value)
        for name, held in attributes.items():
            table[name] |= self._named(name, held, 0 if belongs_to_user else depth + 1)
            in_class = held if is_class else getattr(type(value), name, None)
            if is_watched and type(in_class) not in (FunctionType, staticmethod, classmethod):
                self.fields.add(name)

    def _bind(self, function: Any, arguments: list[Any]) -> None:
        """Add a user's function to `bound_functions` if any of these arguments is or contains a watched object."""
        self._share(function, 0)
        function = getattr(function, "__func__", function)
        shares = [self._share(argument, 0) for argument in arguments]
        if any(shares) and _is_users_function(function):
            self.bound_functions.update(self._program.definitions(function.__code__, function.__globals__))


def _is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and is_users(value.__code__.co_filename)


@functools.lru_cache(maxsize=1)
def _held_by_libraries(program: Program) -> list[Any]:
    """Return the threads, loaders and objects of the user's, since a library may hand any of them to a hook."""
    objects = gc.get_objects()
    class_names = {word(node) for node in program.parents if isinstance(node, ast.ClassDef)}
    kinds = {
        kind
        for kind in set(map(type, objects))
        if kind.__name__ in _HOLDERS or (kind.__name__ in class_names and is_users_class(kind))
    }
    instances = defaultdict(list)
    for instance in [instance for instance in objects if type(instance) in kinds]:
        instances[type(instance)].append(instance)
    held = []
    for alike in instances.values():
        held += alike[:MOST_INSTANCES]
    return held
