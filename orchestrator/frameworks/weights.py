"""Samples of a model's weights, by which replicas and runs are compared."""

from typing import Any

VALUES_SAMPLED = 32


def sampled(flat: Any) -> Any:
    """Return up to `VALUES_SAMPLED` evenly spaced values of a one-dimensional tensor or array."""
    return flat[:: 1 + len(flat) // VALUES_SAMPLED]
