"""A job's batches: without end, counted, and timed."""

import hashlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from orchestrator.frameworks.batches import arrays, map_arrays, rows

RING = 3  # More than one batch is replayed, since their lengths vary.
MAX_DRAINED = 1000


class Ring:
    """Keeps a few batches and gives them out in turn for ever, so that steps can be timed without data loading."""

    def __init__(self, to_device: Callable[[Any], Any] = lambda batch: batch) -> None:
        self._to_device = to_device
        self._batches: list[Any] = []
        self._given = 0

    def __len__(self) -> int:
        return len(self._batches)

    def offer(self, batch: Any) -> None:
        """Keep a copy of the batch, unless the ring is full or already in use."""
        if len(self) < RING and not self._given:
            self._batches.append(map_arrays(lambda value: value.clone() if hasattr(value, "clone") else value, batch))

    def __next__(self) -> Any:
        if not self._given:
            self._batches = [self._to_device(batch) for batch in self._batches]
        self._given += 1
        # In new containers, since training loops pop from them.
        return map_arrays(lambda value: value, self._batches[self._given % len(self)])


class Feed:
    """Goes through a job's data again and again, one step's batches at a time."""

    def __init__(
        self,
        data: Iterable[Any],
        count: Callable[[Any], int] | None,
        keep: Callable[[Any], Any],
        most: int | None = None,
    ) -> None:
        """Fetch the first batch.

        `count` gives a batch's samples, `keep` puts a step's batches on the device, and `most` caps an epoch's batches.
        """
        self.epochs = 0
        self._batches = self._in_epochs(data, most)
        self.count = count or rows
        self.first = next(self._batches)
        self.digest = digest(self.first)
        self._pending = [self.first]
        self._ring = Ring(lambda step: (keep(step[0]), step[1], 0.0))

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._pending.pop() if self._pending else next(self._batches)

    def take(self, number: int) -> tuple[list[Any], int, float]:
        """Fetch `number` batches, and return them, their sample count, and the seconds spent waiting for them."""
        began = time.perf_counter()
        batches = [next(self) for _ in range(number)]
        wait_s = time.perf_counter() - began
        return batches, sum(int(self.count(batch)) for batch in batches), wait_s

    def replay(self, number: int) -> tuple[list[Any], int, float]:
        """Return batches, their sample count and a wait of 0, cycling through a few steps' batches on the device."""
        while len(self._ring) < RING:
            self._ring.offer(self.take(number))
        step: tuple[list[Any], int, float] = next(self._ring)
        return step

    def _in_epochs(self, data: Iterable[Any], most: int | None) -> Iterator[Any]:
        for epoch in itertools.count():
            for holder in (data, getattr(data, "sampler", None)):
                if holder is not None and hasattr(holder, "set_epoch") and epoch:
                    holder.set_epoch(epoch)
            self.epochs = epoch
            empty = True
            for batch in itertools.islice(data, most):
                empty = False
                yield batch
            if empty and epoch:
                raise ValueError(
                    "the job's data ran out and did not start again. It must be re-iterable, as a list, a DataLoader "
                    "or a class with __iter__ is, or else an endless generator."
                )
            if empty:
                raise ValueError("the job's data holds no batch. Is the batch larger than this rank's share of it?")


def drain(batches: Iterator[Any], step_time_s: float) -> None:
    """Discard prefetched batches until a fetch blocks, or about one step's time has passed.

    A loader that keeps up refills at once; a slow one stays empty, and so shows in the timing.
    """
    deadline = time.perf_counter() + max(step_time_s, 0.03)
    for _ in range(MAX_DRAINED):
        began = time.perf_counter()
        if next(batches, None) is None:
            return
        now = time.perf_counter()
        if now - began > max(step_time_s / 2, 0.002) or now > deadline:
            return


def digest(batch: Any) -> str | None:
    """Hash up to a few thousand values from each of a batch's arrays, or return None if none of them vary."""
    hashed = hashlib.sha256()
    varies = False
    for array in arrays(batch):
        try:
            values = np.asarray(array.detach().cpu().float() if hasattr(array, "detach") else array).reshape(-1)
        except (TypeError, ValueError, RuntimeError):  # sparse, ragged and the like
            continue
        hashed.update(values[:: 1 + len(values) // 4096].tobytes())
        varies |= bool((values != values[:1]).any())  # Constants stand in for data, and tell nothing.
    return hashed.hexdigest() if varies else None
