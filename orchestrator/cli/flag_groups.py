"""Lets several commands share a group of flags that is defined once, as a dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees each dataclass parameter as one flag for each of its fields.

    The command itself is still called with the dataclass, filled in from those flags.
    """
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flags += inspect.signature(groups[name]).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            members = {field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            values[name] = group(**members)
        command(**values)

    # Among keyword-only parameters, a required one may follow one that has a default.
    keywords = [flag.replace(kind=inspect.Parameter.KEYWORD_ONLY) for flag in flags]
    call.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return call
