"""Settings and figures in words, the same in warnings, the terminal, the charts and the page."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from orchestrator.analysis.answers import CurvePoint, Steady
from orchestrator.quantities import figure

BATCHES = ("batch_per_worker", "global_batch")
MAIN_SETTINGS = ("workload", "model_size", *BATCHES, "max_batch", "backend", "basis", "link")

_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_BARE_WORDS = {"true", "false", "none", "auto", "default"}
_PHRASES = {
    "model_size": "size {}",
    "batch_per_worker": "{} per worker",
    "global_batch": "global batch {}",
    "link": "over {}",
    "node_link": "{} inside nodes",
    "max_batch": "largest batch",
    "tensor_parallel": "tensor parallel {}",
    "options.shard_size": "shard size {}",
    "grad_accumulation": "accumulation {}",
    "cpus_per_worker": "{} CPUs each",
    "scaling": "{} scaling",
    "workload": "{}",
    "model": "{}",
    "backend": "{}",
    "device": "{}",
    "precision": "{}",
    "accelerator_type": "{}",
    "gpu_type": "{}",
}
_PLACE_IN_LABEL = {
    "workload": -2,
    "model": -2,
    "model_size": -1,
    "batch_per_worker": 1,
    "global_batch": 2,
    "backend": 3,
    "basis": 4,
    "link": 5,
}
"""A label's settings are sorted by these numbers. All others count as 0."""


def plain(text: object) -> str:
    """Return text without the control characters that would steer a terminal or break an SVG."""
    return _CONTROL.sub("", str(text))


def varying(keys: Iterable[Mapping[str, Any]]) -> set[str]:
    """Return the names of the settings that tell these keys apart."""
    keys = list(keys)
    differing = set()
    for name in set().union(*keys):
        first = keys[0].get(name)
        if any(key.get(name) != first for key in keys) and not _is_implied_option(name, keys):
            differing.add(name)
    return differing


def _is_implied_option(name: str, keys: list[Mapping[str, Any]]) -> bool:
    """Return whether an option has one value, and other settings decide which keys have it. Labels leave it out.

    A sweep of both frameworks, for example, gives `cudnn_benchmark` to PyTorch's backends alone.
    """
    if not name.startswith("options.") or len({key.get(name) for key in keys} - {None}) > 1:
        return False
    deciding = ["backend", "precision"]
    if name == "options.compile_blocks":
        deciding.append("options.compile")
    with_option = {tuple(map(key.get, deciding)) for key in keys if key.get(name) is not None}
    without_option = {tuple(map(key.get, deciding)) for key in keys if key.get(name) is None}
    return with_option.isdisjoint(without_option)


def label(key: Mapping[str, Any], shown: Collection[str]) -> str:
    """Name a curve by those of its settings that are `shown`, as in `mlp, size 1024, 32 per worker, torch-ddp`."""
    names = [name for name in key if name in shown and key[name] is not None and name != "auto_accumulation"]
    if "scaling" in names and any(name in names for name in BATCHES):
        names.remove("scaling")  # The batch's wording says it.
    names.sort(key=lambda name: _PLACE_IN_LABEL.get(name, 0))
    return plain(", ".join(_phrase(name, key[name]) for name in names))


def _phrase(name: str, value: Any) -> str:
    if name == "options.activation_checkpointing":
        return "activation checkpointing" if value else "no checkpointing"
    text = f"{value:g}" if isinstance(value, float) else str(value)
    if name in _PHRASES:
        return _PHRASES[name].format(text)
    is_word = len(text) > 3 and text[0].isalpha() and text.lower() not in _BARE_WORDS
    if is_word and "." not in name:  # A value such as `resnet50` speaks for itself.
        return text
    short_name = name.removeprefix("params.").removeprefix("options.")
    return f"{short_name}={text}"


def times(ratio: float) -> str:
    return f"{_ratio(ratio)}x"


def with_interval(ratio: float, low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return times(ratio)
    return f"{times(ratio)} ({_ratio(low)} to {_ratio(high)})"


def speedup(point: CurvePoint | Steady) -> str:
    if point.speedup is None:
        return ""
    return with_interval(point.speedup, point.speedup_low, point.speedup_high)


def rate(per_s: float | None, unit: str) -> str:
    """Format a throughput, as in `1,480 images/s`, or per hour if it is under 0.1 a second. None gives no text."""
    if per_s is None:
        return ""
    if per_s >= 0.1:
        return plain(f"{figure(per_s, 3)} {unit}/s")
    return plain(f"{figure(per_s * 3600, 3)} {unit}/h")


def money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 0.1 else figure(amount)


def joined(*parts: str | None, by: str = ", ") -> str:
    """Join the parts that are not empty."""
    return by.join(part for part in parts if part)


def _ratio(value: float) -> str:
    if value >= 10:
        return f"{value:,.1f}"
    if value >= 0.095:
        return f"{value:.2f}"
    return f"{value:.2g}"
