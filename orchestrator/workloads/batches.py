"""One worker's batches as NumPy arrays, so that both frameworks train on the same data at the same cost."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from orchestrator.errors import InputError
from orchestrator.job import Context

Batch = tuple[np.ndarray, np.ndarray]

# Small data is cycled up to this length, so that starting a loader again is no part of a step's time.
MIN_EPOCH_STEPS = 10_000
_POOL_BATCHES = 8
_POOL_VALUES = 2**23


class Batches(ABC):
    """Full-sized batches, by step. Iterating over it is the plain Python feed."""

    distinct: int = MIN_EPOCH_STEPS
    """How many batches there are before the first comes again."""

    @abstractmethod
    def load(self, index: int) -> Batch: ...

    def __len__(self) -> int:
        return self.distinct * math.ceil(MIN_EPOCH_STEPS / self.distinct)

    def __getitem__(self, step: int) -> Batch:
        return self.load(int(step) % self.distinct)

    def __iter__(self) -> Iterator[Batch]:
        for step in range(len(self)):
            yield self[step]


class Pool(Batches):
    """Batches made beforehand: both arrays have the shape (batches, batch, ...)."""

    def __init__(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        self.inputs, self.targets, self.distinct = inputs, targets, len(inputs)

    def load(self, index: int) -> Batch:
        return self.inputs[index], self.targets[index]


class Points(Batches):
    """Points on a parabola, made anew for every step."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx

    def load(self, index: int) -> Batch:
        # Between -1 and 1 no power overflows, and one learning rate suits every degree.
        x = rank_random(self.ctx, index).random((self.ctx.batch_per_worker, 1), np.float32) * 2 - 1
        return x, (5 * x + 2) * x + 3


def pool_shape(ctx: Context, values_per_sample: int) -> tuple[int, int]:
    """(batches, batch) of a synthetic pool: few where they are large, but one for each worker fed from here."""
    affordable = min(_POOL_BATCHES, _POOL_VALUES // (values_per_sample * ctx.batch_per_worker))
    return max(2, affordable, ctx.workers // ctx.world_size), ctx.batch_per_worker


def rank_random(ctx: Context, *more: int) -> np.random.Generator:
    return np.random.default_rng([ctx.seed % 2**64, ctx.rank, *more])


def synthetic_classes(ctx: Context, shape: tuple[int, ...], classes: int) -> Pool:
    """Noise around a pattern for each class. The patterns are the same on every rank; the samples are its own."""
    values, factors = math.prod(shape), 16  # Mixing a few factors keeps thousands of classes quick to make.
    shared, own = np.random.default_rng(0), rank_random(ctx)
    mixes = shared.standard_normal((classes, factors), np.float32) / math.sqrt(factors)
    patterns = shared.standard_normal((factors, values), np.float32)
    labels = own.integers(classes, size=pool_shape(ctx, values))
    inputs = mixes[labels] @ patterns
    inputs += own.standard_normal(inputs.shape, np.float32)
    inputs *= math.sqrt(0.5)
    return Pool(inputs.reshape(*labels.shape, *shape), labels)


def sequences(length: int, vocabulary: int, ctx: Context) -> Pool:
    """Tokens that count upwards from a random start, and the token after each. Any layout has the same global batch."""
    batches, batch = pool_shape(ctx, length)
    shared = (np.random.default_rng([ctx.seed % 2**64, index]) for index in range(batches))
    starts = np.array([random.integers(vocabulary, size=(ctx.world_size, batch, 1))[ctx.rank] for random in shared])
    tokens = (starts + np.arange(length)) % vocabulary
    return Pool(tokens, (tokens + 1) % vocabulary)


def count_tokens(batch: Any) -> int:
    return math.prod(batch[0].shape)


def shard(ctx: Context, samples: int, source: str) -> np.ndarray:
    """This rank's sample numbers, shaped (batches, batch). Its last batch is filled from its first samples."""
    if samples < ctx.world_size:
        raise InputError(f"{source}: {samples} samples can't be shared by {ctx.world_size} workers. Add more data.")
    own = np.random.default_rng(ctx.seed % 2**64).permutation(samples)[ctx.rank :: ctx.world_size]
    batches = math.ceil(samples / (ctx.batch_per_worker * ctx.world_size))
    return np.resize(own, (batches, ctx.batch_per_worker))
