"""What differs between the environments of two runs."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_LABELS = ("address", "hostname")
"""These differ between any two cloud machines, and explain nothing."""


@dataclass(frozen=True)
class Difference:
    name: str
    before: Any
    after: Any


def environment_differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Difference]:
    """Nothing where either is unknown, as for a table of timings."""
    if not before or not after:
        return []
    old, new = _facts(before), _facts(after)
    return [Difference(name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)]


def _facts(environment: Mapping[str, Any]) -> dict[str, Any]:
    facts = dict(_flatten({name: value for name, value in environment.items() if name != "nodes"}))
    nodes = [dict(_flatten(node)) for node in environment.get("nodes", [])]
    facts["nodes"] = len(nodes)
    for name in dict.fromkeys(name for node in nodes for name in node if name not in _LABELS):
        values = sorted({node.get(name) for node in nodes}, key=str)
        facts[name] = values[0] if len(values) == 1 else " and ".join(map(str, values))
    return facts


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        elif name == "gpus":
            yield name, ", ".join(f"{count} x {gpu}" for gpu, count in Counter(value).items()) or None
        else:
            yield prefix + name, " ".join(map(str, value)) or None if isinstance(value, list) else value
