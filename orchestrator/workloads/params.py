"""The params of the built-ins. Each means the same in every workload that takes it."""

from dataclasses import dataclass
from typing import Any

from orchestrator.errors import InputError

_LEAST = {
    "loader_workers": 0,
    "augment": 0,
    "depth": 1,
    "features": 1,
    "classes": 2,
    "image_size": 16,  # Below this, ResNet's last stage has one pixel, and a batch of one can't be normalised.
    "sequence_length": 1,
    "seq_len": 2,
    "vocabulary": 2,
}


@dataclass(frozen=True)
class Settings:
    """A built-in's size and params. Those that it doesn't take stay empty; the registry holds the real defaults."""

    size: int
    feed: str
    loader_workers: int
    depth: int = 0
    data: str | None = None
    label: str | int | None = None
    features: int = 0
    classes: int = 0
    image_size: int = 0
    multi_label: bool = False
    augment: int = 0
    sequence_length: int = 0
    vocabulary: int = 0


def check_whole(what: str, value: Any, least: int) -> None:
    """Raise InputError unless the value is an int of at least `least`. `what` names it in the message."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{what} must be a whole number, {least} or more, not {value!r}.")


def check_param(name: str, value: Any) -> None:
    """Raise InputError for a value that this param cannot take."""
    if name in _LEAST:
        check_whole(f"params.{name}", value, _LEAST[name])
    elif name == "feed" and value not in ("pipeline", "generator"):
        raise InputError(f"params.feed must be pipeline (DataLoader or tf.data) or generator, not {value!r}.")
    elif name == "multi_label" and not isinstance(value, bool):
        raise InputError(f"params.multi_label must be true or false, not {value!r}.")
    elif name == "data" and not (value is None or (isinstance(value, str) and value.strip())):
        raise InputError(f"params.data must be a path, or null for synthetic data, not {value!r}.")
    elif name == "label" and (isinstance(value, bool) or not isinstance(value, str | int | None)):
        raise InputError(f"params.label must be a column's name, not {value!r}. Put it in quotes.")
