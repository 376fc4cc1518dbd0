"""Settings and figures in words, the same in warnings, the terminal, the charts and the page."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from orchestrator.analysis.answers import CurvePoint
from orchestrator.analysis.words import figure

BATCHES = ("batch_per_worker", "global_batch")
MAIN_SETTINGS = ("workload", "model_size", *BATCHES, "max_batch", "backend", "basis", "link")
CAUSES = {
    "input": "data loading",
    "communication": "gradient sync",
    "contention": "contention",
    "straggler": "straggler",
    "small_batch": "smaller batches",
    "unexplained": "unexplained",
    "validation": "validation",
    "checkpoint": "checkpoints",
    "loader_start": "loader restarts",
    "pause": "pauses",
    "repeated_data": "repeated data",
}
TRAFFIC = {
    "gradient_sync": "gradient sync",
    "weight_gathers": "weight gathers",
    "tensor_parallel": "tensor-parallel traffic",
}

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
}


def plain(text: object) -> str:
    """Without the control characters that would steer a terminal or break an SVG."""
    return _CONTROL.sub("", str(text))


def varying(keys: Iterable[Mapping[str, Any]]) -> set[str]:
    """The settings that tell these keys apart."""
    keys = list(keys)
    names = {name for key in keys for name in key}
    differing = {name for name in names if any(key.get(name) != keys[0].get(name) for key in keys)}
    return {name for name in differing if not _is_implied_option(name, keys)}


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
    """As in `mlp, size 1024, 32 per worker, torch-ddp`."""
    names = [name for name in key if name in shown and key[name] is not None and name != "auto_accumulation"]
    if any(name in names for name in BATCHES) and "scaling" in names:
        names.remove("scaling")  # The batch's wording says it.
    order = {"workload": -2, "model": -2, "model_size": -1, "batch_per_worker": 1, "global_batch": 2, "backend": 3}
    order |= {"basis": 4, "link": 5}
    return plain(", ".join(_phrase(name, key[name]) for name in sorted(names, key=lambda name: order.get(name, 0))))


def _phrase(name: str, value: Any) -> str:
    text = f"{value:g}" if isinstance(value, float) else str(value)
    if name == "options.activation_checkpointing":
        return "activation checkpointing" if value else "no checkpointing"
    if name in _PHRASES:
        return _PHRASES[name].format(text)
    speaks_for_itself = "." not in name and len(text) > 3 and text[0].isalpha() and text.lower() not in _BARE_WORDS
    return text if speaks_for_itself else f"{name.removeprefix('params.').removeprefix('options.')}={text}"


def cause(name: str, point: CurvePoint) -> str:
    """Communication goes by its largest kind."""
    if name == "communication" and (kinds := point.communication_s):
        return TRAFFIC[max(kinds, key=kinds.__getitem__)]
    return CAUSES.get(name, "")


def times(ratio: float) -> str:
    return f"{_ratio(ratio)}x"


def with_interval(ratio: float, low: float | None, high: float | None) -> str:
    return times(ratio) + (f" ({_ratio(low)} to {_ratio(high)})" if low is not None and high is not None else "")


def speedup(point: CurvePoint) -> str:
    return "" if point.speedup is None else with_interval(point.speedup, point.speedup_low, point.speedup_high)


def rate(per_s: float | None, unit: str) -> str:
    if per_s is None:
        return ""
    return plain(f"{figure(per_s, 3)} {unit}/s" if per_s >= 0.1 else f"{figure(per_s * 3600, 3)} {unit}/h")


def money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 0.1 else figure(amount)


def _ratio(value: float) -> str:
    return f"{value:,.1f}" if value >= 10 else f"{value:.2f}" if value >= 0.095 else f"{value:.2g}"
