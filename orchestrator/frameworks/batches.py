"""Batches are tensors or arrays, or tuples, lists and dicts of them."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

_SEQUENCES = (tuple, list)


def map_arrays(function: Callable[[Any], Any], batch: Any) -> Any:
    """Return the same structure in new containers, with `function` applied to whatever is not a container."""
    if isinstance(batch, Mapping):
        mapped = {key: map_arrays(function, value) for key, value in batch.items()}
        if type(batch) is dict or not isinstance(batch, MutableMapping):
            return mapped
        twin = copy.copy(batch)
        twin.update(mapped)
        return twin
    if isinstance(batch, tuple | list):
        items = [map_arrays(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return function(batch)


def leaves(batch: Any) -> Iterator[Any]:
    """Yield whatever in a batch is not a container, in order. No container is copied, built or changed."""
    items = items_of(batch)
    if items is None:
        yield batch
        return
    for item in items:
        yield from leaves(item)


def items_of(batch: Any) -> Iterable[Any] | None:
    """Return what a container holds, or None for anything else."""
    if isinstance(batch, _SEQUENCES):
        return batch
    return batch.values() if _is_mapping(batch.__class__) else None


@functools.lru_cache(maxsize=256)
def _is_mapping(kind: type) -> bool:
    """Return whether a class is a mapping. The hooks ask in every step, and an abstract class is slow to answer."""
    return issubclass(kind, Mapping)


def arrays(batch: Any) -> Iterator[Any]:
    """Yield the tensors and arrays of a batch that have at least one dimension, in order."""
    for item in leaves(batch):
        if getattr(item, "is_nested", False) or len(getattr(item, "shape", ())):  # Some nested tensors have no shape.
            yield item


def rows(batch: Any) -> int:
    """Count a batch's samples, by the first dimension of its first array."""
    for array in arrays(batch):
        return int(array.shape[0])
    raise ValueError(
        f"a batch of type {type(batch).__name__} holds no array whose samples could be counted. "
        "Give the job count=lambda batch: ..."
    )
