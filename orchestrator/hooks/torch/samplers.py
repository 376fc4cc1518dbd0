"""Learns how many samples a `DataLoader`'s sampler put into each batch, however they were collated."""

import weakref
from collections import deque
from collections.abc import Sized
from typing import Any

from orchestrator.hooks.torch.private import NEXT_INDEX, LoaderIterator, sampler_state
from orchestrator.patching import around

MOST_UNCLAIMED = 1024


class SamplerSizes:
    """Follows the lists of indices that samplers hand out, and pairs each with the batch that is made of it.

    A loader with workers asks its sampler some batches ahead, and gives the batches in the same order.
    """

    def __init__(self) -> None:
        self._ordered: weakref.WeakKeyDictionary[Any, tuple[Any, deque[int | None]]] = weakref.WeakKeyDictionary()
        """For each of PyTorch's iterators, its pass over the sampler and the sizes of the batches still to come."""
        self._unclaimed: dict[int, int | None] = {}
        """By the ids of the batches, since the probe may hold one back before the program gets it."""
        around(LoaderIterator, NEXT_INDEX, self._next_index)
        around(LoaderIterator, "__next__", self._next_batch)

    def claim(self, batch: Any, default: int | None) -> int | None:
        """Return a batch's samples, or None if its loader does no batching. A replayed one gets the `default`."""
        return self._unclaimed.pop(id(batch), default)

    def _next_index(self, original: Any, iterator: Any) -> Any:
        index = original(iterator)
        sampler_pass, batching = sampler_state(iterator)
        known_pass, sizes = self._ordered.get(iterator, (None, None))
        # Persistent workers keep their iterator from epoch to epoch.
        if sizes is None or known_pass is not sampler_pass:
            sizes = deque(maxlen=MOST_UNCLAIMED)
            self._ordered[iterator] = (sampler_pass, sizes)
        is_batch = isinstance(index, list) or (batching and isinstance(index, Sized))
        sizes.append(len(index) if is_batch else None)
        return index

    def _next_batch(self, original: Any, iterator: Any) -> Any:
        batch = original(iterator)
        if len(self._unclaimed) > MOST_UNCLAIMED:  # A loader that iterates in its own way claims none.
            self._unclaimed.clear()
        _, sizes = self._ordered.get(iterator, (None, None))
        if sizes:
            self._unclaimed[id(batch)] = sizes.popleft()
        return batch
