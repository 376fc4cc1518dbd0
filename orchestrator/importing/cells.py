"""Times, rates and counts as people type them. Each parser raises ValueError for what it cannot read."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace

from orchestrator.importing.units import MULTIPLES, NODE, TIME_UNIT, WORKER, Unit, has, seconds_in, unit_of, words_of

Number = Callable[[str], float]
"""Reads a plain number with the file's decimal mark."""

_LONGEST = 120
_NUMBER = r"(?:\d+(?:[.,'\u2019_]\d+| \d{3}(?!\d))*\.?|[.,]\d+)(?:[eE][-+]?\d+)?"
_ABOUT = re.compile(r"^(?:[~\u2248\u223c+]|about|approx\.?|around|ca\.?)\s*", re.IGNORECASE)
_SPREAD = re.compile(rf"\s*(?:\u00b1|\+/?-)\s*{_NUMBER}\s*%?")
_ASIDE = re.compile(r"\s*[(\[]([^()\[\]]*)[)\]]$")
_PROGRESS_BAR = re.compile(r"\[[\d:]+<[\d:?]+, *([\d.]+ ?\w+/\w+)[^\]]*\]$")
_CLOCK = re.compile(r"(?:(\d+)(?:-| ?d(?:ays?)?,? ?))?(\d+):([0-5]?\d)(?::([0-5]?\d))?(?:[.,](\d+))?(?![\d:])\s*(.*)")
_PART = re.compile(rf"({_NUMBER})\s*({TIME_UNIT})(?![a-z])\.?(?:,| and)?\s*")
_KERAS_EPOCH = re.compile(r"^\d+s[ -]+(?=\d+[mu\u03bc]?s/)")  # Keras prints the epoch, then the step: `12s 254ms/step`.
_COUNT_WORDS = {"single": 1, "one": 1, "two": 2, "dual": 2, "three": 3, "four": 4, "quad": 4, "six": 6, "eight": 8}
_OUTCOMES = {
    "oom": r"oom\w*|out ?of ?memory\w*",
    "timeout": r"time ?out|timed out|hangs?|hung",
    "failed": r"fail(?:s|ed|ure)?|errors?|err|crash(?:ed|es)?|dnf|diverged|killed",
    "skipped": r"^(?:|n per a|na|nan|none|null|x|tbd|todo|skip(?:ped)?|not \w+|unsupported|pending|missing)$",
}


@dataclass(frozen=True)
class Figure:
    value: float
    unit: Unit | None = None


@dataclass(frozen=True)
class Workers:
    count: int
    nodes: int | None = None
    label: str = ""
    """What else the cell says: `V100` in `4x V100`."""


def outcome(text: str) -> str | None:
    """The status that a cell with no figure stands for."""
    if text[:1].isdigit():
        return None
    words = words_of(text[:_LONGEST])
    return next((status for status, pattern in _OUTCOMES.items() if has(pattern, words or "none")), None)


def parse_figure(text: str, number: Number, column: Unit | None = None) -> Figure:
    """A time or a rate. The column's unit settles `1.2M` (minutes or millions) and `1:10` (minutes or hours)."""
    try:
        return Figure(number(text))
    except ValueError:
        if re.fullmatch(_NUMBER, text):
            raise
    if bar := _PROGRESS_BAR.search(text[-_LONGEST:]):
        return parse_figure(bar[1], number, column)
    typed = _SPREAD.sub("", _tidy(text))
    if aside := _ASIDE.search(typed):  # `1480 (1.9x)` is a remark, and `1480 (img/s)` a unit.
        is_unit = not aside[1][:1].isdigit() and (unit_of(f"{aside[1]} ") or aside[1].startswith(("per", "/")))
        typed = f"{typed[: aside.start()]} {aside[1] if is_unit else ''}".strip()
    lower = typed.casefold()
    if clock := _CLOCK.fullmatch(lower):
        return _clock(clock, column, text)
    plain = re.fullmatch(rf"({_NUMBER})\s*(?:(k|M|thousand|million|K)(?![a-zA-Z]))?\s*(.*)", typed)
    in_millions = plain and plain[2] == "M" and ((column and column.is_rate) or _is_rate(plain[3]))
    if not in_millions and (duration := _duration(lower, number)):
        return duration
    if not plain:
        raise _unreadable(text)
    value, suffix = number(plain[1]) * MULTIPLES.get((plain[2] or "").lower(), 1), plain[3]
    if not suffix or suffix in ("x", "\u00d7"):
        return Figure(value)
    if re.fullmatch(rf"per (?:{WORKER})|each", words_of(suffix)):
        return Figure(value, replace(column or Unit(True), per="worker"))
    if re.search(r"\d", suffix) or not _is_rate(suffix):
        raise _unreadable(text)
    return Figure(value, unit_of(suffix))


def _is_rate(suffix: str) -> bool:
    unit = unit_of(suffix)
    return bool(unit and unit.is_rate)


def _tidy(text: str) -> str:
    if len(text) > _LONGEST:
        raise _unreadable(text)
    text = re.sub("[\u00b9\u00b2\u00b3\u2070-\u2079]", "", text)  # Footnote marks, which NFKC would turn into digits.
    return _ABOUT.sub("", unicodedata.normalize("NFKC", text).strip("*\u2020\u2021 "))


def _unreadable(text: str) -> ValueError:
    shown = text if len(text) < 40 else f"{text[:37]}..."
    return ValueError(f"'{shown}' is not a time or a rate. Write it like 254 ms, 1:45:49, 1.25 it/s or 1480 img/s.")


def _clock(clock: re.Match[str], column: Unit | None, text: str) -> Figure:
    days, first, second, third, fraction, rest = clock.groups()
    stated = re.match(rf"({TIME_UNIT})\b\s*(.*)", rest)
    largest_s = seconds_in(stated[1]) if stated else column.seconds if column and not column.is_rate else None
    last = float(f"{third or second}.{fraction or 0}")
    if third:
        seconds = int(first) * 3600 + int(second) * 60 + last
    else:
        seconds = (int(first) * 60 + last) * (60 if days or largest_s == 3600 else 1)
    figure = _timed(seconds + int(days or 0) * 86400, stated[2] if stated else rest)
    if figure is None:
        raise _unreadable(text)
    return figure


def _duration(lower: str, number: Number) -> Figure | None:
    """`254 ms`, `1hr10min`, `1h05`, `PT1H5M`, `1.58 s/it`."""
    rest = _KERAS_EPOCH.sub("", lower).removeprefix("pt")
    total, last = 0.0, None
    while part := _PART.match(rest):
        size = seconds_in(part[2])
        if last is not None and size >= last:
            return None
        total, last, rest = total + number(part[1]) * size, size, rest[part.end() :]
    if last is None:
        return None
    if last in (60, 3600) and re.fullmatch(r"[0-5]?\d", rest):
        total, rest = total + int(rest) * last / 60, ""
    return _timed(total, rest)


def _timed(seconds: float, rest: str) -> Figure | None:
    unit = unit_of("seconds " + re.sub(r"^an? ", "per ", rest))
    if unit is None or unit.is_rate or (rest and unit.counts is None):
        return None
    return Figure(seconds, unit)


def parse_count(text: str, number: Number) -> int:
    """A whole number above zero, such as `4`, `4.0`, `2k` or `2 nodes`."""
    found = re.fullmatch(rf"({_NUMBER})\s*([kKM](?![a-zA-Z]))?\s*[a-zA-Z /]*", _tidy(text))
    # No count has a fraction, so 1,024 and 1.024 are both a thousand and more. 2.000 is left to the file's mark.
    if found and re.fullmatch(r"[1-9]\d{0,2}[.,](?!000)\d{3}", found[1]) and not found[2]:
        return int(re.sub("[.,]", "", found[1]))
    value = number(found[1]) * MULTIPLES.get((found[2] or "").lower(), 1) if found else 0
    if not 1 <= value < 1e12 or abs(value - round(value)) > 1e-6:
        raise ValueError(f"'{text[:40]}' is not a whole number above zero.")
    return round(value)


def parse_workers(text: str, number: Number) -> Workers:
    """`4`, `4 GPUs`, `single GPU`, `4x V100`, `V100 x4`, `2x8`, `16 (2 nodes)`, `2 nodes x 8 GPUs`."""
    typed = _tidy(text).replace("\u00d7", "x")
    if re.fullmatch(_NUMBER, typed):
        return Workers(parse_count(typed, number))
    typed = re.sub(rf"(?i)\b({'|'.join(_COUNT_WORDS)})\b", lambda word: str(_COUNT_WORDS.get(word[0].lower())), typed)
    if grid := re.fullmatch(rf"(?i)(\d+) ?(?:{NODE})? ?[x*] ?(\d+) ?(?:{WORKER})?", typed):
        nodes, each = parse_count(grid[1], number), parse_count(grid[2], number)
        return Workers(nodes * each, nodes if has(NODE, words_of(re.sub(r"\d", " ", typed))) else None)
    spread = re.search(rf"(?i)(?:\b(?:on|in|over|across) )?\b(\d+)[ -]?(?:{NODE})\b", typed)
    on_nodes = parse_count(spread[1], number) if spread else None
    typed = typed.replace(spread[0], " ") if spread else typed
    for pattern in (
        rf"(?<![\w.])(\d+)[ _-]?(?:x ?)?(?:{WORKER})\b",
        rf"\b(?:{WORKER}) ?[=:_] ?(\d+)\b",
        r"^(\d+)(?: ?x ?(?=\w)|x?(?=[ (,]|$))",
        r"(?:\b|(?<=\d))x ?(\d+)$",
    ):
        if found := re.search(pattern, typed.strip(), re.IGNORECASE):
            count, rest = parse_count(found[1], number), typed.strip().replace(found[0], " ", 1)
            if on_nodes and (each_node := re.search(rf"(?i)\beach\b|(?:per |/)(?:{NODE})", rest)):
                count, rest = count * on_nodes, rest.replace(each_node[0], " ")
            rest = re.sub(rf"(?i)\b(?:{WORKER})\b", " ", rest)
            return Workers(count, on_nodes, " ".join(rest.split()).strip(" ,;:()-*"))
    raise ValueError(f"'{text[:40]}' is not a count of workers. Write it like 4 or 4 GPUs.")
