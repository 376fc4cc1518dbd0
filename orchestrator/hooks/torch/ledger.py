"""Keeps the batches that loaders have given, until a step trains on them."""

import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from orchestrator.frameworks.batches import items_of

MOST_WAITING = 4096
"""A trainer may fetch all of a step's batches before it trains on the first."""
MOST_AHEAD = 64
"""No more are kept from one step to the next. A loop that passes batches over would pile them up."""
LEEWAY = 1.25
"""A thread that fetches ahead does not keep in step with training."""
MOST_PARTS, DEEPEST = 8, 3


class Batch(NamedTuple):
    """What a loader gave, without its contents."""

    samples: int
    """As many as its sampler handed out."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """Those of its first few tensors."""
    listed: bool = False
    """It is a list with one item a sample."""

    @classmethod
    def of(cls, batch: Any, samples: int) -> "Batch":
        shapes = tuple(islice(_shapes(batch, DEEPEST), MOST_PARTS))
        # Two or three items are as likely to be inputs and labels.
        listed = isinstance(batch, (list, tuple)) and len(batch) == samples and (samples > 3 or not shapes)
        return cls(samples, shapes, listed)

    @property
    def opaque(self) -> bool:
        """Whether it is an object of a library's own, such as a batch of graphs."""
        return not self.shapes and not self.listed

    def has_rows(self, rows: int) -> bool:
        """Return whether the loader collated its samples into a tensor with so many rows."""
        return not self.listed and any(shape[0] == rows for shape in self.shapes)

    def values_of_one_sample(self) -> float:
        """Return the most values that one sample has in any of its tensors."""
        largest = max(map(math.prod, self.shapes), default=math.inf)
        return largest if self.listed else largest / self.samples


@dataclass(eq=False)
class Reader:
    """One pass over a loader. Only the model's passes that follow its fetches show what it is for."""

    source: Hashable
    feeds_training: bool = False
    waiting: deque[Batch] = field(default_factory=lambda: deque(maxlen=MOST_WAITING))
    """Its batches, until it is known to feed training."""
    inferred_on: bool = False
    """Since the last training pass, a pass without gradients has followed one of its fetches."""
    validates: bool = False
    is_exhausted: bool = False


class Ledger:
    """Queues the training batches of each source, and gives each step its own, whatever a trainer has fetched ahead.

    A reader feeds training once a training pass follows one of its fetches. A teacher's pass may come between them.
    But if its fetches and passes without gradients take turns, it is being validated on. And if it runs out before
    another loader's first batch, with no pass between, it was read for something else, such as the data's mean.
    """

    def __init__(self) -> None:
        self.batch_size: int | None = None
        """The most samples that a batch of the latest training loader has had."""
        self.dispatches = False
        """Whether one rank is known to fetch the batches of all."""
        self._queues: dict[Hashable, deque[Batch]] = {}
        self._undecided: set[Reader] = set()
        self._fetched_in_step: dict[Hashable, int] = {}
        self._reader_is_new = False
        self._fetched = 0
        self._trained_on = 0

    @property
    def fetches_more_than_it_trains_on(self) -> bool:
        """Whether the loop joins several batches for a pass, or passes some over."""
        return not self.dispatches and self._fetched > LEEWAY * self._trained_on

    @property
    def loaders_in_step(self) -> int:
        """How many loaders have given training batches in the step under way."""
        return len(self._fetched_in_step)

    def fetched(self, reader: Reader, batch: Batch | None) -> None:
        """Note a reader's batch. It is None if the reader is exhausted."""
        if reader.feeds_training:
            if batch:
                self._queue(reader.source, batch)
            return
        reader.validates |= reader.inferred_on
        reader.is_exhausted = batch is None
        if batch:
            if not reader.waiting:
                others = [other for other in tuple(self._undecided) if other.source != reader.source]
                self._undecided -= {other for other in others if other.is_exhausted}
            reader.waiting.append(batch)
            if len(self._undecided) < MOST_AHEAD:
                self._undecided.add(reader)

    def inference(self, evaluating: bool) -> None:
        for reader in tuple(self._undecided):
            reader.inferred_on = True
            reader.validates |= evaluating

    def training(self) -> None:
        """Decide, at a training pass, what the readers are for that have given batches since the last."""
        while self._undecided:
            reader = self._undecided.pop()
            reader.feeds_training = not reader.validates
            if reader.feeds_training:
                self._reader_is_new = True
                self.batch_size = None
            while reader.feeds_training and reader.waiting:
                self._queue(reader.source, reader.waiting.popleft())
            reader.waiting.clear()
            reader.inferred_on = reader.validates = False

    def take(self, rows: Sequence[int]) -> list[list[Batch]]:
        """End a step whose passes had these rows. Return its batches by source: at most one for each pass."""
        if not self._reader_is_new:  # At an epoch's start, a trainer also fetches what it keeps ahead.
            self._fetched += max(self._fetched_in_step.values(), default=0)
            self._trained_on += len(rows)
        self._reader_is_new = False
        self._fetched_in_step = {}

        taken = []
        for source, queue in tuple(self._queues.items()):
            batches = [_pop_batch(queue, count) for count in rows if queue]
            if batches:
                taken.append(batches)
            else:
                del self._queues[source]
            while len(queue) > MOST_AHEAD:
                queue.popleft()
        return taken

    def _queue(self, source: Hashable, batch: Batch) -> None:
        self._queues.setdefault(source, deque(maxlen=MOST_WAITING)).append(batch)
        self._fetched_in_step[source] = self._fetched_in_step.get(source, 0) + 1
        self.batch_size = max(self.batch_size or 0, batch.samples)


def _pop_batch(queue: deque[Batch], rows: int) -> Batch:
    """Remove and return the batch that a pass with so many rows most likely had, and drop those before it.

    That is the oldest whose samples divide the rows, or else the oldest. Any before it were never trained on.
    """
    index = 0
    if len(queue) > 1 and not queue[0].has_rows(rows) and not queue[0].opaque:
        ahead = enumerate(tuple(queue))  # Another thread may be adding to it.
        index = next((index for index, batch in ahead if batch.samples > 1 and rows % batch.samples == 0), 0)
    for _ in range(index):
        queue.popleft()
    return queue.popleft()


def _shapes(batch: Any, depth: int) -> Iterator[tuple[int, ...]]:
    """Yield the shapes of a batch's tensors, from no more than the first few items of each container."""
    items = items_of(batch)
    if items is not None:
        for item in islice(items, MOST_PARTS if depth else 0):
            yield from _shapes(item, depth - 1)
    elif hasattr(type(batch), "ndim") and not getattr(batch, "is_nested", False) and batch.ndim:
        yield tuple(batch.shape)
