"""Counts the samples of a step, from the outermost forward passes that a backward pass went through."""

import contextlib
import itertools
import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from orchestrator.backends.batches import arrays, map_arrays
from orchestrator.measure.feed import digest
from orchestrator.probe.steps import Count, Probe
from orchestrator.probe.torch.layout import Layout, precision

MAX_OUTPUTS_WATCHED = 4
LOOKED_AT = 2  # steps, which are always warm-up


@dataclass
class _Pass:
    order: int
    model: int
    batch: tuple[int, ...]
    """Passes of one model with no fetch and no backward pass between them see one batch: two views, or time steps."""
    size: int
    tokens: int
    derived: bool
    """Its input came out of a model, as a generator's fakes or an encoder's features do."""


class Counter:
    def __init__(self, probe: Probe, layout: Layout) -> None:
        self._probe, self._layout = probe, layout
        self._order = itertools.count()
        self._reached: dict[int, _Pass] = {}
        self._latest: _Pass | None = None
        self._output: Any = None
        self._sequence_first: dict[int, bool] = {}
        self._reads_tokens: dict[int, bool] = {}
        self._sequences: set[tuple[int, ...]] = set()
        self.precision: str | None = None
        self.digest: str | None = None

    def inner(self, layer: Any, args: Any) -> None:
        """A layer's call, in the first steps."""
        if getattr(layer, "batch_first", True) is False and args and getattr(args[0], "ndim", 0) == 3:
            self._sequences.add(tuple(args[0].shape[:2]))

    def forward(self, model: Any, args: Any, kwargs: Any, output: Any, batch: tuple[int, ...]) -> None:
        first = next(arrays([kwargs.get("input_ids"), args, kwargs]), None)
        if first is not None and torch.is_grad_enabled():
            self.digest = self.digest or digest(first)
            storage = _storage(first)
            derived = getattr(first, "grad_fn", None) is not None or bool(storage and storage == self._output)
            size = self._listed(args, first) or self._size(model, first)
            seen = self._latest = _Pass(
                next(self._order), id(model), batch, size, self._tokens(model, first, kwargs), derived
            )

            def reach(_: Any) -> None:
                self._reached[seen.order] = seen

            watched: list[Any] = []
            map_arrays(watched.append, dict(output) if isinstance(output, dict) else output)
            watched = [each for each in watched if getattr(each, "grad_fn", None) is not None]
            if len(self._probe.done) < LOOKED_AT and self.precision in (None, "fp32"):
                self.precision = precision(watched, next(model.parameters()))
            for tensor in watched[:MAX_OUTPUTS_WATCHED]:
                tensor.register_hook(reach)
            if not watched:  # a distribution, or some other object that hides its tensors
                reach(None)
        self._output = _storage(output)

    def take(self) -> Count:
        """The samples since the last call: those of the first model that was given the data itself."""
        passes = [self._reached[order] for order in sorted(self._reached)] or list(filter(None, [self._latest]))
        self._reached, self._latest = {}, None
        passes = [each for each in passes if not each.derived] or passes
        batches = {each.batch: each for each in reversed(passes) if each.model == passes[0].model}.values()
        return Count(sum(each.size for each in batches), sum(each.tokens for each in batches), len(batches) or 1)

    def _tokens(self, model: Any, first: Any, kwargs: Any) -> int:
        """A language model takes `input_ids`, or whole numbers for an embedding that it also predicts from."""
        if getattr(first, "is_nested", False):
            return int(first.size(0)) if self._probe.script.count == "tokens" else 0
        if id(model) not in self._reads_tokens:
            parts = list(model.modules())
            vocabularies = {part.num_embeddings for part in parts if isinstance(part, torch.nn.Embedding)}
            heads = {part.out_features for part in parts if isinstance(part, torch.nn.Linear)}
            ids = first.dtype in (torch.int32, torch.int64) and len(first.shape) == 2
            self._reads_tokens[id(model)] = "input_ids" in kwargs or (
                ids and bool(vocabularies if self._layout.micro_batches else vocabularies & heads)
            )
        wanted = self._reads_tokens[id(model)] or self._probe.script.count == "tokens"
        return math.prod(first.shape[:2]) if wanted else 0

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
        if id(model) not in self._sequence_first:
            if shape[0] == shape[1]:
                return int(shape[0])  # A later batch will tell.
            batch = self._probe.loader_batch or self._probe.script.batch_per_worker
            possible = any(getattr(part, "batch_first", True) is False for part in model.modules())
            # A layer that takes sequences first got the input as it lies, or the batch is its second dimension.
            first = (tuple(shape[:2]) in self._sequences and shape[0] != batch) or (possible and shape[1] == batch)
            self._sequence_first[id(model)] = first
            if first:
                self._probe.note("The model takes sequences first, so samples were counted along the second dimension.")
            elif possible and not batch and not self._sequences:
                self._probe.warn(
                    "The model may take sequences first. Give batch_per_worker, so the count can be checked."
                )
        return int(shape[self._sequence_first[id(model)]])


def _storage(value: Any) -> Any:
    """Equal for a tensor and its `detach()`, and keeps no memory alive."""
    with contextlib.suppress(AttributeError, RuntimeError, NotImplementedError):
        return weakref.ref(value.untyped_storage())
    return None
