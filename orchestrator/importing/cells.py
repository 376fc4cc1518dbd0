"""Parses times, rates and counts as people type them. Each parser raises ValueError for what it cannot read."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from orchestrator.errors import InputError
from orchestrator.importing.roles import TimingsColumn
from orchestrator.importing.units import MULTIPLES, NODE, TIME_UNIT, WORKER, Unit, has, seconds_in, unit_of, words_of
from orchestrator.spreadsheet import Sheet
from orchestrator.spreadsheet.numbers import FOOTNOTE_MARK

NumberParser = Callable[[str], float]
"""Reads a plain number with the file's decimal mark."""
_Parsed = TypeVar("_Parsed")

_LONGEST_CELL = 120
_NUMBER = r"(?:\d+(?:[.,'\u2019_]\d+| \d{3}(?!\d))*\.?|[.,]\d+)(?:[eE][-+]?\d+)?"
_ABOUT = re.compile(r"^(?:[~\u2248\u223c+]|about|approx\.?|around|ca\.?)\s*", re.IGNORECASE)
_SPREAD = re.compile(rf"\s*(?:\u00b1|\+/?-)\s*{_NUMBER}\s*%?")
_LAST_BRACKETS = re.compile(r"\s*[(\[]([^()\[\]]*)[)\]]$")
# tqdm's `[00:12<00:30, 1.25it/s]`. The group is the rate.
_PROGRESS_BAR = re.compile(r"\[[\d:]+<[\d:?]+, *([\d.]+ ?\w+/\w+)[^\]]*\]$")
# `36:33`, `1:45:49.5` or `1-02:00:00`. The groups are days, two or three fields, a fraction, and what follows.
_CLOCK = re.compile(r"(?:(\d+)(?:-| ?d(?:ays?)?,? ?))?(\d+):([0-5]?\d)(?::([0-5]?\d))?(?:[.,](\d+))?(?![\d:])\s*(.*)")
# `11k img/s`. The groups are the number, its multiple, and what follows.
_NUMBER_AND_SUFFIX = re.compile(rf"({_NUMBER})\s*(?:(k|M|thousand|million|K)(?![a-zA-Z]))?\s*(.*)")
_DURATION_PART = re.compile(rf"({_NUMBER})\s*({TIME_UNIT})(?![a-z])\.?(?:,| and)?\s*")
_KERAS_EPOCH = re.compile(r"^\d+s[ -]+(?=\d+[mu\u03bc]?s/)")  # Keras prints the epoch, then the step: `12s 254ms/step`.
_OUTCOMES = {
    "oom": r"oom\w*|out ?of ?memory\w*",
    "timeout": r"time ?out|timed out|hangs?|hung",
    "failed": r"fail(?:s|ed|ure)?|errors?|err|crash(?:ed|es)?|dnf|diverged|killed",
    "skipped": r"^(?:|n per a|na|nan|none|null|x|tbd|todo|skip(?:ped)?|not \w+|unsupported|pending|missing)$",
}

_COUNT_WORDS = {"single": 1, "one": 1, "two": 2, "dual": 2, "three": 3, "four": 4, "quad": 4, "six": 6, "eight": 8}
_COUNT_WORD = re.compile(rf"(?i)\b({'|'.join(_COUNT_WORDS)})\b")
_GRID = re.compile(rf"(?i)(\d+) ?(?:{NODE})? ?[x*] ?(\d+) ?(?:{WORKER})?")  # `2x8`, `2 nodes x 8 GPUs`
_ON_NODES = re.compile(rf"(?i)(?:\b(?:on|in|over|across) )?\b(\d+)[ -]?(?:{NODE})\b")
_WORKER_COUNTS = (
    rf"(?<![\w.])(\d+)[ _-]?(?:x ?)?(?:{WORKER})\b",  # 4 GPUs
    rf"\b(?:{WORKER}) ?[=:_] ?(\d+)\b",  # gpus=4
    r"^(\d+)(?: ?x ?(?=\w)|x?(?=[ (,]|$))",  # 4x V100
    r"(?:\b|(?<=\d))x ?(\d+)$",  # V100 x4
)


@dataclass(frozen=True)
class CellFigure:
    """A time or a rate as one cell gives it. The unit is None if the cell has only a number."""

    value: float
    unit: Unit | None = None


@dataclass(frozen=True)
class WorkerCount:
    count: int
    nodes: int | None = None
    label: str = ""
    """What else the cell says: `V100` in `4x V100`."""


def parse_column(column: TimingsColumn, sheet: Sheet, parse: Callable[[str], _Parsed]) -> list[_Parsed]:
    """Parse every cell of a column, each distinct one once. A ValueError becomes an InputError that names the cell."""
    parsed = {}
    for cell in dict.fromkeys(column.cells):
        try:
            parsed[cell] = parse(cell)
        except ValueError as error:
            place = sheet.place(column.cells.index(cell))
            raise InputError(f"{place}, column '{column.name}': {error}") from None
    return [parsed[cell] for cell in column.cells]


def outcome(text: str) -> str | None:
    """Return the trial status that a cell such as `OOM`, `-` or a blank stands for. Any other cell gives None."""
    if text[:1].isdigit():
        return None
    words = words_of(text[:_LONGEST_CELL]) or "none"
    for status, pattern in _OUTCOMES.items():
        if has(pattern, words):
            return status
    return None


def parse_figure(text: str, number: NumberParser, heading: Unit | None = None) -> CellFigure:
    """Parse a time or a rate. The heading's unit settles `1.2M` (minutes or millions) and `1:10` (minutes or hours)."""
    try:
        return CellFigure(number(text))
    except ValueError:
        if re.fullmatch(_NUMBER, text):
            raise
    progress_bar = _PROGRESS_BAR.search(text[-_LONGEST_CELL:])
    if progress_bar:
        return parse_figure(progress_bar[1], number, heading)

    typed = _without_remarks(_tidy(text))
    clock = _CLOCK.fullmatch(typed.casefold())
    figure = _clock_time(clock, heading) if clock else _duration_or_rate(typed, number, heading)
    if figure is None:
        raise _unreadable(text)
    return figure


def _tidy(text: str) -> str:
    """Normalise a cell's characters, and drop its footnote marks and a leading `~` or `about`."""
    if len(text) > _LONGEST_CELL:
        raise _unreadable(text)
    text = unicodedata.normalize("NFKC", FOOTNOTE_MARK.sub("", text))
    return _ABOUT.sub("", text.strip("*\u2020\u2021 "))


def _unreadable(text: str) -> ValueError:
    shown = text if len(text) < 40 else f"{text[:37]}..."
    return ValueError(f"'{shown}' is not a time or a rate. Write it like 254 ms, 1:45:49, 1.25 it/s or 1480 img/s.")


def _without_remarks(typed: str) -> str:
    """Drop a spread (`+- 3`) and a remark in brackets (`(1.9x)`). A unit in brackets (`(img/s)`) stays, bare."""
    typed = _SPREAD.sub("", typed)
    brackets = _LAST_BRACKETS.search(typed)
    if not brackets:
        return typed
    before = typed[: brackets.start()]
    inside = brackets[1]
    if not inside[:1].isdigit() and (unit_of(inside) or inside.startswith(("per", "/"))):
        return f"{before} {inside}".strip()
    return before.strip()


def _duration_or_rate(typed: str, number: NumberParser, heading: Unit | None) -> CellFigure | None:
    """Parse a number that words follow: a duration, a rate, or a bare multiple such as `11k`."""
    parts = _NUMBER_AND_SUFFIX.fullmatch(typed)
    if not parts:
        return _duration(typed.casefold(), number)
    digits, multiple, suffix = parts.groups("")

    in_millions = multiple == "M" and (_is_rate(heading) or _is_rate(unit_of(suffix)))
    if not in_millions:
        duration = _duration(typed.casefold(), number)
        if duration:
            return duration

    value = number(digits) * MULTIPLES.get(multiple.lower(), 1)
    if suffix in ("", "x", "\u00d7"):
        return CellFigure(value)
    if re.fullmatch(rf"per (?:{WORKER})|each", words_of(suffix)):
        return CellFigure(value, replace(heading or Unit(is_rate=True), per="worker"))
    unit = unit_of(suffix)
    if _is_rate(unit) and not re.search(r"\d", suffix):
        return CellFigure(value, unit)
    return None


def _is_rate(unit: Unit | None) -> bool:
    return unit is not None and unit.is_rate


def _clock_time(clock: re.Match[str], heading: Unit | None) -> CellFigure | None:
    """Parse a time with colons. Two fields are minutes and seconds, unless days or a unit make them hours."""
    days, first, second, third, fraction, rest = clock.groups()
    unit_s = None
    own_unit = re.match(rf"({TIME_UNIT})\b\s*(.*)", rest)
    if own_unit:
        unit_s = seconds_in(own_unit[1])
        rest = own_unit[2]
    elif heading and not heading.is_rate:
        unit_s = heading.seconds

    last = float(f"{third or second}.{fraction or 0}")
    if third:
        seconds = int(first) * 3600 + int(second) * 60 + last
    else:
        seconds = int(first) * 60 + last
        if days or unit_s == 3600:
            seconds *= 60
    if days:
        seconds += int(days) * 86400
    return _time_of_work(seconds, rest)


def _duration(lower: str, number: NumberParser) -> CellFigure | None:
    """Parse a duration in ever smaller units, such as `254 ms`, `1hr10min`, `1h05`, `PT1H5M` or `1.58 s/it`."""
    rest = _KERAS_EPOCH.sub("", lower).removeprefix("pt")
    seconds = 0.0
    last_unit_s = None
    while part := _DURATION_PART.match(rest):
        unit_s = seconds_in(part[2])
        if last_unit_s is not None and unit_s >= last_unit_s:
            return None
        seconds += number(part[1]) * unit_s
        last_unit_s = unit_s
        rest = rest[part.end() :]
    if last_unit_s is None:
        return None
    if last_unit_s in (60, 3600) and re.fullmatch(r"[0-5]?\d", rest):  # The `05` of `1h05` is in the next unit down.
        seconds += int(rest) * last_unit_s / 60
        rest = ""
    return _time_of_work(seconds, rest)


def _time_of_work(seconds: float, rest: str) -> CellFigure | None:
    """Return `seconds` as a time of the work that `rest`, the cell's remaining text, names, as in `/it`.

    Return None if `rest` has words that name no work.
    """
    unit = unit_of("seconds " + re.sub(r"^an? ", "per ", rest))
    if unit is None or unit.is_rate:
        return None
    if rest and unit.counts is None:
        return None
    return CellFigure(seconds, unit)


def parse_count(text: str, number: NumberParser) -> int:
    """Parse a whole number above zero, such as `4`, `4.0`, `2k` or `2 nodes`."""
    value = 0.0
    parts = re.fullmatch(rf"({_NUMBER})\s*([kKM](?![a-zA-Z]))?\s*[a-zA-Z /]*", _tidy(text))
    if parts:
        digits, multiple = parts.groups("")
        # No count has a fraction, so 1,024 and 1.024 are both a thousand and more. 2.000 is left to the file's mark.
        if not multiple and re.fullmatch(r"[1-9]\d{0,2}[.,](?!000)\d{3}", digits):
            return int(re.sub("[.,]", "", digits))
        value = number(digits) * MULTIPLES.get(multiple.lower(), 1)
    if not 1 <= value < 1e12 or abs(value - round(value)) > 1e-6:
        raise ValueError(f"'{text[:40]}' is not a whole number above zero.")
    return round(value)


def parse_workers(text: str, number: NumberParser) -> WorkerCount:
    """Parse a count of workers, such as `4`, `single GPU`, `4x V100`, `16 (2 nodes)` or `2 nodes x 8 GPUs`."""
    typed = _tidy(text).replace("\u00d7", "x")
    if re.fullmatch(_NUMBER, typed):
        return WorkerCount(parse_count(typed, number))
    typed = _COUNT_WORD.sub(lambda word: str(_COUNT_WORDS.get(word[0].lower())), typed)

    grid = _GRID.fullmatch(typed)
    if grid:
        groups = parse_count(grid[1], number)
        per_group = parse_count(grid[2], number)
        groups_are_nodes = has(NODE, words_of(re.sub(r"\d", " ", typed)))
        return WorkerCount(groups * per_group, groups if groups_are_nodes else None)

    nodes = None
    on_nodes = _ON_NODES.search(typed)
    if on_nodes:
        nodes = parse_count(on_nodes[1], number)
        typed = typed.replace(on_nodes[0], " ")
    workers = _count_among_words(typed.strip(), nodes, number)
    if workers is None:
        raise ValueError(f"'{text[:40]}' is not a count of workers. Write it like 4 or 4 GPUs.")
    return workers


def _count_among_words(typed: str, nodes: int | None, number: NumberParser) -> WorkerCount | None:
    """Find the count of workers in a cell whose count of nodes was taken out. The words left over are its label."""
    for pattern in _WORKER_COUNTS:
        match = re.search(pattern, typed, re.IGNORECASE)
        if match:
            break
    else:
        return None
    count = parse_count(match[1], number)
    rest = typed.replace(match[0], " ", 1)

    per_node = re.search(rf"(?i)\beach\b|(?:per |/)(?:{NODE})", rest)
    if nodes and per_node:
        count *= nodes
        rest = rest.replace(per_node[0], " ")
    rest = re.sub(rf"(?i)\b(?:{WORKER})\b", " ", rest)
    label = " ".join(rest.split()).strip(" ,;:()-*")
    return WorkerCount(count, nodes, label)
