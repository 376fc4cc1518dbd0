"""Reads running text as a table: a row for each line that holds a timing, and a column for each kind of timing.

A long log has few forms of line. So the digits are masked, and each form is parsed once for where its figures stand.
"""

import re
from collections import Counter, defaultdict
from functools import lru_cache

import numpy as np

from orchestrator.importing import cells, naming
from orchestrator.importing.roles import TimingsColumn, is_side_figure, recognise
from orchestrator.importing.units import COUNT_IN_TEXT, STEP, TIME_UNIT, has, unit_of, words_of
from orchestrator.spreadsheet import Sheet

_LONGEST_LINE, _MOST_KINDS, _MOST_ROWS, _ROWS_OF_A_RUN = 2000, 20, 2000, 100
_MASK = bytes.maketrans(b"0123456789", b"1" * 10)
_FIGURE = re.compile(
    r"(?<![\w.#-])(?:(?P<clock>1+(?::11){1,2}(?:\.1+)?|(?:1+ ?(?:h|hr|m|min) ?)+1+(?:\.1+)? ?(?:m|min|s|sec)\b)"
    # The unit is only looked at, because its words may also be the next figure's label.
    r"|1+(?:[.,]1+)*(?:e[-+]1+|k\b)?(?=(?P<unit>\s*[A-Za-z\u00b5]+(?:(?: ?/ ?|\sper\s)[A-Za-z]+)*)?))"
)
_LABEL = re.compile(r"([:=\s]*)([A-Za-z_/()'\"\s]*)")  # It is matched backwards from a figure.
_NOT_TRAINING = re.compile(r"(?i)[^a-z]*(eval|val(id|\b)|test|sanity|predict|download|loading|map\b|filter)")

Figures = dict[str, slice]
"""Where a line's timings stand, by what a column of each would be called. A line that only evaluates has the name ''."""


def read_log(text: str, place: str) -> Sheet | None:
    """Return a log's timings, with the count of workers and the label that stand above or beside each, or None."""
    run = naming.Run()
    rows = []
    masked = text.encode(errors="replace").translate(_MASK).decode()
    for number, (line, form) in enumerate(zip(text.split("\n"), masked.split("\n"), strict=True), 1):
        figures = _figures(form[:_LONGEST_LINE])
        run.read(line, form[:_LONGEST_LINE], min([span.start for span in figures.values()], default=None))
        if figures:
            timings = {name: line[span] for name, span in figures.items() if line[span].strip("0.,:")}
            rows.append((number, run.count, run.label, timings))
    frequency = Counter(name for *_, timings in rows for name in timings if name)
    names = [name for name, _ in frequency.most_common(_MOST_KINDS)]
    if not names:
        return None

    table = [[str(number), count, label, *(row.get(name, "") for name in names)] for number, count, label, row in rows]
    counts = (
        "nodes" if all(re.fullmatch(r"(?i)(\d+.?nodes?)?", count) for count in {row[1] for row in table}) else "gpus"
    )
    sheet = Sheet(place, ["line", counts, naming.LABEL, *names], table, [row[0] for row in rows], prose=True)
    return _averaged(sheet) if len(table) > _MOST_ROWS else sheet


def _averaged(sheet: Sheet) -> Sheet:
    """Replace each stretch of a run's like lines by their mean. Its first line, which may be warm-up, stays alone."""
    runs = defaultdict(list)
    for row in sheet.rows:
        runs[row[1], row[2], *map(bool, row[3:])].append(row)
    number = Sheet(sheet.name, sheet.header, sheet.rows[:_MOST_ROWS], []).number

    def value(cell: str) -> float:
        return cells.parse_figure(cell, number).value

    averaged = []
    for rows in runs.values():
        starts = np.unique([0, *np.linspace(1, len(rows), _ROWS_OF_A_RUN, endpoint=False, dtype=int) % len(rows)])
        means = [rows[start].copy() for start in starts]
        of_run = Sheet(sheet.name, sheet.header, rows, [int(row[0]) for row in rows])
        for index, name in enumerate(sheet.header[3:], 3):
            if rows[0][index]:
                _, unit = recognise(name)
                power = -1.0 if unit and unit.is_rate else 1.0  # It is the times that add up.
                values = np.array(
                    cells.parse_column(TimingsColumn(name, [row[index] for row in rows], ""), of_run, value)
                )
                for mean, stretch in zip(means, np.split(values**power, starts[1:]), strict=True):
                    mean[index] = f"{stretch.mean() ** power:.8e}"
        averaged += means
    averaged.sort(key=lambda row: int(row[0]))
    return Sheet(sheet.name, sheet.header, averaged, [int(row[0]) for row in averaged], prose=True)


@lru_cache(maxsize=65536)
def _figures(form: str) -> Figures:
    """Find the timings of a line whose digits are masked."""
    figures: Figures = {}
    work = "step" if has(STEP, words_of(form)) else "epoch" if has("epochs?|ep", words_of(form)) else None
    count = COUNT_IN_TEXT.search(form)
    for match in _FIGURE.finditer(form):
        gap, before = _LABEL.match(form[max(0, match.start() - 80) : match.start()][::-1]).groups()  # type: ignore[union-attr]
        label = " ".join(re.sub("[\"']", " ", before[::-1]).split()[-4:])
        unit = "s" if match["clock"] else " ".join((match["unit"] or "").split())
        after_count = count is not None and count.end() < match.start() and not label.endswith("size")
        name = _column_name(label, unit, bool(gap.strip()), None if match["clock"] else work, after_count)
        is_aside = is_side_figure(label) or _NOT_TRAINING.match(form) if name else False
        if name and (name != "value" or match.end() == len(form.rstrip())):
            figures.setdefault("" if is_aside else name, slice(*match.span()))
    return figures


@lru_cache(maxsize=4096)
def _column_name(label: str, unit: str, is_attached: bool, line_counts: str | None, after_count: bool) -> str | None:
    """Name a figure by the unit after it, or else by the label before it. Return None if it is no timing.

    `:` or `=` attaches a label. A bare time covers the work that its line counts, and a figure that follows a count of
    workers, as in `2 GPUs: 0.2 h`, needs no label.
    """
    # A label such as `loss` may belong to the figure before, so a unit such as `img/s` overrules it.
    if recognise(label).role == "ignore" and not re.search("/| per ", unit):
        return None
    name = label if is_attached or not unit else ""
    known_unit = unit_of(unit.lower())
    if unit != "M" and re.fullmatch(TIME_UNIT, unit.lower()):
        labelled = unit_of(f"time {label}")
        is_time = bool(unit_of(label)) or after_count
        work = labelled.counts if labelled else None
        work = work or (line_counts if is_time or label in ("", "dt") else None)
        covering = "total time" if work == "job" else f"time per {work}" if work else "time"
        name = f"{covering} ({unit.lower()})" if work or is_time else ""
    elif known_unit and known_unit.counts:
        name = unit.lower()
    if recognise(name).role == "measure":
        return name
    return "value" if after_count and is_attached and recognise(label).role in ("workers", "nodes") else None
