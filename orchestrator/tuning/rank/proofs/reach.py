"""Collects the objects and the code that fetching a batch can get at, and what among them is not known to be safe."""

import ast
import contextlib
import functools
import pickle
import random
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import PurePath
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from orchestrator.trial.frames import is_users
from orchestrator.tuning.rank.proofs import known
from orchestrator.tuning.rank.proofs.heap import CONTAINERS, attributes_of, cells_of, is_users_class
from orchestrator.tuning.rank.proofs.program import CONSTRUCTORS, MISSING, Function, Program, body_of, word

MOST_VALUES_COMPARED = 1 << 20  # of one array
_GLOBAL_GENERATORS = {id(random.random.__self__): "random", id(np.random.rand.__self__): "numpy.random"}  # type: ignore[attr-defined]
_GENERATORS = ("random.Random", "numpy.random.", "torch._C.Generator", "itertools.count")
_HARMLESS_BASES = known.INERT_BASES + known.STATELESS_CLASSES
_FULLY_VISITED = ("collections.OrderedDict", "collections.Counter", "collections.deque", "builtins.object")
_UNUSED_SPECIALS = CONSTRUCTORS | {"__repr__", "__dict__", "__weakref__", "__annotations__", "__orig_bases__"}


class Reach:
    """A walk from some roots, through containers, objects, closures and the globals that their code names.

    Of an object of the user's, only the attributes that the code found so far names are followed, so the walk goes on
    until no new name turns up. A library's object or function must be on a list in `known`.
    """

    def __init__(self, program: Program, roots: Iterable[Any], skipped: Iterable[Any] = ()) -> None:
        self.objects: dict[int, Any] = {}
        self.bulk: list[dict[int, Any]] = []
        """What each large container holds, of which only examples are among the objects."""
        self.functions: list[Function] = []
        self.attributes: set[str] = set()
        """The names of the attributes that the code reads."""
        self.stored: set[str] = set()
        """The names that the code reads, and under which a reached object or module holds a value."""
        self.variables: set[tuple[ast.AST, str]] = set()
        """The globals and closure variables that are read."""
        self.strings: set[str] = set()
        """The strings and paths among the values that are read."""
        self.library_calls: dict[ast.AST | None, str] = {}
        self.obstacles: list[str] = []
        self.state: dict[tuple[int, str], Any] = {}
        """A summary of each value, by its holder and its name, to compare with a later walk's."""
        self.draws: set[str] = set()
        """The modules whose global generators are used."""
        self._program = program
        self._skipped = {id(value) for value in skipped}
        self._unread: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        """By name, the holders and values of the attributes that no code has named yet."""
        self._pending: deque[tuple[Any, str]] = deque((root, type(root).__name__) for root in roots)
        while self._pending:
            self._visit(*self._pending.popleft())

    def _follow(self, holder: Any, name: str, value: Any) -> None:
        """Record a value that fetching reads, and queue it for a visit unless it is immutable."""
        if not known.is_immutable(value):
            self._pending.append((value, name))
            self.state[id(holder), name] = id(value)
            return
        self.state[id(holder), name] = repr(value)
        if isinstance(value, str | PurePath):
            self.strings.add(str(value))

    def _name(self, attribute: str) -> None:
        """Note that some code names an attribute, and follow it on every object that was found to have it."""
        self.attributes.add(attribute)
        for holder, value in self._unread.pop(attribute, ()):
            self.stored.add(attribute)
            self._follow(holder, attribute, value)

    def _offer(self, holder: Any, attributes: dict[str, Any]) -> None:
        """Follow those of an object's attributes that code has named, and keep the rest until some code does.

        Special methods and `forward` count as named.
        """
        for name, value in attributes.items():
            is_special = name.startswith("__") and callable(value) and name not in _UNUSED_SPECIALS
            as_written = _unmangled(name)
            self._unread[as_written].append((holder, value))
            if is_special or as_written in self.attributes or name == "forward":
                self._name(as_written)

    def _visit(self, value: Any, name: str) -> None:
        """Record a mutable object once, and follow it according to its type. `name` is what obstacles call it."""
        if known.is_immutable(value) or id(value) in self.objects or id(value) in self._skipped:
            return
        self.objects[id(value)] = value
        kind = type(value)
        if kind is FunctionType and is_users(value.__code__.co_filename):
            self._read_function(value)
        elif kind in (MethodType, BuiltinMethodType) and not isinstance(value.__self__, ModuleType | type | None):
            self._visit_method(value, name)
        elif kind in (functools.partial, staticmethod, classmethod, property, MethodType):
            for part in ("func", "args", "keywords", "__func__", "__self__", "fget"):
                self._pending.append((getattr(value, part, None), name))
        elif kind is ModuleType:
            self._offer(value, {key: member for key, member in vars(value).items() if key[:2] != "__"})
        elif issubclass(kind, type) and is_users_class(value):
            self._visit_class(value, constructed=True)
        elif kind in (FunctionType, BuiltinMethodType, np.ufunc) or issubclass(kind, type):
            self._call_library(None, known.path_of(value))
        elif issubclass(kind, np.ndarray) or known.is_tensor(value):
            self._visit_array(value, name)
        else:
            self._visit_object(value, name)

    def _visit_method(self, method: Any, name: str) -> None:
        """Follow a bound method's object, and add an obstacle if it is a library's method that may mutate it."""
        module = _GLOBAL_GENERATORS.get(id(method.__self__))
        if module:
            self._call_library(None, f"{module}.{method.__name__}")
            return
        self._pending.append((method.__self__, name))
        self._name(method.__name__)
        is_own = type(method) is MethodType and is_users_class(type(method.__self__))
        if not is_own and not known.only_reads(method.__name__):
            self.obstacles.append(f"`{name}` is the method {method.__name__}, which may change its object")

    def _visit_array(self, array: Any, name: str) -> None:
        """Record a checksum of an array or a tensor. A weight, or a tensor off the CPU, is an obstacle."""
        if known.is_tensor(array):
            if array.requires_grad or "Parameter" in type(array).__name__ or array.device.type != "cpu":
                self.obstacles.append(f"`{name}` is a model's weight, or is on a device")
                return
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no such type or layout.
                self.state[id(array), name] = _checksum(array.numpy())
        elif array.dtype == object:
            self._visit_items(array, name)
        elif not isinstance(array, np.memmap):
            self.state[id(array), name] = _checksum(array)

    def _visit_items(self, container: Any, name: str) -> None:
        items, bulk = self._program.heap.contents(container)
        self._pending += [(item, name) for item in items]
        if bulk:
            self.bulk.append(bulk)
        length = len(container) if type(container) in CONTAINERS else 0  # A subclass's `__len__` may be the user's.
        self.state[id(container), name] = (length, len(bulk or items))

    def _visit_class(self, kind: type, constructed: bool = False) -> None:
        """Pass to `_offer` the members of a user's class and bases. If `constructed`, follow its constructors too."""
        for base in filter(is_users_class, kind.__mro__):
            self.objects.setdefault(id(base), base)
            members = {key: member for key, member in vars(base).items() if not _is_generated(member)}
            self._offer(base, members)
            if constructed:
                self._pending += [(members[key], key) for key in CONSTRUCTORS & members.keys()]

    def _visit_object(self, value: Any, name: str) -> None:
        """Visit an instance, in the way that its base classes from libraries allow. An unknown one is an obstacle."""
        kind = type(value)
        attributes = attributes_of(value)
        bases = [known.path_of(base) for base in kind.__mro__ if not is_users_class(base)]
        nearest = bases[0]
        self._visit_class(kind)
        if issubclass(kind, CONTAINERS):
            self._visit_items(value, name)
        # An instance of a built-in type itself that shows no attributes, such as an iterator, hides its state.
        is_transparent = attributes or kind in CONTAINERS or nearest != known.path_of(kind)

        if any(base.startswith(known.SEALED_CLASSES) for base in bases):
            # Hugging Face keeps a data set's transform here.
            self._pending.append((attributes.get("_format_kwargs"), name))
        elif "PIL.Image.Image" in bases and attributes.get("fp") is None:
            pass  # An image that has been decoded holds no file.
        elif is_users_class(kind) and not all(base.startswith(_HARMLESS_BASES) for base in bases):
            self.obstacles.append(f"`{name}` is a {kind.__name__}, whose base class may keep state")
        elif nearest.startswith(known.INERT_BASES) and is_transparent:
            self._offer(value, attributes)
        elif nearest.startswith(known.STATELESS_CLASSES):
            self._visit_stateless(nearest, attributes)
        elif nearest not in _FULLY_VISITED:
            self.obstacles.append(f"`{name}` is a {kind.__name__}, which may keep state")
            self.state[id(value), name] = _opaque_state(value, nearest)

    def _visit_stateless(self, class_path: str, attributes: dict[str, Any]) -> None:
        """Follow all attributes of a library's object, since the code that names them is not read."""
        if ".transforms." in class_path or "data_collator" in class_path:
            self.draws.add("torch")
        self.attributes |= attributes.keys()
        self.stored |= attributes.keys() - {"data", "training"}
        self._pending += [(value, name) for name, value in attributes.items()]

    def _read_function(self, function: FunctionType) -> None:
        """Follow a function of the user's: its defaults, its attributes, its closure, and all that its code names."""
        definitions = self._program.definitions(function.__code__, function.__globals__)
        if not definitions:
            self.obstacles.append(f"the source of {function.__name__} was not found")
        for name, default in (*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()):
            self._follow(function, f"{function.__name__}'s default {name}", default)
        self._offer(function, {key: value for key, value in vars(function).items() if key != "__wrapped__"})
        for definition in definitions:
            assert not isinstance(definition, ast.Module)
            self.functions += [node for node in ast.walk(definition) if isinstance(node, Function)]
            for name, value in cells_of(function):
                self.variables.add((self._program.owner(definition, name), name))
                if name != "__class__" and not isinstance(value, ModuleType):
                    self._follow(function, name, value)
            for statement in body_of(definition):
                for node in ast.walk(statement):
                    self._read_node(node)

    def _read_node(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name | ast.Attribute):
            self._read_identifier(node)
        elif isinstance(node, ast.Call) and word(node.func) in ("getattr", "hasattr", "attrgetter", "methodcaller"):
            named = node.args[1 if word(node.func).endswith("attr") else 0]
            if isinstance(named, ast.Constant):
                self._name(str(named.value))
            else:
                self.obstacles.append(f"{self._program.place(node)} looks up an attribute by a computed name")

    def _read_identifier(self, node: ast.Name | ast.Attribute) -> None:
        """Note that a variable or an attribute is read, and follow its value if that is a global's or a library's."""
        program = self._program
        name = word(node)
        value = program.value(node)
        path = program.library_path(node)
        if isinstance(node, ast.Name):
            owner = program.owner(program.scope_of(node), name)
            if isinstance(owner, ast.Module):
                self.variables.add((owner, name))
        elif name == "__dict__":
            self.obstacles.append(f"{program.place(node)} looks up an attribute by a computed name")
        elif not path:
            self._name(name)
        if isinstance(value, ModuleType) and isinstance(program.parents[node], ast.Attribute):
            return  # Of `module.member`, only the member is followed.
        if path and (value is MISSING or callable(value)):
            self._call_library(node, path)
        elif value is not MISSING:
            self.stored.add(name)
            self._follow(program.namespaces[program.module_of(node)], name, value)

    def _call_library(self, node: ast.AST | None, path: str) -> None:
        """Record a library's function, and any global generator that it draws from.

        With a `node`, it is judged later at that place. With None, it is an obstacle now unless it is known to be pure.
        """
        module, _, name = path.rpartition(".")
        if module in ("random", "numpy.random") and name not in ("Random", "RandomState", "default_rng"):
            self.draws.add(module)
        elif module.startswith("torch") and ("rand" in name or name in ("normal", "bernoulli", "multinomial")):
            self.draws.add("torch")
        if node:
            self.library_calls[node] = path
        elif not known.is_pure(path):
            self.obstacles.append(f"fetching calls {path}, which may keep state")


def _unmangled(name: str) -> str:
    """Return an attribute's name as the code writes it: `__cache` for `_Data__cache`."""
    if "__" in name[1:-2]:
        return name[name.index("__") :]
    return name


def _is_generated(member: Any) -> bool:
    """Tell whether Python or a library put this into a class of the user's, as `dataclass` and `__slots__` do."""
    if type(member) is FunctionType:
        return not is_users(member.__code__.co_filename) and not hasattr(member, "__wrapped__")
    return type(member).__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter")


def _checksum(array: Any) -> int:
    return zlib.crc32(array.flat[:: 1 + array.size // MOST_VALUES_COMPARED].tobytes())


def _opaque_state(value: Any, path: str) -> Any:
    """Return a comparable snapshot of an `lru_cache`, a random generator or an open file, or else None."""
    with contextlib.suppress(Exception):
        if path == "functools._lru_cache_wrapper":
            return value.cache_info().currsize
        if path.startswith(_GENERATORS):
            return value.get_state().tolist() if path.startswith("torch") else pickle.dumps(value)
        if path.startswith("_io."):
            return value.tell()
    return None
