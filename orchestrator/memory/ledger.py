"""Records when each tensor's storage is allocated and freed during one training step."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from orchestrator.frameworks.batches import arrays
from orchestrator.frameworks.torch.private import TorchDispatchMode, is_wait, shape_inference, tree_leaves
from orchestrator.spec.report import Report


class Ledger(TorchDispatchMode):
    """Records when each storage is made and freed, and its size.

    Storages are numbered as they are made. One that is resized, as FSDP's are, gets a new number.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []
        self.events: list[tuple[int, int]] = []
        """A storage's number, and 1 as it is made or -1 as it ends."""
        self._live: dict[int, tuple[int, Any]] = {}
        self._paused = False

    @property
    def live(self) -> set[int]:
        return {number for number, _ in self._live.values()}

    def numbers(self, tensors: Iterable[Any]) -> set[int]:
        """Return the numbers of the tensors' storages, entering any that were made before the ledger."""
        return {self._enter(storage) for storage in _storages(list(tensors))}

    def totals(self, sizes: np.ndarray, throughout: Iterable[int] = ()) -> np.ndarray:
        """Return the bytes in use after each event, given `sizes` by storage. Those in `throughout` always count."""
        numbers, signs = np.array(self.events).T
        held = np.isin(np.arange(len(sizes)), list(throughout))
        return np.asarray(np.cumsum(np.where(held, 0, sizes)[numbers] * signs) + sizes[held].sum())

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record the storages that are allocated, resized or freed inside the `with` block."""
        resize, (propagator, name) = torch.UntypedStorage.resize_, shape_inference()
        infer = getattr(propagator, name)

        def resized(storage: Any, size: int) -> Any:
            resize(storage, size)
            self._leave(id(storage))
            self._enter(storage)
            return storage

        def inferred(*args: Any) -> Any:
            with mock.patch.object(self, "_paused", True):
                return infer(*args)

        with (
            mock.patch.object(torch.UntypedStorage, "resize_", resized),
            mock.patch.object(propagator, name, inferred),
            self,
        ):
            yield

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # It comes back as operations on this worker's own tensors.
        result = operation(*args, **kwargs or {})
        if is_wait(operation):
            return args[0]
        if not self._paused:
            given = {id(storage) for storage in _storages((args, kwargs))}
            for storage in _storages(result):
                if id(storage) not in given:
                    self._enter(storage)
        return result

    def _enter(self, storage: Any) -> int:
        key = id(storage)
        if key not in self._live:
            self._live[key] = (len(self.sizes), weakref.ref(storage, lambda _: self._leave(key)))
            self.events.append((len(self.sizes), 1))
            self.sizes.append(storage.nbytes())
        return self._live[key][0]

    def _leave(self, key: int) -> None:
        if entry := self._live.pop(key, None):
            self.events.append((entry[0], -1))


def _storages(values: Any) -> Iterator[Any]:
    for value in tree_leaves(values):
        with torch.no_grad():
            value = value.to_local() if isinstance(value, DTensor) else value
        value = getattr(value, "elem", value)  # A collective's result, before it is waited for.
        if torch.is_tensor(value) and value.layout == torch.strided and not value.is_meta:
            yield value.untyped_storage()


def optimizer_state(optimizer: Any, weights: Iterable[Any]) -> list[Any]:
    return [value for weight in weights for value in optimizer.state.get(weight, {}).values() if torch.is_tensor(value)]


@contextlib.contextmanager
def weighing(session: Any, batch: Any, report: Report) -> Iterator[None]:
    """Measure the peak of all tensors during a job's first step, and put it in the report.

    Every later step has the optimizer's state from its start, so that is counted throughout.
    """
    ledger, model = Ledger(), session.plain
    ledger.numbers([*model.parameters(), *model.buffers()])
    compiled = session.setup.options.get("compile")
    with torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext(), ledger.recording():
        yield
    state = ledger.numbers(optimizer_state(session.optimizer, model.parameters()))
    in_buckets = isinstance(session.wrapped, torch.nn.parallel.DistributedDataParallel)
    besides = sum(array.nbytes for array in (*arrays(batch), *(session.trainable() if in_buckets else ())))
    report.peak_memory_bytes = int(ledger.totals(np.array(ledger.sizes), state).max()) + besides
