"""Reads durations and amounts of memory as people type them."""

import math
import re

_SECONDS_PER_UNIT = {
    "ms": 0.001,
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["w", "week", "weeks"], 604800),
}
_PREFIX_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"
_NUMBER_WITH_UNIT = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_SIZE = re.compile(rf"(?P<number>{_NUMBER})\s*(?:(?P<prefix>[kmgt])(?P<binary>i?)b?|b|bytes)?")


def parse_duration(text: str | float) -> float:
    """Return the seconds in `90`, `90s`, `1.5m`, `1h30m` or `1:30:00`. Anything else, or zero, raises ValueError."""
    typed = str(text).strip().lower()
    ambiguous = re.fullmatch(r"(\d+):([0-5]\d)", typed)
    if ambiguous:
        first, second = ambiguous.groups()
        raise ValueError(f"{text!r} could be minutes or hours. Write {first}m{second}s or {first}h{second}m.")
    seconds = _seconds_in(typed)
    if seconds is None or not 0 < seconds < math.inf:
        raise ValueError(f"{text!r} is not a duration above zero. Write it like 90, 90s, 1.5m or 2h.")
    return seconds


def _seconds_in(typed: str) -> float | None:
    if re.fullmatch(_NUMBER, typed):
        return float(typed)
    clock = re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", typed)
    if clock:
        hours, minutes, seconds = map(float, clock.groups())
        return 3600 * hours + 60 * minutes + seconds

    # What is left must be numbers with units and nothing else. Searching long text for them would be slow.
    if len(typed) >= 100 or _NUMBER_WITH_UNIT.sub("", typed):
        return None
    total = 0.0
    for number, unit in _NUMBER_WITH_UNIT.findall(typed):
        if unit not in _SECONDS_PER_UNIT:
            return None
        total += float(number) * _SECONDS_PER_UNIT[unit]
    return total


def parse_size(text: str | float) -> int:
    """Return the bytes in `24GB`, `24 GiB` or `500M`. Anything else raises ValueError."""
    match = _SIZE.fullmatch(str(text).strip().lower())
    if match:
        base = 1024 if match["binary"] else 1000
        size = float(match["number"]) * base ** _PREFIX_POWERS[match["prefix"]]
        if 1000 <= size < math.inf:  # A bare 24 can only have been meant as gigabytes, so it is refused.
            return int(size)
    raise ValueError(f"{text!r} is not an amount of memory. Write it like 24GB, 24GiB or 500MB.")
