"""Timings in running text: a training log, or lines with no header."""

import re
from collections import Counter
from collections.abc import Iterator

from orchestrator.importing.choices import COUNT_IN_TEXT, is_aside
from orchestrator.importing.roles import recognise
from orchestrator.importing.units import STEP, TIME_UNIT, has, unit_of, words_of

Row = dict[str, str]

_LONGEST_LINE = 2000
_NUMBER = r"(?<![\w.#-])(\d+(?:[.,]\d+)*)"
_FIGURE = re.compile(
    rf"([A-Za-z_][A-Za-z_/()' \"]*)?([:= ]*){_NUMBER}(?=( ?[A-Za-z\u00b5]+(?:(?: ?/ ?| per )[A-Za-z]+)*)?)"
)
_BEST = ("item", "step", "pass", "job", "epoch")


def timings(text: str) -> dict[int, Row]:
    """By line: the one figure that says most of throughput, and the count of workers that was last named."""
    found, workers = [], None
    for number, line in enumerate(text.split("\n"), 1):
        figures = dict(_figures(line := " ".join(line[:_LONGEST_LINE].split())))
        counts = [each[0] for each in COUNT_IN_TEXT.finditer(line.rstrip(": "))]
        # Beside a figure, `gpu 0` or `rank 1` is a name. A count of workers has its number first.
        counts = [each for each in counts if each[0].isdigit() or not (figures or has("rank", words_of(each)))]
        counts += re.findall(r"(?i)world[ _]?size\W{1,3}(\d+)", line)
        workers = counts[0] if len(counts) == 1 and re.search("[1-9]", counts[0]) else workers
        found += [(number, name, figure, workers) for name, figure in figures.items()]
    if not found:
        return {}
    names = Counter(name for _, name, *_ in found)
    best = min(names, key=lambda name: (_rank(name), "/" not in name, -names[name]))
    return {
        number: {best: figure, "line": str(number)} | ({"gpus": workers} if workers else {})
        for number, name, figure, workers in found
        if name == best
    }


def _rank(name: str) -> int:
    unit = unit_of(name)
    counts = unit and (unit.counts or ("item" if unit.is_rate else None))
    return _BEST.index(counts) if counts else len(_BEST)


def _figures(line: str) -> Iterator[tuple[str, str]]:
    """Each under the name that a column of it would have."""
    for before, gap, number, after in (match.groups("") for match in _FIGURE.finditer(line)):
        label, unit = " ".join(before.replace('"', " ").replace("'", " ").split()[-4:]), after.strip()
        if is_aside(label) or (recognise(label)[0] == "ignore" and not re.search("/| per ", unit)):
            continue
        if re.fullmatch(TIME_UNIT, unit := unit.lower()):
            about, words = unit_of(f"time {label}"), words_of(line)
            per: str | None = about.counts if about else None
            if not per and (unit_of(label) or label in ("", "dt")):  # A bare time is of what the line counts.
                per = "step" if has(STEP, words) else "epoch" if has("epochs?", words) else None
            name = f"{'total time' if per == 'job' else f'time per {per}'} ({unit})" if per else ""
        else:
            name = unit if (own := unit_of(unit)) and own.counts else label * bool(gap.strip() or not unit)
        if name and recognise(name)[0] == "measure":
            yield name, number
