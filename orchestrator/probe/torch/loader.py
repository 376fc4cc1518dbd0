"""Replays a `DataLoader`'s batches in the windows that ask for it. Epochs keep their length, so ranks stay in step."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from orchestrator.entry_points import START_EPOCH, Layer
from orchestrator.frameworks.batches import map_arrays
from orchestrator.frameworks.torch.devices import DEVICE_TYPE
from orchestrator.hooks.torch.loaders import EpochIterator, source_of
from orchestrator.measure.feed import Ring, drain
from orchestrator.probe.steps import Probe


class LoaderReplay:
    """Stores a few batches of each `DataLoader`, and gives those in the windows that leave out data loading."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._rings: dict[Hashable, Ring] = {}
        self._epochs: weakref.WeakSet[_ReplayedEpoch] = weakref.WeakSet()
        START_EPOCH.intercept(Layer.PROBE, self._start_epoch)

    @property
    def replayable(self) -> bool:
        """Whether training reads from a loader of which batches have been kept."""
        return any(self._rings.get(source) for source in self._probe.feeders)

    def drain(self, step_time_s: float) -> None:
        for epoch in list(self._epochs):
            epoch.drain(step_time_s)

    def _start_epoch(self, proceed: Any, loader: Any) -> "_ReplayedEpoch":
        ring = self._rings.setdefault(source_of(loader), Ring(self._to_device))
        epoch = _ReplayedEpoch(self._probe, loader, proceed, ring)
        self._epochs.add(epoch)
        return epoch

    def _to_device(self, batch: Any) -> Any:
        """In a GPU trial, copy a batch's tensors of two or more dimensions to the GPU.

        The others, such as lengths and labels, cost little and may be needed on the CPU.
        """

        def move(value: Any) -> Any:
            if self._probe.resources.on_gpu and torch.is_tensor(value) and value.dim() > 1:
                return value.to(DEVICE_TYPE)
            return value

        return map_arrays(move, batch)


class _ReplayedEpoch(EpochIterator):
    """Gives real batches or replayed ones, as the window asks. The real iterator starts only once it is needed."""

    def __init__(self, probe: Probe, loader: Any, start: Any, ring: Ring) -> None:
        super().__init__(loader, None)
        self._probe = probe
        self._start = start
        self._ring = ring
        self._held: list[Any] = []
        self._has_replayed = False
        if not self._replaying():
            with probe.stopwatch.fetching():
                self._inner = start(loader)

    def __next__(self) -> Any:
        with self._probe.stopwatch.fetching():
            batch = self._fetch()
        self._given += 1
        return batch

    def drain(self, step_time_s: float) -> None:
        """Take the prefetched batches out of the loader, and hold them until the end of the epoch."""
        if self._source in self._probe.feeders and self._loader.num_workers and self._inner is not None:
            drain(self._hold_prefetched(), step_time_s)

    def _hold_prefetched(self) -> Iterator[bool]:
        for batch in itertools.islice(self._inner, self._loader.num_workers * self._loader.prefetch_factor):
            self._held.append(batch)
            yield True

    def _replaying(self) -> bool:
        return self._probe.window.replay and self._source in self._probe.feeders and bool(self._ring)

    def _fetch(self) -> Any:
        self._has_replayed |= self._replaying()
        if self._has_replayed and self._given >= self._length():  # The real iterator has fallen behind.
            raise StopIteration
        if self._replaying():
            return next(self._ring)
        if self._inner is None:
            self._inner = self._start(self._loader)
        try:
            batch = next(self._inner)
        except StopIteration:
            if self._held:
                return self._held.pop()
            raise
        if self._probe.instrument.replays:
            self._ring.offer(batch)
        return batch

    def _length(self) -> float:
        if not isinstance(self._loader.dataset, IterableDataset):
            with contextlib.suppress(TypeError):
                return len(self._loader)
        return math.inf
