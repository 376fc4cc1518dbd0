"""Checkers for the values of a sweep.

A checker takes a value as the user gave it, and returns it in its one canonical form. For a bad value it raises a
ValueError that says what to write instead, which pydantic's own constraints do not.
"""

import difflib
import json
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from orchestrator.backends import OPTIONS
from orchestrator.errors import InputError
from orchestrator.secrets import redact

Checker = Callable[[Any], Any]
Key = tuple[str, ...]
"""The path to a value in a sweep, such as `("params", "depth")`."""

SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class SweepError(InputError):
    """A mistake at one key of a sweep. `read_sweep` adds the file and line, or the flag, that gave the key."""

    def __init__(self, message: str, *key: str) -> None:
        super().__init__(message)
        self.key: Key = key


def closest(word: Any, known: Iterable[str]) -> str | None:
    """Return the known name that `word` misspells, or is the last part of, as `ddp` is of `torch-ddp`."""
    by_lowercase = {name.lower(): name for name in known}
    typed = str(word)[:100].lower()
    matches = difflib.get_close_matches(typed, by_lowercase, n=1, cutoff=0.7)
    matches += [name for name in by_lowercase if name.endswith(f"-{typed}")]
    return by_lowercase[matches[0]] if matches else None


def suggestion(word: Any, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name which `word` resembles, or else all of them."""
    known = list(known)
    match = closest(word, known)
    return f"Did you mean {match}?" if match else f"Use one of: {', '.join(known)}."


def quoted(value: Any) -> str:
    """Show a value in a message: in quotes, shortened, and without secrets."""
    typed = redact(repr(value)[:500])
    return typed if len(typed) <= 60 else f"{typed[:57]}..."


def whole(value: Any, least: int = 1, most: int = 10**12) -> int:
    """Check a whole number between `least` and `most`. It may be written as `1e3`."""
    number = _number(value)
    if number > most:
        raise ValueError(f"{quoted(value)} is too large. The most is {most:,}.")
    if number < least or not number.is_integer():
        raise ValueError(f"{quoted(value)} is not a whole number of at least {least}.{_list_hint(value)}")
    return int(number)


def positive(value: Any) -> float:
    """Check a finite number above zero."""
    number = _number(value)
    if not 0 < number < math.inf:
        raise ValueError(f"{quoted(value)} is not a number above zero.{_list_hint(value)}")
    return number


def switch(value: Any) -> bool:
    """Check a truth value, which may also be written yes, no, on or off."""
    word = str(value).lower()
    if word not in SWITCHES:
        raise ValueError(f"{quoted(value)} is neither true nor false.")
    return SWITCHES[word]


def text(value: Any) -> str:
    """Check text or a path that is not blank, and strip it."""
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ValueError(f"{quoted(value)} is not a line of text.")
    return str(value).strip()


def choice(*choices: str) -> Checker:
    """Make a checker that takes one of these words, in any letter case."""

    def check(value: Any) -> str:
        if isinstance(value, str) and value.strip().lower() in choices:
            return value.strip().lower()
        advice = _list_hint(value).strip() or suggestion(value, choices)
        raise ValueError(f"{quoted(value)} is unknown. {advice}")

    return check


def plain(value: Any) -> Any:
    """Check a value that JSON can carry to a training process, and return it as it would arrive."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=_to_json))
    except (TypeError, ValueError):
        raise ValueError(f"{quoted(value)} is not a finite number, text, or a list or mapping of those.") from None


def size(value: Any) -> Any:
    """Check a `model_size`: a number above zero, or any other value that the workload gives a meaning."""
    value = plain(value)
    if isinstance(value, bool) or (isinstance(value, int | float) and value <= 0):
        raise ValueError(f"{quoted(value)} is not a size above zero.")
    if isinstance(value, str) and re.fullmatch(r"[\d.]+([,; ]+[\d.]+)+", value):
        raise ValueError(f"{quoted(value)} is not one number.{_list_hint(value)}")
    return value


def or_word(word: str, check: Checker) -> Checker:
    """Make a checker that takes a word such as `auto`, or else what `check` takes."""

    def check_either(value: Any) -> Any:
        if isinstance(value, str) and value.lower() == word:
            return word
        return check(value)

    return check_either


def optional(check: Checker) -> Checker:
    """Make a checker that takes None, or else what `check` takes."""
    return lambda value: None if value is None else check(value)


def swept(check: Checker) -> Checker:
    """Make a checker that takes one value or a list of them, and returns a tuple without duplicates."""

    def check_all(given: Any) -> tuple[Any, ...]:
        if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
            given = [given]
        values = [check(value) for value in given]
        if not values:
            raise ValueError("the list is empty. Give at least one value, or leave the key out.")
        # Values may be lists or mappings, which cannot be hashed, so they are compared as JSON.
        distinct = {json.dumps(value, sort_keys=True): value for value in values}
        return tuple(distinct.values())

    return check_all


def group(checker_for: Callable[[str], Checker]) -> Checker:
    """Make a checker for a mapping of names to swept values. `checker_for` checks a name and gives its checker."""

    def check_all(given: Any) -> dict[str, tuple[Any, ...]]:
        if not isinstance(given, Mapping):
            raise ValueError(f"{quoted(given)} is not a mapping. Write it like {{name: value}} or {{name: [1, 2]}}.")
        checked = {}
        for name, values in given.items():
            try:
                checked_name = text(name)
                check = swept(checker_for(checked_name))
                checked[checked_name] = check(values)
            except ValueError as error:
                raise SweepError(str(error), str(name)) from None
        return checked

    return check_all


def param(name: str) -> Checker:
    """Return the checker for a value under `params`."""
    if re.search(r"[:=]", name):
        raise ValueError("this is not a name. Put a colon and a space between the name and its value.")
    return plain


def option(name: str) -> Checker:
    """Return the checker for a value under `options`."""
    if name not in OPTIONS:
        raise ValueError(f"unknown option. {suggestion(name, OPTIONS)}")
    allowed = OPTIONS[name].values
    if allowed == (False, True):
        return switch
    if isinstance(allowed, tuple):
        return choice(*allowed)
    return whole if allowed is int else _positive_int_or_float


def _positive_int_or_float(value: Any) -> float:
    """Check a number above zero, and make it an int if it is whole, so that 25 and 25.0 give one point id."""
    number = positive(value)
    return int(number) if number.is_integer() else number


def variable(name: str) -> Checker:
    """Return the checker for a value under `env`."""
    if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
        raise ValueError("this is not a variable's name. Write it like {NAME: value}, with a space after the colon.")

    def check(value: Any) -> str:
        if not isinstance(value, str | numbers.Real | os.PathLike) or "\0" in str(value):
            raise ValueError('a variable holds text or a number. Write "" for an empty one.')
        return str(value).lower() if isinstance(value, bool) else str(value)

    return check


def _number(value: Any) -> float:
    """Convert a value to a float. What is no number becomes NaN, which fails every check of a range."""
    if isinstance(value, bool):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
    except OverflowError:
        return math.inf


def _list_hint(value: Any) -> str:
    """Return advice, with a leading space, for text that looks like several values. Otherwise return nothing."""
    if not isinstance(value, str):
        return ""
    if re.fullmatch(r"\d{1,3}(,\d{3})+", value):
        return f" Write {value.replace(',', '')} for one number, or [{value.replace(',', ', ')}] for several."
    parts = re.split(r"[,;\s]+", value.strip())
    if len(value) < 200 and len(parts) > 1:
        return f" Several values go in a list: [{', '.join(parts)}]."
    return ""


def _to_json(value: Any) -> Any:
    """Convert a path, or a NumPy array or scalar, for `json.dumps`."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()
