"""Reads running text as a table: a row for each line that holds a timing, and a column for each kind of timing.

A long log has few forms of line. So the digits are masked, and each form is parsed once for where its figures stand.
"""

import re
from collections import Counter
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd

from orchestrator.importing import cells, naming
from orchestrator.importing.grouping import groups
from orchestrator.importing.roles import TimingsColumn, is_side_figure, recognise
from orchestrator.importing.units import STEP, TIME_UNIT, WORKER, has, unit_of, words_of
from orchestrator.spreadsheet import Sheet

_LONGEST_LINE, _MOST_KINDS, _MOST_ROWS, _ROWS_OF_A_RUN = 2000, 20, 2000, 100
_MASK = bytes.maketrans(b"0123456789", b"1" * 10)
_FIGURE = re.compile(
    r"(?<![\w.#-])(?:(?P<clock>1+(?::11){1,2}(?:\.1+)?|(?:1+ ?(?:h|hr|m|min) ?)+1+(?:\.1+)? ?(?:m|min|s|sec)\b)"
    # The unit is only looked at, because its words may be the next figure's label, as they are before a colon.
    r"|1+(?:[.,]1+)*(?:e[-+]1+|k\b)?"
    r"(?=(?P<unit>(?:\s*[A-Za-z\u00b5]+|(?=/s))(?:(?: ?/ ?|\sper\s)[A-Za-z]+)*+(?![A-Za-z]|\s*[:=]))?))"
)
_MAY_TIME = re.compile(
    rf"/ ?[smhibe]|per|sec|1\s?(?:{TIME_UNIT})\b|1:1|[fistwq]ps|speed|put|node|time|took|laps|lat|dur|wall|{WORKER}"
)
_LABEL = re.compile(r"[A-Za-z_/()'\"\s]*$")
_NOT_TRAINING = re.compile(r"(?i)[^a-z]*(eval|val(id|\b)|test|sanity|predict|download|loading|map\b|filter)")

Figures = dict[str, slice]
"""Where a line's timings stand, by what a column of each would be called. One of evaluation has the name ''."""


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
    table = pd.DataFrame(sheet.rows, columns=sheet.header)
    names = sheet.header[3:]
    run = groups(table.iloc[:, 1:3], table[names] == "")
    stretch = np.ceil(run.groupby(run).cumcount() / run.groupby(run).transform("size") * _ROWS_OF_A_RUN)
    block = groups(run, stretch)
    number = replace(sheet, rows=sheet.rows[:_MOST_ROWS]).number  # These are enough to show the decimal mark.

    def value(cell: str) -> float:
        return cells.parse_figure(cell, number).value if cell else np.nan

    averaged = table[~block.duplicated()].copy()
    for name in names:
        _, unit = recognise(name)
        power = -1.0 if unit and unit.is_rate else 1.0  # It is the times that add up.
        values = pd.Series(cells.parse_column(TimingsColumn(name, table[name].tolist(), "measure"), sheet, value))
        averaged[name] = [
            "" if np.isnan(mean) else f"{mean**power:.8e}" for mean in (values**power).groupby(block).mean()
        ]
    return replace(sheet, rows=averaged.to_numpy().tolist(), lines=list(map(int, averaged["line"])))


@lru_cache(maxsize=65536)
def _figures(form: str) -> Figures:
    """Find the timings of a line whose digits are masked."""
    figures: Figures = {}
    if not _MAY_TIME.search(form.lower()):
        return figures
    words = words_of(form)
    work = "step" if has(STEP, words) else "epoch" if has("epochs?|ep", words) else None
    count = naming.statement(form)
    labels_from = 0
    for match in _FIGURE.finditer(form):
        before = form[labels_from : match.start()][-80:]
        label = " ".join(re.sub("[\"']", " ", "".join(_LABEL.findall(before.rstrip(":= \t")))).split()[-4:])
        unit = "s" if match["clock"] else " ".join((match["unit"] or "").split())
        is_attached = before.rstrip().endswith((":", "="))
        after_count = count is not None and 0 < match.start() - count.span.stop < 12
        name = _column_name(label, unit, is_attached, None if match["clock"] else work, after_count)
        labels_from = max(match.end(), match.end("unit") if unit_of(unit) else 0)
        if name and (name != "value" or match.end() == len(form.rstrip())):
            is_aside = is_side_figure(label) or _NOT_TRAINING.match(form)
            figures.setdefault("" if is_aside else name, slice(*match.span()))
    return figures


@lru_cache(maxsize=4096)
def _column_name(label: str, unit: str, is_attached: bool, line_counts: str | None, after_count: bool) -> str | None:
    """Name a figure by the unit after it, or else by the label before it. Return None if it is no timing.

    `:` or `=` attaches a label. A bare time covers the work that its line counts, and a figure that follows a count of
    workers, as in `2 GPUs: 0.2 h`, needs no label.
    """
    label = re.sub(r"(?i)\b(finished|completed|done) in$", "took", label)
    unit = "samples/s" if unit in ("/s", "/sec") else unit
    # A label such as `loss` may belong to the figure before, so a unit such as `img/s` overrules it.
    if recognise(label).role == "ignore" and not re.search("/| per ", unit):
        return None
    name = label if is_attached or not unit else ""
    if unit != "M" and re.fullmatch(TIME_UNIT, unit.lower()):
        labelled = unit_of(f"time {label}")
        work: str | None = labelled.counts if labelled else None
        if not (work or unit_of(label) or after_count or (line_counts and label in ("", "dt"))):
            return None
        work = work or line_counts
        name = f"total time ({unit})" if work == "job" else f"time per {work} ({unit})" if work else f"time ({unit})"
    elif (known_unit := unit_of(unit.lower())) and known_unit.counts:
        name = unit.lower()
    if recognise(name).role == "measure":
        return name
    return "value" if after_count and is_attached and recognise(label).role in ("workers", "nodes") else None
