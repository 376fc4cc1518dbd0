"""Looks into live objects without running any code of the user's, and fast enough for a data set that is in memory."""

import contextlib
import gc
import sys
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

from orchestrator.trial.frames import is_users
from orchestrator.tuning.rank.proofs import known

CONTAINERS = (list, tuple, set, frozenset, dict, deque)
MOST_ITEMS_VISITED = 200
EXAMPLES = 8  # of each type, at each depth of a larger container


class Contents(NamedTuple):
    """What a container holds, less the immutable."""

    items: list[Any]
    """To be visited one by one."""
    bulk: dict[int, Any]
    """By identity, all that a large container holds at any depth. Each has an example of its type among the items."""


class Heap:
    """Lists the contents of live containers. Large ones are cached, so use it for one moment of the run only."""

    def __init__(self) -> None:
        self._large: dict[int, tuple[Any, Contents]] = {}

    def contents(self, container: Any) -> Contents:
        """Return a container's mutable items. For a large one, return examples, and index all the rest by id."""
        if id(container) in self._large:
            return self._large[id(container)][1]
        if issubclass(type(container), np.ndarray):
            items = list(container.flat)
        elif issubclass(type(container), dict):
            items = [*dict.keys(container), *dict.values(container)]
        else:
            items = list(next(kind for kind in CONTAINERS if issubclass(type(container), kind)).__iter__(container))
        if len(items) <= MOST_ITEMS_VISITED:
            return Contents([item for item in items if not known.is_immutable(item)], {})
        self._large[id(container)] = container, _in_bulk(items)
        return self._large[id(container)][1]


def _in_bulk(level: list[Any]) -> Contents:
    """Index by id all that a large container's items hold, at any depth, and choose the items to visit.

    Of containers, arrays and instances of the user's classes, only `EXAMPLES` of each type and depth are chosen.
    """
    items: list[Any] = []
    bulk: dict[int, Any] = {}
    while level:
        deeper = []
        for kind in set(map(type, level)):
            if known.is_immutable_type(kind):
                continue
            found = {id(each): each for each in level if type(each) is kind and id(each) not in bulk}
            is_record = kind in CONTAINERS or is_users_class(kind)
            is_array = issubclass(kind, np.ndarray) or known.path_of(kind) == "torch.Tensor"
            examples = islice(found.values(), EXAMPLES if is_record or is_array else None)
            items += [each for each in examples if not known.is_immutable(each)]
            bulk |= found
            deeper += gc.get_referents(*found.values()) if is_record else []
        level = deeper
    return Contents(items, bulk if items else {})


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
    """Yield the name and value of each of a function's closure variables. An unset one gives None."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # It has no value yet.
            yield name, None


def memory_of(value: Any) -> int | None:
    """Return where the memory behind an array or a tensor begins, which is the same for all its views."""
    while issubclass(type(value), np.ndarray) and (isinstance(value.base, np.ndarray) or known.is_tensor(value.base)):
        value = value.base
    if issubclass(type(value), np.ndarray):
        return int(value.ctypes.data) if value.size else None
    try:
        return (value.untyped_storage().data_ptr() or None) if known.is_tensor(value) else None
    except (RuntimeError, NotImplementedError, ValueError):  # Sparse, sharded and lazy tensors have no storage.
        return None


def is_users_class(kind: Any) -> bool:
    """Return whether a class is defined in `__main__` or in a file of the user's, or has a method that is."""
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    if kind.__module__ == "__main__" or (file and is_users(file)):
        return True
    return any(type(each) is FunctionType and is_users(each.__code__.co_filename) for each in vars(kind).values())
