"""Replays the batches that Python takes from `tf.data`, in the windows that ask for it."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from orchestrator.entry_points import TF_DATA_FETCH, Layer
from orchestrator.hooks.tensorflow.loaders import FetchObserver, gives_optional, source_of
from orchestrator.measure.feed import Ring, drain
from orchestrator.probe.steps import Probe


@dataclass
class _Reading:
    """The replay state of one `tf.data` iterator: its fetch method, batches to replay, and batches set aside."""

    fetch: Callable[[Any], Any]
    ring: Ring = field(default_factory=Ring)
    held: list[Any] = field(default_factory=list)

    def next_real(self, iterator: Any) -> Any:
        """Return the iterator's next batch, or None at its end."""
        try:
            batch = self.fetch(iterator)
        except (StopIteration, tf.errors.OutOfRangeError):
            return None
        if gives_optional(self.fetch) and not batch.has_value():
            return None
        return batch

    def hold(self, iterator: Any) -> Iterator[bool]:
        """Move the iterator's batches to `held` one at a time, yielding True after each."""
        while (batch := self.next_real(iterator)) is not None:
            self.held.append(batch)
            yield True

    def end(self, iterator: Any) -> Any:
        """Signal the end of the data as the fetch method would: return an empty `Optional`, or raise."""
        if gives_optional(self.fetch):
            return tf.experimental.Optional.empty(iterator.element_spec)
        if self.fetch.__name__ == "__next__":
            raise StopIteration
        raise tf.errors.OutOfRangeError(None, None, "End of sequence")


class DatasetReplay:
    """Intercepts fetches from `tf.data`, and gives stored batches in the windows that leave out data loading."""

    def __init__(self, probe: Probe, observer: FetchObserver) -> None:
        self._probe = probe
        self._observer = observer
        self._readings: weakref.WeakKeyDictionary[Any, _Reading] = weakref.WeakKeyDictionary()
        self._fetching = False
        TF_DATA_FETCH.intercept(Layer.PROBE, self._fetch)

    def drain(self, step_time_s: float) -> None:
        """Take out the prefetched batches, and hold them until the data end, so that an epoch keeps its length."""
        if self._probe.process.world_size > 1:  # Each fetch can be a collective, which all ranks must make.
            return
        self._fetching = self._observer.busy = True
        for iterator, reading in list(self._readings.items()):
            if source_of(iterator) in self._probe.feeders:
                drain(reading.hold(iterator), step_time_s)
        self._fetching = self._observer.busy = False

    def _fetch(self, proceed: Any, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._fetching or not self._observer.in_programs_loop():
            return proceed(iterator, *args, **kwargs)
        reading = self._readings.get(iterator)
        if reading is None or reading.fetch is not proceed:
            reading = self._readings[iterator] = _Reading(proceed)
        if self._probe.window.replay and source_of(iterator) in self._probe.feeders and reading.ring:
            return next(reading.ring)
        self._fetching = True  # A distributed iterator fetches from plain ones.
        try:
            return self._fetch_real(reading, iterator)
        finally:
            self._fetching = False

    def _fetch_real(self, reading: _Reading, iterator: Any) -> Any:
        with self._probe.stopwatch.fetching():
            batch = reading.next_real(iterator)
        if batch is None and reading.held:
            batch = reading.held.pop()
        if batch is None:
            reading.ring = Ring()
            return reading.end(iterator)
        if self._probe.instrument.replays:
            reading.ring.offer(batch)
        return batch
