"""Finds the batches of a step, and their rows, in the outermost forward passes that a backward pass went through."""

import itertools
import math
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import unserializable_hook

from orchestrator.frameworks.batches import arrays, leaves
from orchestrator.hooks import events
from orchestrator.hooks.torch.autograd import precision
from orchestrator.hooks.torch.ledger import Ledger
from orchestrator.hooks.torch.samples import Input, SampleJudge
from orchestrator.hooks.torch.splitting import Splitting
from orchestrator.measure.feed import digest

MAX_OUTPUTS_HOOKED = 4
MOST_PASSES_IN_A_STEP = 100_000
"""They would pile up for ever in a program whose updates cannot be seen."""


@dataclass
class _Pass:
    order: int
    model: int
    batch: Hashable
    """Passes of one model with no fetch and no backward pass between them see one batch: two views, or time steps."""
    given: Input
    derived: bool
    """Whether its input came out of a model, as a generator's fakes or an encoder's features do."""


class _Given(NamedTuple):
    """The tensor that a model was last given, as which batch, and after how many updates."""

    tensor: Callable[[], Any]
    batch: Hashable
    updates: int


class SampleCounter:
    """Reads each forward pass's size from its first input, and hooks its outputs to learn whether it is trained on."""

    def __init__(self, splitting: Splitting, ledger: Ledger, declared_batch: int, count_tokens: bool) -> None:
        self.unpacks = True
        """Whether the tensors that a compiled pass has saved may be read."""
        self.precision: str | None = None
        self.digest: str | None = None
        """A hash of the first batch."""
        self._splitting = splitting
        self._ledger = ledger
        self._judge = SampleJudge(ledger)
        self._declared_batch = declared_batch
        self._count_tokens = count_tokens
        self._order = itertools.count()
        self._updates = 0
        self._last_given: dict[int, _Given] = {}
        """By the model's id."""
        self._trained_on: dict[int, _Pass] = {}
        self._latest: _Pass | None = None
        self._latest_output: Any = None
        self._batch_dimensions: dict[int, int] = {}
        self._reads_tokens: dict[int, bool] = {}
        self._sequence_first_shapes: set[tuple[int, ...]] = set()

    def layer_called(self, layer: Any, args: Any) -> None:
        """Note the input of a layer that takes sequences first. It is called for every layer, in the first steps."""
        if _takes_sequences_first(layer) and args and getattr(args[0], "ndim", 0) == 3:
            self._sequence_first_shapes.add(tuple(args[0].shape[:2]))

    def forward(
        self, model: Any, first: Any, args: Any, kwargs: Any, output: Any, batch: Hashable, closely: bool
    ) -> None:
        """Note an outermost pass, by its `first_input`. With `closely`, also read its precision and digest, slowly."""
        if torch.is_grad_enabled():
            if closely:  # Reading the batch makes the host wait for the device.
                self.digest = self.digest or digest(first)
            self._latest = _Pass(
                order=next(self._order),
                model=id(model),
                batch=self._batch_of(model, first, batch),
                given=Input() if first is None else self._size(model, first, args, kwargs),
                derived=self._is_derived(first),
            )
            outputs = _with_gradients(output)
            if closely and self.precision in (None, "fp32"):
                self.precision = precision(outputs, next(model.parameters()), self.unpacks)
            self._await_backward(self._latest, outputs)
        self._latest_output = _storage(output)

    def updated(self) -> None:
        """Note an update by another optimizer than the one whose updates are the steps."""
        self._updates += 1

    def take(self, generates: bool) -> events.Count:
        """Return the samples and tokens trained on since the last call, and start a new count.

        Only one model counts, once for each batch: the first whose input did not come out of another model. Where
        several loaders feed a step, as in semi-supervised training, a batch has a pass for each.
        """
        passes = self._take_passes()
        if len(passes) == 1:
            return self._judge.count([passes[0].given], generates)
        passes = [one for one in passes if one.given.rows] or passes
        passes = [one for one in passes if not one.derived] or passes
        by_batch: dict[Hashable, list[Input]] = {}
        for one in passes:
            if one.model == passes[0].model:
                by_batch.setdefault(one.batch, []).append(one.given)
        loaders = max(1, self._ledger.loaders_in_step)
        return self._judge.count([Input.joined(inputs[:loaders]) for inputs in by_batch.values()], generates)

    def set_aside(self) -> Callable[[], None]:
        """Take the passes so far out of the count, and return a function that counts them, on new batches each time."""
        passes = self._take_passes()

        def count_again() -> None:
            repetition = next(self._order)
            for one in passes:
                order = next(self._order)
                self._trained_on[order] = replace(one, order=order, batch=(one.batch, repetition))

        return count_again

    def _batch_of(self, model: Any, first: Any, batch: Hashable) -> Hashable:
        """Return `batch`, unless the model takes a further update on the very same tensor, as an actor may."""
        if not torch.is_tensor(first):
            return batch
        last = self._last_given.get(id(model))
        if last and last.tensor() is first and last.updates != self._updates:
            batch = last.batch
        self._last_given[id(model)] = _Given(weakref.ref(first), batch, self._updates)
        return batch

    def _take_passes(self) -> list[_Pass]:
        passes = [self._trained_on[order] for order in sorted(self._trained_on)]
        if not passes and self._latest:
            passes = [self._latest]
        self._trained_on = {}
        self._last_given = {}
        self._latest = None
        return passes

    def _await_backward(self, forward_pass: _Pass, outputs: list[Any]) -> None:
        """Hook the outputs, so that the pass is recorded as trained on once a gradient reaches one of them."""

        def reached(_gradient: Any) -> None:
            if len(self._trained_on) < MOST_PASSES_IN_A_STEP:
                self._trained_on[forward_pass.order] = forward_pass

        unserializable_hook(reached)  # Otherwise PyTorch warns a program that saves an output.

        for tensor in outputs[:MAX_OUTPUTS_HOOKED]:
            tensor.register_hook(reached)
        if not outputs:  # a distribution, or some other object that hides its tensors
            reached(None)

    def _is_derived(self, first: Any) -> bool:
        """Return whether an input tensor came out of a model, be it detached since."""
        if getattr(first, "grad_fn", None) is not None:
            return True
        if self._latest_output is None or self._latest_output() is None:  # It is freed, so no input is a view of it.
            return False
        storage = _storage(first)
        return storage is not None and storage == self._latest_output

    def _size(self, model: Any, first: Any, args: Any, kwargs: Any) -> Input:
        rows = self._listed_images(args, first) or self._rows(model, first)
        values = 0 if getattr(first, "is_nested", False) else math.prod(first.shape)
        return Input(rows, self._tokens(model, first, kwargs), values)

    def _tokens(self, model: Any, first: Any, kwargs: Any) -> int:
        """Return the tokens of a pass, or 0 if it is no language model's and tokens were not asked for."""
        if getattr(first, "is_nested", False):
            return _nested_length(first) if self._count_tokens else 0
        if id(model) not in self._reads_tokens:
            self._reads_tokens[id(model)] = "input_ids" in kwargs or self._is_language_model(model, first)
        if self._reads_tokens[id(model)] or self._count_tokens:
            return math.prod(first.shape[:2])
        return 0

    def _is_language_model(self, model: Any, first: Any) -> bool:
        """Return whether the model embeds rows of whole numbers, and predicts from the same vocabulary."""
        if first.dtype not in (torch.int32, torch.int64) or len(first.shape) != 2:
            return False
        vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        if self._splitting.micro_batches:  # The head is in another stage of the pipeline.
            return bool(vocabularies)
        heads = {module.out_features for module in model.modules() if isinstance(module, torch.nn.Linear)}
        return bool(vocabularies & heads)

    def _listed_images(self, args: Any, first: Any) -> int | None:
        """Return the batch size if the input is a list of one image a sample, as in detection. Else return None."""
        batch = self._ledger.batch_size
        if not args or not isinstance(args[0], (list, tuple)) or len(args[0]) != batch:
            return None
        return batch if len(first.shape) == 3 and first.shape[0] != batch else None

    def _rows(self, model: Any, first: Any) -> int:
        if getattr(first, "is_nested", False):
            return int(first.size(0))
        shape = first.shape
        if len(shape) == 1:
            return int(shape[0])
        if id(model) not in self._batch_dimensions:
            if shape[0] == shape[1]:  # A later batch will tell.
                return int(shape[0])
            self._batch_dimensions[id(model)] = self._batch_dimension(model, shape)
        return int(shape[self._batch_dimensions[id(model)]])

    def _batch_dimension(self, model: Any, shape: Any) -> int:
        """Return 1 if the model's input has its sequence first and its samples second, and otherwise 0."""
        batch = self._ledger.batch_size or self._declared_batch
        has_such_layers = any(map(_takes_sequences_first, model.modules()))
        reached_one_unchanged = tuple(shape[:2]) in self._sequence_first_shapes and shape[0] != batch
        if reached_one_unchanged or (has_such_layers and shape[1] == batch):
            events.emit(events.BatchDimensionInDoubt(counted_second=True))
            return 1
        if has_such_layers and not batch and not self._sequence_first_shapes:
            events.emit(events.BatchDimensionInDoubt(counted_second=False))
        return 0


def first_input(args: Any, kwargs: Any) -> Any:
    """Return the tensor that stands for a pass's batch, or None if it was given none."""
    if args and not kwargs and type(args[0]) is torch.Tensor and args[0].ndim:  # the usual case, and the quickest
        return args[0]
    return next(arrays([kwargs.get("input_ids"), args, kwargs]), None)


def _takes_sequences_first(layer: Any) -> bool:
    return getattr(layer, "batch_first", True) is False


def _with_gradients(output: Any) -> list[Any]:
    """Return the tensors of a model's output that have a `grad_fn`."""
    return [value for value in leaves(output) if getattr(value, "grad_fn", None) is not None]


def _storage(value: Any) -> Any:
    """Return a reference that is equal for a tensor and its `detach()`, and keeps no memory alive."""
    try:
        return weakref.ref(value.untyped_storage())
    except (AttributeError, RuntimeError, NotImplementedError):
        return None


def _nested_length(sequences: Any) -> int:
    """Return the total length of a nested tensor's sequences, without waiting for the device."""
    if sequences.layout == torch.jagged:
        return int(sequences.values().size(0))
    return sum(len(sequence) for sequence in sequences.unbind())
