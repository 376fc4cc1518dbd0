"""Hashes the rows of tensors, so that a row which a model was given can be recognised in a later batch."""

import math
from typing import Any

import numpy as np
import torch

MOST_ROWS, MOST_COLUMNS = 8192, 64
FEWEST_TOKENS = 3
"""Shorter beginnings of sequences are alike by chance."""
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def of_rows(tensor: Any) -> np.ndarray:
    """Return a hash of each vector, image or sequence of tokens in a tensor. That of a row of zeros is 0."""
    return _running_hashes(tensor)[:, -1]


def of_possible_origins(tensor: Any) -> np.ndarray:
    """Return, for each row of a training batch, the hashes of the rows that it could have been generated from.

    An observation is trained on as the policy saw it. A sequence of tokens has grown from one of its beginnings.
    """
    hashes = _running_hashes(tensor)
    return hashes[:, FEWEST_TOKENS - 1 : -1] if _holds_tokens(tensor) else hashes[:, -1:]


def _holds_tokens(tensor: Any) -> bool:
    return getattr(tensor, "dtype", None) in (torch.int32, torch.int64)


def _running_hashes(tensor: Any) -> np.ndarray:
    """Return a matrix with the hash of each row up to each of its columns. It has no rows if they cannot be read."""
    try:
        values = _as_integers(tensor).astype(np.uint64)
    except (TypeError, ValueError, RuntimeError, AttributeError):  # sparse, nested, sharded, or no tensor
        return np.zeros((0, 1), np.uint64)
    weights = np.cumprod(np.full(values.shape[1], _GOLDEN_RATIO))
    return np.cumsum(values * weights, axis=1)


def _as_integers(tensor: Any) -> np.ndarray:
    """Return a tensor's rows on the host: tokens whole, and of other rows the bits of a few values."""
    if type(tensor) is not torch.Tensor:  # To read a subclass might be a collective.
        raise TypeError("not a plain tensor")
    width = math.prod(tensor.shape[-3:] if tensor.ndim > 3 else tensor.shape[-1:])
    rows = tensor.detach().reshape(-1, width)[:MOST_ROWS]
    if _holds_tokens(tensor):
        return np.asarray(rows.cpu().numpy() + 1)  # Token 0 must change the hash too.
    stride = (width // MOST_COLUMNS) | 1  # An even one would keep to a few columns of an image.
    return np.asarray(rows[:, ::stride].float().cpu().contiguous().numpy().view(np.uint32))
