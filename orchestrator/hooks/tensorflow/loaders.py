"""Emits an event for each batch that Python takes from `tf.data`. A fetch inside a graph is not seen."""

import threading
import time
import weakref
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from orchestrator.entry_points import TF_DATA_FETCH, Layer
from orchestrator.hooks import events


def source_of(iterator: Any) -> Hashable:
    """Return a hashable key for a `tf.data` iterator, which does not keep the iterator alive."""
    return weakref.ref(iterator)


def gives_optional(fetch: Any) -> bool:
    """Return whether this method of an iterator tells of the end by an empty `Optional`, and not by raising."""
    return bool(fetch.__name__ == "get_next_as_optional")


class FetchObserver:
    """Emits `Fetched` for each batch that the training thread takes from a `tf.data` iterator in eager mode."""

    def __init__(self) -> None:
        self.busy = False
        """While it is set, nothing that TensorFlow does is taken for the program's own fetch or computation."""
        self._thread = threading.get_ident()
        TF_DATA_FETCH.intercept(Layer.OBSERVE, self._fetch)

    def in_programs_loop(self) -> bool:
        """Return whether the present call is in the training thread, and outside any graph."""
        return threading.get_ident() == self._thread and tf.executing_eagerly()

    def _fetch(self, proceed: Any, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.busy or not self.in_programs_loop():
            return proceed(iterator, *args, **kwargs)
        began = time.perf_counter()
        source = None
        self.busy = True  # A distributed iterator fetches from plain ones.
        try:
            batch = proceed(iterator, *args, **kwargs)
            if not gives_optional(proceed) or batch.has_value():
                source = source_of(iterator)
            return batch
        finally:
            self.busy = False
            events.emit(events.Fetched(source, began))
