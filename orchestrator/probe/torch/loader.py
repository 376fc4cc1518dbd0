"""Times the wait for a `DataLoader`, and replays its batches. Epochs keep their length, or ranks would fall apart."""

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from orchestrator.backends.batches import map_arrays
from orchestrator.measure.feed import Ring, drain
from orchestrator.patching import around
from orchestrator.probe.steps import Probe


class Loaders:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.fetches = 0
        self.rings: dict[int, Ring] = {}
        self.epochs: weakref.WeakSet[_Epoch] = weakref.WeakSet()
        self.loading: set[int] = set()
        """The threads in which a loader is at work. Models that run there are its transforms."""
        around(DataLoader, "__iter__", lambda original, loader: _Epoch(self, original, loader))

    @property
    def replayable(self) -> bool:
        return any(self.rings.get(key) for key in self.rings if key in self.probe.feeders)

    def drain(self, step_time_s: float) -> None:
        for epoch in list(self.epochs):
            epoch.drain(step_time_s)

    def to_device(self, batch: Any) -> Any:
        """Lengths and labels cost little to copy, and some scripts need them on the CPU."""
        gpu = self.probe.trial.device == "gpu"
        return map_arrays(lambda each: each.cuda() if gpu and torch.is_tensor(each) and each.dim() > 1 else each, batch)


class _Epoch:
    """Stands in for a loader's iterator."""

    def __init__(self, loaders: Loaders, start: Any, loader: Any) -> None:
        self._loaders, self._probe, self._loader = loaders, loaders.probe, loader
        self._key = id(loader.dataset)  # Some scripts build a new loader for each epoch.
        self._ring = loaders.rings.setdefault(self._key, Ring(loaders.to_device))
        self._start = lambda: start(loader)
        self._real: Any = None
        self._held: list[Any] = []
        self._given = 0
        self._replayed = False
        loaders.epochs.add(self)
        if not self._replaying():
            began = time.perf_counter()
            self._real = self._start()
            self._probe.fetched(self._key, began)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_real"), name)

    def __next__(self) -> Any:
        began, source = time.perf_counter(), None
        self._loaders.loading.add(threading.get_ident())
        try:
            batch, source = self._fetch(), self._key
        finally:
            self._loaders.loading.discard(threading.get_ident())
            self._probe.fetched(source, began)
        self._given += 1
        self._loaders.fetches += 1
        if not self._probe.done or source in self._probe.feeders:
            self._probe.loader_batch = getattr(self._loader.batch_sampler, "batch_size", None)
        return batch

    def drain(self, step_time_s: float) -> None:
        """Prefetched batches are put off until the end of the epoch."""
        if self._key in self._probe.feeders and self._loader.num_workers and self._real is not None:
            prefetched = itertools.islice(self._real, self._loader.num_workers * self._loader.prefetch_factor)
            drain((self._held.append(batch) or True for batch in prefetched), step_time_s)  # type: ignore[func-returns-value]

    def _replaying(self) -> bool:
        return self._probe.window.replay and self._key in self._probe.feeders and bool(self._ring)

    def _fetch(self) -> Any:
        self._replayed |= self._replaying()
        if self._replayed and self._given >= self._length():
            raise StopIteration
        if self._replaying():
            return next(self._ring)
        if self._real is None:
            self._real = self._start()
        try:
            batch = next(self._real)
        except StopIteration:
            if self._held:
                return self._held.pop()
            raise
        if self._probe.trial.explain:
            self._ring.offer(batch)
        return batch

    def _length(self) -> float:
        if not isinstance(self._loader.dataset, IterableDataset):
            with contextlib.suppress(TypeError):
                return len(self._loader)
        return float("inf")
