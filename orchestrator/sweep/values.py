"""The kinds of value in a sweep. Each checker returns the value in its one form, or says what to write instead."""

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

SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class SweepError(InputError):
    """A mistake at one key, such as `("params", "depth")`. Whoever read the key adds where it stood."""

    def __init__(self, message: str, *key: str) -> None:
        super().__init__(message)
        self.key: Key = key


def suggestion(word: Any, known: Iterable[str]) -> str:
    known = list(known)
    lowered = {name.lower(): name for name in known}
    typed = str(word)[:100].lower()
    close = difflib.get_close_matches(typed, lowered, n=1, cutoff=0.7) or [
        n for n in lowered if n.endswith(f"-{typed}")
    ]
    return f"Did you mean {lowered[close[0]]}?" if close else f"Use one of: {', '.join(known)}."


def quoted(value: Any) -> str:
    typed = redact(repr(value)[:500])
    return typed if len(typed) <= 60 else f"{typed[:57]}..."


def whole(value: Any, least: int = 1, most: int = 10**12) -> int:
    number = _number(value)
    if not least <= number <= most or number != int(number):
        if number > most:
            raise ValueError(f"{quoted(value)} is too large. The most is {most:,}.")
        raise ValueError(f"{quoted(value)} is not a whole number of at least {least}.{_list_hint(value)}")
    return int(number)


def positive(value: Any) -> float:
    number = _number(value)
    if not 0 < number < math.inf:
        raise ValueError(f"{quoted(value)} is not a number above zero.{_list_hint(value)}")
    return number


def switch(value: Any) -> bool:
    if str(value).lower() not in SWITCHES:
        raise ValueError(f"{quoted(value)} is neither true nor false.")
    return SWITCHES[str(value).lower()]


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ValueError(f"{quoted(value)} is not a line of text.")
    return str(value).strip()


def choice(*choices: str) -> Checker:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise ValueError(f"{quoted(value)} is unknown. {_list_hint(value).strip() or suggestion(value, choices)}")
        return value.strip().lower()

    return check


def plain(value: Any) -> Any:
    """Anything that JSON can carry to a training process."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, default=_from_numpy))
    except (TypeError, ValueError):
        raise ValueError(f"{quoted(value)} is not a finite number, text, or a list or mapping of those.") from None


def size(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, bool) or (isinstance(value, int | float) and value <= 0):
        raise ValueError(f"{quoted(value)} is not a size above zero.")
    if isinstance(value, str) and re.fullmatch(r"[\d.]+([,; ]+[\d.]+)+", value):
        raise ValueError(f"{quoted(value)} is not one number.{_list_hint(value)}")
    return value


def or_word(word: str, check: Checker) -> Checker:
    return lambda value: word if isinstance(value, str) and value.lower() == word else check(value)


def optional(check: Checker) -> Checker:
    return lambda value: None if value is None else check(value)


def swept(check: Checker) -> Checker:
    """One value or a list of them, as a tuple with no repeats."""

    def check_all(given: Any) -> tuple[Any, ...]:
        several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
        values = [check(value) for value in given] if several else [check(given)]
        if not values:
            raise ValueError("the list is empty. Give at least one value, or leave the key out.")
        return tuple({json.dumps(value, sort_keys=True): value for value in values}.values())

    return check_all


def group(checker_for: Callable[[str], Checker]) -> Checker:
    """A mapping of names to swept values."""

    def check_all(given: Any) -> dict[str, tuple[Any, ...]]:
        if not isinstance(given, Mapping):
            raise ValueError(f"{quoted(given)} is not a mapping. Write it like {{name: value}} or {{name: [1, 2]}}.")
        checked = {}
        for name, values in given.items():
            try:
                checked[text(name)] = swept(checker_for(text(name)))(values)
            except ValueError as error:
                raise SweepError(str(error), str(name)) from None
        return checked

    return check_all


def param(name: str) -> Checker:
    if re.search(r"[:=]", name):
        raise ValueError("this is not a name. Put a colon and a space between the name and its value.")
    return plain


def option(name: str) -> Checker:
    if name not in OPTIONS:
        raise ValueError(f"unknown option. {suggestion(name, OPTIONS)}")
    allowed = OPTIONS[name].values
    if not isinstance(allowed, tuple):
        return whole if allowed is int else lambda value: int(n) if (n := positive(value)).is_integer() else n
    return switch if allowed == (False, True) else choice(*allowed)


def variable(name: str) -> Checker:
    if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
        raise ValueError("this is not a variable's name. Write it like {NAME: value}, with a space after the colon.")

    def check(value: Any) -> str:
        if not isinstance(value, str | numbers.Real | os.PathLike) or "\0" in str(value):
            raise ValueError('a variable holds text or a number. Write "" for an empty one.')
        return str(value).lower() if isinstance(value, bool) else str(value)

    return check


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan
    except OverflowError:
        return math.inf


def _list_hint(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"\d{1,3}(,\d{3})+", value):
        return f" Write {value.replace(',', '')} for one number, or [{value.replace(',', ', ')}] for several."
    if isinstance(value, str) and len(value) < 200 and len(parts := re.split(r"[,;\s]+", value.strip())) > 1:
        return f" Several values go in a list: [{', '.join(parts)}]."
    return ""


def _from_numpy(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not hasattr(value, "tolist"):
        raise TypeError
    return value.tolist()
