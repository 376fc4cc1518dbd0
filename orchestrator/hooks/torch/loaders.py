"""Emits an event for each batch that a `DataLoader` gives."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from orchestrator import shield
from orchestrator.entry_points import START_EPOCH, Layer
from orchestrator.hooks import builders, events
from orchestrator.hooks.torch.ledger import Batch, Ledger, Reader
from orchestrator.hooks.torch.samplers import SamplerSizes


def source_of(loader: Any) -> Hashable:
    """Return a hashable key for a loader's data set and the line that built it. A loader built anew has the same."""
    return id(loader.dataset), builders.LOADER.origin_of(loader)


def settings_of(loader: Any) -> dict[str, int | bool | None]:
    return {
        "num_workers": int(loader.num_workers),
        "prefetch_factor": loader.prefetch_factor,
        "persistent_workers": bool(loader.persistent_workers),
        "pin_memory": bool(loader.pin_memory),
        "iterable": isinstance(loader.dataset, IterableDataset),
        "distributed_sampler": isinstance(loader.sampler, DistributedSampler),
    }


class EpochIterator:
    """The base of the iterators that stand in for a loader's own. It passes on whatever it does not define."""

    def __init__(self, loader: Any, inner: Any) -> None:
        self._loader = loader
        self._inner = inner
        self._source = source_of(loader)
        self._given = 0
        """The batches that it has given so far."""

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_inner"), name)


class LoaderObserver:
    """Emits `Fetched` when a `DataLoader` starts an epoch, and for each batch that it gives. It fills the ledger."""

    def __init__(self) -> None:
        self.fetches = 0
        self.source: Hashable | None = None
        """That of the latest batch."""
        self.ledger = Ledger()
        self.sizes = SamplerSizes()
        self.shared_by = 1
        """The ranks among which a dispatcher splits each batch."""
        self.loading_threads: set[int] = set()
        """The threads in which a loader is at work. Models that run there are its transforms."""
        builders.LOADER.follow()
        builders.BATCH_DISPATCHER.after(Layer.OBSERVE, self._dispatcher_built)
        START_EPOCH.intercept(Layer.OBSERVE, self._start_epoch)

    def _dispatcher_built(self, construction: builders.Construction) -> None:
        dispatcher = construction.instance
        self.ledger.dispatches = True
        if dispatcher.split_batches:
            self.shared_by = dispatcher.state.num_processes

    def _start_epoch(self, proceed: Any, loader: Any) -> "_ObservedEpoch":
        began = time.perf_counter()
        inner = proceed(loader)
        events.emit(events.Fetched(source_of(loader), began))
        return _ObservedEpoch(self, loader, inner)


class _ObservedEpoch(EpochIterator):
    def __init__(self, observer: LoaderObserver, loader: Any, inner: Any) -> None:
        super().__init__(loader, inner)
        self._observer = observer
        self._reader = Reader(self._source)
        self._samples: int | None = getattr(loader.batch_sampler, "batch_size", None)
        """Those of the latest batch."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """That of the loader's own iterator, which libraries test for."""
        return self._inner.__class__

    def __next__(self) -> Any:
        return shield.hook(self._fetch)(partial(next, self._inner))

    def _fetch(self, next_batch: Callable[[], Any]) -> Any:
        observer = self._observer
        began = time.perf_counter()
        thread = threading.get_ident()
        inside_loader = thread in observer.loading_threads
        observer.loading_threads.add(thread)
        try:
            batch = next_batch()
        except BaseException:
            observer.ledger.fetched(self._reader, None)
            events.emit(events.Fetched(None, began))
            raise
        finally:
            if not inside_loader:
                observer.loading_threads.discard(thread)
        events.emit(events.Fetched(self._source, began, starts_epoch=not self._given))
        self._given += 1
        observer.fetches += 1
        observer.source = self._source
        self._samples = observer.sizes.claim(batch, self._samples)
        if self._samples and not inside_loader:
            observer.ledger.fetched(self._reader, Batch.of(batch, max(1, self._samples // observer.shared_by)))
        return batch
