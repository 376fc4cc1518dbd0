"""Makes a seeded run's random numbers independent of which process loads a batch, and when.

Otherwise more loader workers would look like a change of results, when they only draw other numbers.
The second pass over a loader repeats the first one's samples, so that a cache would show in epochs that are cut short.
"""

import contextlib
import itertools
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from orchestrator.entry_points import START_EPOCH, Layer
from orchestrator.frameworks.torch.private import MapFetcher
from orchestrator.patching import around


def install(epoch_batches: int) -> None:
    """Patch PyTorch's loaders to seed each batch from its indices, and each shuffle from its epoch.

    `epoch_batches` is the length to which epochs are cut.
    """

    def start(proceed: Any, loader: Any) -> Any:
        with _own_numbers(0):
            return proceed(loader)

    def fetch(original: Any, fetcher: Any, indices: Any) -> Any:
        with _own_numbers(zlib.crc32(str(indices).encode())):
            return original(fetcher, indices)

    def sample(original: Any, sampler: Any) -> Iterator[Any]:
        batches = original(sampler)
        sampler.orchestrator_epoch = getattr(sampler, "orchestrator_epoch", 0) + 1
        with _own_numbers(sampler.orchestrator_epoch):  # A shuffle is drawn for the first batch.
            ahead = list(itertools.islice(batches, epoch_batches))
        if sampler.orchestrator_epoch == 1:
            sampler.orchestrator_first = ahead
        yield from sampler.orchestrator_first if sampler.orchestrator_epoch == 2 else ahead
        yield from batches

    START_EPOCH.intercept(Layer.SEEDING, start)
    around(MapFetcher, "fetch", fetch)
    around(BatchSampler, "__iter__", sample)


@contextlib.contextmanager
def _own_numbers(seed: int) -> Iterator[None]:
    """Seed the global generators for one block, and then put them back as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    for seeder in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seeder(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
