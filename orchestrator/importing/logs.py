"""Picks timings out of running text: a training log, or lines with no header."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.importing.roles import is_side_figure, recognise
from orchestrator.importing.units import COUNT_IN_TEXT, STEP, TIME_UNIT, has, unit_of, words_of
from orchestrator.spreadsheet import Sheet

_LONGEST_LINE = 2000
_LABEL_WORDS = 4
_FIGURE = re.compile(
    r"(?P<label>[A-Za-z_][A-Za-z_/()' \"]*)?"
    r"(?P<gap>[:= ]*)"
    r"(?<![\w.#-])(?P<number>\d+(?:[.,]\d+)*)"
    # The unit is only looked at, because its words may also be the next figure's label.
    r"(?=(?P<unit> ?[A-Za-z\u00b5]+(?:(?: ?/ ?| per )[A-Za-z]+)*)?)"
)
_BEST_WORK = ("item", "step", "pass", "job", "epoch", None)


class LoggedTiming(NamedTuple):
    """A time or a rate that was found on one line of a log."""

    line: int
    name: str
    """What a column of such figures would be called, such as `img/sec`."""
    figure: str
    workers: str | None
    """The count of workers that the log last named, as it was typed."""


def timings(text: str) -> list[LoggedTiming]:
    """Find the times and rates in a log, and return those under the one name that best gives throughput, in order.

    A rate of samples is preferred to a step's time, and that to a whole job's or an epoch's.
    """
    logged = []
    workers = None
    for number, typed_line in enumerate(text.split("\n"), 1):
        line = " ".join(typed_line[:_LONGEST_LINE].split())
        figures = dict(_named_figures(line))
        workers = _workers_named(line, has_figures=bool(figures)) or workers
        for name, figure in figures.items():
            logged.append(LoggedTiming(number, name, figure, workers))
    if not logged:
        return []

    frequency = Counter(timing.name for timing in logged)
    # Between kinds that count the same work, one with a unit such as `img/s` wins, and then the commoner.
    best = min(frequency, key=lambda name: (_rank(name), "/" not in name, -frequency[name]))
    return [timing for timing in logged if timing.name == best]


def as_sheet(logged: list[LoggedTiming], name: str) -> Sheet:
    """Return timings of one kind as a table. It has a column `gpus` if the log names any count."""
    header = [logged[0].name, "line"]
    if any(timing.workers for timing in logged):
        header.append("gpus")
    rows = []
    for timing in logged:
        cells = [timing.figure, str(timing.line), timing.workers or ""]
        rows.append(cells[: len(header)])
    return Sheet(name, header, rows, [timing.line for timing in logged], prose=True)


def _workers_named(line: str, has_figures: bool) -> str | None:
    """Return the count of workers that a line names, if it names exactly one."""
    counts = re.findall(r"(?i)world[ _]?size\W{1,3}(\d+)", line)
    for match in COUNT_IN_TEXT.finditer(line.rstrip(": ")):
        count = match[0]
        # `rank 1` is a name, and so is `gpu 0` beside a figure. There, a count of workers has its number first.
        may_be_a_name = has_figures or has("rank", words_of(count))
        if count[0].isdigit() or not may_be_a_name:
            counts.append(count)
    if len(counts) == 1 and re.search("[1-9]", counts[0]):
        return counts[0]
    return None


def _rank(name: str) -> int:
    unit = unit_of(name)
    return _BEST_WORK.index(unit.likely_counts if unit else None)


def _named_figures(line: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the number of each time or rate on a line."""
    for match in _FIGURE.finditer(line):
        before, gap, number, after = match.groups("")
        words_before = re.sub("[\"']", " ", before).split()
        label = " ".join(words_before[-_LABEL_WORDS:])
        unit = after.strip()
        if is_side_figure(label):
            continue
        # A label such as `loss` may belong to the figure before, so a unit such as `img/s` overrules it.
        if recognise(label).role == "ignore" and not re.search("/| per ", unit):
            continue
        name = _column_name(label, unit.lower(), line, label_is_attached=bool(gap.strip()))
        if name and recognise(name).role == "measure":
            yield name, number


def _column_name(label: str, unit: str, line: str, label_is_attached: bool) -> str | None:
    """Name a figure by the unit after it, or else by the label before it. `:` or `=` attaches a label."""
    if re.fullmatch(TIME_UNIT, unit):
        work = _work_timed(label, line)
        if work == "job":
            return f"total time ({unit})"
        return f"time per {work} ({unit})" if work else None
    known_unit = unit_of(unit)
    if known_unit and known_unit.counts:
        return unit
    if label_is_attached or not unit:
        return label
    return None


def _work_timed(label: str, line: str) -> str | None:
    """Return the work that a time covers: what its label says or, for a bare time, what the line counts."""
    labelled = unit_of(f"time {label}")
    if labelled and labelled.counts:
        return labelled.counts
    if not unit_of(label) and label not in ("", "dt"):
        return None
    words = words_of(line)
    if has(STEP, words):
        return "step"
    if has("epochs?", words):
        return "epoch"
    return None
