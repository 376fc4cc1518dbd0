"""Shorthands for a remedy's `routes` and `values`."""

from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.remedies.case import Case
from orchestrator.remedies.remedy import Facts, Keys
from orchestrator.spec.tuning import Edit


def argument(kind: str, keyword: str, position: int | None = None) -> Edit:
    """Return the route that passes the value to the call which builds this kind of object."""
    return Edit(kind, "{value!r}", keyword, position)


def key(name: str, fixed: Any = None) -> Keys:
    """Return the route that sets a sweep key to the value, or to `fixed` if that is given."""
    return lambda point, value: {name: value if fixed is None else fixed}


def when(applies: Callable[[Facts, Case], Any], *values: Any) -> Callable[[Facts, Case], Sequence[Any]]:
    """Return a function for `Remedy.values` that gives `values` (by default True) if `applies`, and else none."""
    offered = values or (True,)
    return lambda facts, case: offered if applies(facts, case) else ()
