"""The transformer's batches, and what its two forms must agree on."""

import math
from typing import Any

import numpy as np

from orchestrator.job import Context
from orchestrator.workloads.batches import Pool, pool_shape, rank_random
from orchestrator.workloads.params import Settings

LEARNING_RATE = 3e-4
EMBEDDING_STD = 0.02


def heads(width: int) -> int:
    """Heads of 64 channels where the width allows it, else the most that are wider."""
    return max(count for count in range(1, max(1, width // 64) + 1) if width % count == 0)


def sequences(settings: Settings, ctx: Context) -> Pool:
    """Tokens that count upwards from a random start, and the token after each."""
    length = settings.sequence_length
    starts = rank_random(ctx).integers(settings.vocabulary, size=(*pool_shape(ctx, length), 1))
    tokens = (starts + np.arange(length)) % settings.vocabulary
    return Pool(tokens, (tokens + 1) % settings.vocabulary)


def count_tokens(batch: Any) -> int:
    return math.prod(batch[0].shape)
