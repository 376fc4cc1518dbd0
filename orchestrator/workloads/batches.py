"""One worker's batches as NumPy arrays, so that both frameworks train on the same data at the same cost."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from orchestrator.errors import InputError
from orchestrator.job import Context

Batch = tuple[np.ndarray, np.ndarray]
"""Inputs and targets."""

# Small data is cycled up to this length, so that starting a loader again is no part of a step's time.
MIN_EPOCH_STEPS = 10_000
_POOL_BATCHES = 8
_POOL_VALUES = 2**23


class Batches(ABC):
    """One worker's full-sized batches, indexed by step. Iterating over it is the plain Python feed."""

    distinct: int = MIN_EPOCH_STEPS
    """How many batches there are before the first comes again."""

    @abstractmethod
    def load(self, index: int) -> Batch:
        """Return the inputs and targets of the batch at `index`, which is below `distinct`."""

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
        self.inputs = inputs
        self.targets = targets
        self.distinct = len(inputs)

    def load(self, index: int) -> Batch:
        return self.inputs[index], self.targets[index]


class Points(Batches):
    """Points on a parabola, made anew for every step."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx

    def load(self, index: int) -> Batch:
        # Between -1 and 1 no power overflows, and one learning rate suits every degree.
        random = rank_random(self.ctx, index)
        x = random.random((self.ctx.batch_per_worker, 1), np.float32) * 2 - 1
        return x, (5 * x + 2) * x + 3


def pool_shape(ctx: Context, values_per_sample: int) -> tuple[int, int]:
    """Choose how many batches a synthetic pool holds, and return that number and the batch size.

    Large batches make a short pool, but each worker that this process feeds gets at least one.
    """
    affordable = min(_POOL_BATCHES, _POOL_VALUES // (values_per_sample * ctx.batch_per_worker))
    workers_fed_here = ctx.workers // ctx.world_size
    return max(2, affordable, workers_fed_here), ctx.batch_per_worker


def rank_random(ctx: Context, *more: int) -> np.random.Generator:
    """Make a random generator that depends on the seed, the rank and any `more` numbers."""
    return np.random.default_rng([ctx.seed % 2**64, ctx.rank, *more])


def synthetic_classes(ctx: Context, shape: tuple[int, ...], classes: int) -> Pool:
    """Make samples that are noise around their class's pattern. Ranks share the patterns, but not the samples."""
    values = math.prod(shape)
    factors = 16  # Each pattern is a mix of a few factors, which keeps thousands of classes quick to make.
    shared_random = np.random.default_rng(0)
    mixes = shared_random.standard_normal((classes, factors), np.float32) / math.sqrt(factors)
    patterns = shared_random.standard_normal((factors, values), np.float32)

    random = rank_random(ctx)
    labels = random.integers(classes, size=pool_shape(ctx, values))
    inputs = mixes[labels] @ patterns
    inputs += random.standard_normal(inputs.shape, np.float32)
    inputs *= math.sqrt(0.5)  # The pattern and the noise each have a variance of 1.
    return Pool(inputs.reshape(*labels.shape, *shape), labels)


def sequences(length: int, vocabulary: int, ctx: Context) -> Pool:
    """Make sequences of tokens that count upwards from a random start. Each token's target is the next one."""
    batches, batch = pool_shape(ctx, length)
    starts = []
    for index in range(batches):
        # Every rank draws the whole global batch and takes its part, so all layouts train on the same tokens.
        shared_random = np.random.default_rng([ctx.seed % 2**64, index])
        global_starts = shared_random.integers(vocabulary, size=(ctx.world_size, batch, 1))
        starts.append(global_starts[ctx.rank])
    tokens = (np.array(starts) + np.arange(length)) % vocabulary
    return Pool(tokens, (tokens + 1) % vocabulary)


def count_tokens(batch: Any) -> int:
    return math.prod(batch[0].shape)


def shard(ctx: Context, samples: int, source: str) -> np.ndarray:
    """Return this rank's part of the shuffled sample indices, shaped (batches, batch), wrapping to fill the last.

    `source` names the data in the error for too few samples.
    """
    if samples < ctx.world_size:
        raise InputError(f"{source}: {samples} samples can't be shared by {ctx.world_size} workers. Add more data.")
    shuffled = np.random.default_rng(ctx.seed % 2**64).permutation(samples)
    rank_samples = shuffled[ctx.rank :: ctx.world_size]
    batches = math.ceil(samples / (ctx.batch_per_worker * ctx.world_size))
    return np.resize(rank_samples, (batches, ctx.batch_per_worker))
