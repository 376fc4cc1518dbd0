"""Notes on where speed-up crosses 1. Each is a clause, such as `2 workers break even from about 90 samples`."""

from collections.abc import Sequence
from typing import Any

from orchestrator.quantities import counted, figure, placed
from orchestrator.report.wording import Wording

_ON_AXIS = {
    "batch_per_worker": "{} samples per worker",
    "global_batch": "a global batch of {}",
    "model_size": "model size {}",
}
_SIDES = {"are faster": ("faster",), "gain nothing": ("slower", "same"), "are inconclusive": ("inconclusive",)}
_MOST_LISTED = 6


def _who(workers: int | None, nodes: int | None, noun: str) -> str:
    return f"more {noun}s" if workers is None else placed(workers, nodes, noun)


def _on_axis(amount: str, axis: str, noun: str) -> str:
    return f"{amount} {noun}s" if axis == "workers" else _ON_AXIS[axis].format(amount)


def _listed(values: Sequence[Any]) -> str:
    shown = ", ".join(map(str, values[:_MOST_LISTED]))
    more = len(values) - _MOST_LISTED
    return f"{shown} and {counted(more, 'other')}" if more > 0 else shown


def _one_side(claim: str) -> Wording:
    """Return a function that words a speed-up which never crosses 1. `claim` is like `are faster throughout`."""

    def wording(values: Sequence[Any], ordered: bool, axis: str, workers: int, nodes: int, noun: str) -> str:
        span = f"{values[0]} to {values[-1]}" if ordered and len(values) > 1 else _listed(values)
        return f"{_who(workers, nodes, noun)} {claim} the range measured ({_on_axis(span, axis, noun)})"

    return wording


def _inconclusive(
    values: Sequence[Any], verdicts: Sequence[str], axis: str, workers: int, nodes: int, noun: str
) -> str:
    clauses = []
    for claim, side in _SIDES.items():
        on_side = [value for value, verdict in zip(values, verdicts, strict=True) if verdict in side]
        if on_side:
            clauses.append(f"{claim} at {_on_axis(_listed(on_side), axis, noun)}")
    return f"{_who(workers, nodes, noun)} {'; '.join(clauses)}"


def _between(between: tuple[Any, Any], rising: bool, axis: str, workers: int, nodes: int, noun: str) -> str:
    claim = "break even" if rising else "stop being faster than the baseline"
    values = _on_axis(f"{between[0]} and {between[1]}", axis, noun)
    return f"{_who(workers, nodes, noun)} {claim} between {values}"


def _at(
    value: float, low: float | None, high: float | None, rising: bool, axis: str, workers: int, nodes: int, noun: str
) -> str:
    claim = "break even from" if rising else "stop being faster than the baseline at"
    return f"{_who(workers, nodes, noun)} {claim} about {_on_axis(figure(value), axis, noun)}{_bounds(low, high)}"


def _bounds(low: float | None, high: float | None) -> str:
    if low is not None and high is not None:
        return f" ({figure(low)} to {figure(high)})"
    if low is not None:
        return f" (at least {figure(low)})"
    if high is not None:
        return f" (at most {figure(high)})"
    return ""


REMARKS: dict[str, Wording] = {
    "always": _one_side("are faster throughout"),
    "never": _one_side("gain nothing within"),
    "inconclusive": _inconclusive,
    "between": _between,
    "at": _at,
}
