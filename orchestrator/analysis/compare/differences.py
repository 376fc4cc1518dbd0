"""What differs between the environments of two runs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

_LABELS = ("address", "hostname")
"""These differ between any two cloud machines, and explain nothing."""


@dataclass(frozen=True)
class Difference:
    name: str
    before: Any
    after: Any


def environment_differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Difference]:
    """Return the facts that differ. There are none if either environment is unknown, as for a table of timings."""
    if not before or not after:
        return []
    old = _facts(before)
    new = _facts(after)
    return [Difference(name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)]


def _facts(environment: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten an environment into named facts. Where its nodes disagree, a fact lists all their values."""
    facts = _flatten({name: value for name, value in environment.items() if name != "nodes"})
    nodes = [_flatten(node) for node in environment.get("nodes", [])]
    facts["nodes"] = len(nodes)
    for name in dict.fromkeys(chain.from_iterable(nodes)):
        if name not in _LABELS:
            values = sorted({node.get(name) for node in nodes}, key=str)
            facts[name] = values[0] if len(values) == 1 else " and ".join(map(str, values))
    return facts


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested mappings into dotted names, and lists into text."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{name}.")
        elif name == "gpus":
            flat[name] = ", ".join(f"{count} x {gpu}" for gpu, count in Counter(value).items()) or None
        elif isinstance(value, list):
            flat[prefix + name] = " ".join(map(str, value)) or None
        else:
            flat[prefix + name] = value
    return flat
