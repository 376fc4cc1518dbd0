"""The pieces from which the remedies are put together."""

from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.remedies.remedy import Case, Facts, Keys
from orchestrator.spec.tuning import Edit


def argument(kind: str, keyword: str, position: int | None = None) -> Edit:
    return Edit(kind, "{value!r}", keyword, position)


def key(name: str, kind: Callable[[Any], Any] = lambda value: value) -> Keys:
    return lambda point, value: {name: kind(value)}


def when(test: Callable[[Facts, Case], Any], *values: Any) -> Callable[[Facts, Case], Sequence[Any]]:
    return lambda facts, case: values or [True] if test(facts, case) else []


def option(case: Case, name: str) -> Any:
    return case.point.options.get(name)


def several(case: Case) -> bool:
    return case.point.workers > 1
