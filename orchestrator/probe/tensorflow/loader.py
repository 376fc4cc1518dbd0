"""Times and replays the batches that Python takes from `tf.data`. A fetch inside a graph is not seen."""

import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from orchestrator.backends.tf_private import ITERATORS
from orchestrator.measure.feed import Ring, drain
from orchestrator.patching import around
from orchestrator.probe.steps import Probe


@dataclass(eq=False)
class _Source:
    """One pass over a data set."""

    fetch: Callable[[Any], Any]
    optional: bool
    ring: Ring = field(default_factory=Ring)
    held: list[Any] = field(default_factory=list)


class Loaders:
    def __init__(self, probe: Probe) -> None:
        self._probe, self._thread = probe, threading.get_ident()
        self._sources: weakref.WeakKeyDictionary[Any, _Source] = weakref.WeakKeyDictionary()
        self.busy = False
        for kind in ITERATORS:
            for name in ("__next__", "get_next", "get_next_as_optional"):
                around(kind, name, self._fetch)

    def drain(self, step_time_s: float) -> None:
        """Prefetched batches are put off until the data ends, so that an epoch keeps its length."""
        if self._probe.process.world_size > 1:  # Each fetch can be a collective, which all ranks must make.
            return
        self.busy = True
        for iterator, source in list(self._sources.items()):
            if source in self._probe.feeders:
                drain(iter(lambda: self._hold(iterator, source), False), step_time_s)  # noqa: B023
        self.busy = False

    def _hold(self, iterator: Any, source: _Source) -> bool:
        batch = _next(iterator, source)
        if batch is not None:
            source.held.append(batch)
        return batch is not None

    def _fetch(self, original: Any, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.busy or threading.get_ident() != self._thread or not tf.executing_eagerly():
            return original(iterator, *args, **kwargs)
        probe, began = self._probe, time.perf_counter()
        source = self._sources.get(iterator)
        if source is None or source.fetch is not original:
            source = self._sources[iterator] = _Source(original, original.__name__ == "get_next_as_optional")
        if probe.window.replay and source in probe.feeders and source.ring:
            return next(source.ring)
        self.busy = True
        try:
            with probe.stopwatch.fetching():
                batch = _next(iterator, source)
            if batch is None and source.held:
                batch = source.held.pop()
            probe.fetched(None if batch is None else source, began)
            if batch is None:
                source.ring = Ring()
                return _ended(original, iterator)
        finally:
            self.busy = False
        if probe.instrument.replays:
            source.ring.offer(batch)
        return batch


def _next(iterator: Any, source: _Source) -> Any:
    """None at the end."""
    try:
        batch = source.fetch(iterator)
    except (StopIteration, tf.errors.OutOfRangeError):
        return None
    return None if source.optional and not batch.has_value() else batch


def _ended(original: Any, iterator: Any) -> Any:
    """The end, as this way of fetching tells it."""
    if original.__name__ == "get_next_as_optional":
        return tf.experimental.Optional.empty(iterator.element_spec)
    if original.__name__ == "__next__":
        raise StopIteration
    raise tf.errors.OutOfRangeError(None, None, "End of sequence")
