"""Times the wait for a `DataLoader`, and replays its batches. Epochs keep their length, or ranks would fall apart."""

import contextlib
import itertools
import random
import statistics
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from orchestrator.backends.batches import map_arrays
from orchestrator.measure.feed import Ring, drain
from orchestrator.patching import around
from orchestrator.probe.steps import Probe
from orchestrator.profiling.journal import Journal
from orchestrator.profiling.stacks import caller
from orchestrator.spec.profile import Place

VALIDATION_BATCHES = 6
_SHUFFLES = [(torch, "randperm"), (np.random, "permutation")]
_SHUFFLES += [(owner, "shuffle") for owner in (random, random.Random, np.random)]


class Loaders:
    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.fetches = 0
        self.rings: dict[int, Ring] = {}
        self.epochs: weakref.WeakSet[_Epoch] = weakref.WeakSet()
        self.loading: set[int] = set()
        """The threads in which a loader is at work. Models that run there are its transforms."""
        around(DataLoader, "__iter__", lambda original, loader: _Epoch(self, original, loader))
        self.built_at: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()
        self.true_length = DataLoader.__len__
        if probe.journal:
            self._cut_short(probe.journal.schedule.epoch_batches)
            for owner, name in _SHUFFLES:
                around(owner, name, probe.journal.shuffling)

    def _cut_short(self, most: int) -> None:
        """In a watch every loader seems short, to trainers that count on its length too, so that its end is seen."""
        ours = DataLoader.__iter__
        by_data: dict[int, Place] = {}

        def built(original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            # Trainers build a loader again, with their own sampler. The user's line is the first.
            self.built_at[loader] = by_data.setdefault(id(loader.dataset), caller())

        def length(original: Any, loader: Any) -> int:
            return min(original(loader), most) if type(loader).__iter__ is ours else int(original(loader))

        around(DataLoader, "__init__", built)
        around(DataLoader, "__len__", length)

    @property
    def replayable(self) -> bool:
        return any(self.rings.get(key) for key in self.rings if key in self.probe.feeders)

    def drain(self, step_time_s: float) -> None:
        for epoch in list(self.epochs):
            epoch.drain(step_time_s)

    def to_device(self, batch: Any) -> Any:
        """Lengths and labels cost little to copy, and some scripts need them on the CPU."""
        gpu = self.probe.resources.device == "gpu"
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
        self._by_step: Counter[int] = Counter()
        self._replayed = False
        self._first_at = 0.0
        self._true_length = 0
        with contextlib.suppress(TypeError):
            self._true_length = loaders.true_length(loader)
        loaders.epochs.add(self)
        if not self._replaying():
            began = time.perf_counter()
            with self._probe.stopwatch.fetching():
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
            with self._probe.stopwatch.fetching():
                batch, source = self._fetch(), self._key
        finally:
            self._loaders.loading.discard(threading.get_ident())
            self._probe.fetched(source, began, first=source is not None and not self._given)
        self._given += 1
        self._first_at = self._first_at or time.perf_counter()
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

    def _end_in_time(self, journal: Journal) -> None:
        """Raises StopIteration where a watch cuts this pass short."""
        validating, at = self._probe.stopwatch.standing, self._loaders.built_at.get(self._loader)
        if at and self._given == 2 and validating:
            journal.setting("validation", "sampler", "dataset", at=at)
        elif self._given == 2 and at:
            journal.setting("input", "num_workers", at=at)
            journal.setting("repeated_data", "sampler", "shuffle", at=at)
            if self._loader.num_workers and not self._loader.persistent_workers:
                journal.setting("loader_start", "persistent_workers", "num_workers", at=at)
        if self._given and not validating and self._true_length and self._key in self._probe.feeders:
            # A rank may load more batches than it trains on, to hand them out or to skip the others' share.
            self._by_step[len(self._probe.done)] += 1
            whole = [*self._by_step.values()][1:-1]
            if len(whole) >= 2 or not journal.found.epoch_steps:
                per_step = statistics.median_low(whole) / journal.steps_at_once if whole[1:] else 0
                journal.found.epoch_steps = self._true_length / max(per_step, journal.schedule.accumulation)
        most = journal.schedule.epoch_batches
        most = min(most, max(VALIDATION_BATCHES, most // 4)) if validating else most
        last = min(most, self._true_length)
        # A trainer that knows the length asks for no batch after the last.
        if validating and self._true_length > last > 1 and self._given == last - 1:
            each_s = (time.perf_counter() - self._first_at) / self._given
            journal.step.left_out_s += each_s * (self._true_length - last)
        if self._true_length > most and self._given >= most:
            self._real = None  # Its workers end, as they would have.
            raise StopIteration

    def _fetch(self) -> Any:
        if self._probe.journal:
            self._end_in_time(self._probe.journal)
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
        if self._probe.instrument.replays:
            self._ring.offer(batch)
        return batch

    def _length(self) -> float:
        if not isinstance(self._loader.dataset, IterableDataset):
            with contextlib.suppress(TypeError):
                return len(self._loader)
        return float("inf")
