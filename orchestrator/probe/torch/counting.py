"""Counts the samples of a step, from the outermost forward passes that a backward pass went through."""

import contextlib
import itertools
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from orchestrator.backends.batches import arrays, map_arrays
from orchestrator.measure.feed import digest
from orchestrator.probe.steps import Probe

MAX_OUTPUTS_WATCHED = 4


@dataclass
class _Pass:
    order: int
    model: int
    batch: tuple[int, int]
    """Passes of one model with no fetch and no backward pass between them see one batch: two views, or time steps."""
    size: int
    derived: bool
    """Its input came out of a model, as a generator's fakes or an encoder's features do."""


class Counter:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._order = itertools.count()
        self._reached: dict[int, _Pass] = {}
        self._latest: _Pass | None = None
        self._output: Any = None
        self._sequence_first: dict[int, bool] = {}
        self.digest: str | None = None

    def forward(self, model: Any, args: Any, kwargs: Any, output: Any, batch: tuple[int, int]) -> None:
        first = next(arrays([kwargs.get("input_ids"), args, kwargs]), None)
        if first is not None and torch.is_grad_enabled():
            self.digest = self.digest or digest(first)
            storage = _storage(first)
            derived = getattr(first, "grad_fn", None) is not None or bool(storage and storage == self._output)
            size = self._listed(args, first) or self._size(model, first)
            seen = self._latest = _Pass(next(self._order), id(model), batch, size, derived)

            def reach(_: Any) -> None:
                self._reached[seen.order] = seen

            watched: list[Any] = []
            map_arrays(watched.append, dict(output) if isinstance(output, dict) else output)
            watched = [each for each in watched if getattr(each, "grad_fn", None) is not None]
            for tensor in watched[:MAX_OUTPUTS_WATCHED]:
                tensor.register_hook(reach)
            if not watched:  # a distribution, or some other object that hides its tensors
                reach(None)
        self._output = _storage(output)

    def take(self) -> int | None:
        """The samples since the last call: those of the first model that was given the data itself."""
        passes = [self._reached[order] for order in sorted(self._reached)] or list(filter(None, [self._latest]))
        self._reached, self._latest = {}, None
        passes = [each for each in passes if not each.derived] or passes
        sizes = {each.batch: each.size for each in reversed(passes) if each.model == passes[0].model}
        return sum(sizes.values()) or None

    def _listed(self, args: Any, first: Any) -> int | None:
        """Detection models take a list with one image for each sample."""
        batch = self._probe.loader_batch
        listed = args and isinstance(args[0], list | tuple) and len(args[0]) == batch
        return batch if listed and len(first.shape) == 3 and first.shape[0] != batch else None

    def _size(self, model: Any, first: Any) -> int:
        if getattr(first, "is_nested", False):
            return int(first.size(0))
        shape = first.shape
        if len(shape) == 1:
            return int(shape[0])
        if self._probe.trial.count == "tokens":
            return int(shape[0] * shape[1])
        if id(model) not in self._sequence_first:
            batch = self._probe.loader_batch or self._probe.trial.batch_per_worker
            possible = any(getattr(part, "batch_first", True) is False for part in model.modules())
            if possible and shape[0] == shape[1]:
                return int(shape[0])  # A later batch will tell.
            self._sequence_first[id(model)] = possible and shape[1] == batch
            if self._sequence_first[id(model)]:
                self._probe.note("The model takes sequences first, so samples were counted along the second dimension.")
            elif possible and not batch:
                self._probe.warn(
                    "The model may take sequences first. Give batch_per_worker, so the count can be checked."
                )
        return int(shape[self._sequence_first[id(model)]])


def _storage(value: Any) -> Any:
    """Equal for a tensor and its `detach()`, and keeps no memory alive."""
    with contextlib.suppress(AttributeError, RuntimeError, NotImplementedError):
        return weakref.ref(value.untyped_storage())
    return None
