"""Quantities as people type them."""

import math
import re

_UNIT_S = {
    name: seconds
    for names, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    )
    for name in names.split()
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")


def parse_duration(text: str | float) -> float:
    """Seconds in `90`, `90s`, `1.5m`, `1h30m` or `1:30:00`. Anything else, zero included, is a ValueError."""
    typed = str(text).strip().lower()
    if re.fullmatch(_NUMBER, typed):
        seconds = float(typed)
    elif clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", typed):
        seconds = 3600.0 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
    elif clock := re.fullmatch(r"(\d+):([0-5]\d)", typed):
        raise ValueError(f"{text!r} could be minutes or hours. Write {clock[1]}m{clock[2]}s or {clock[1]}h{clock[2]}m.")
    elif len(typed) < 100 and not _PART.sub("", typed) and all(unit in _UNIT_S for _, unit in _PART.findall(typed)):
        seconds = sum(float(number) * _UNIT_S[unit] for number, unit in _PART.findall(typed))
    else:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"{text!r} is not a duration above zero. Write it like 90, 90s, 1.5m or 2h.")
    return seconds


def parse_size(text: str | float) -> int:
    """Bytes in `24GB`, `24 GiB` or `500M`. Anything else is a ValueError."""
    found = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])(i?)b?|b|bytes)?", str(text).strip().lower())
    size = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ") if found else math.nan
    if not 1000 <= size < math.inf:  # A bare 24 can only have been meant as gigabytes.
        raise ValueError(f"{text!r} is not an amount of memory. Write it like 24GB, 24GiB or 500MB.")
    return int(size)
