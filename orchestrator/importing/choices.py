"""Which column plays each part, where names alone leave a doubt."""

import re
from collections.abc import Callable
from dataclasses import replace

from orchestrator.errors import InputError
from orchestrator.importing import cells
from orchestrator.importing.roles import HELD_OUT, MEASURES, SINGLE_ROLES, Column, quoted, with_role
from orchestrator.importing.units import ITEM, STEP, TIME_UNIT, WORKER, Unit, has, unit_of, words_of
from orchestrator.results.tables import Note
from orchestrator.spreadsheet import Sheet

COUNT_IN_TEXT = re.compile(rf"(?<![\w.])\d+[ _-]?(?:x ?)?(?:{WORKER}|nodes?)(?![a-z])|(?:{WORKER})[ =_:]+\d+$", re.I)
_TIMES_A_CARD = re.compile(r"\d+ ?[x\u00d7] ?[a-z]|single", re.IGNORECASE)
_SIDE_FIGURE = rf"^min|minimum|max|maximum|best|worst|peak|first|p\d\d|{HELD_OUT}"
REPEAT_NAME = re.compile(r"(?:run|trial|rep|repeat|try|attempt|seed) ?\d+")
_BEST_WITH_BATCH = ("item", "step", "pass", "job", "epoch", None)
_BEST_WITHOUT = ("item", "pass", "job", "step", "epoch", None)


def settle(columns: list[Column], sheet: Sheet, warnings: list[str]) -> None:
    """Corrects the roles and units that the names suggested."""
    for column in columns:
        _by_content(column, sheet)
    _one_of_each(columns, warnings)
    bare = [column for column in with_role(columns, "unknown") if words_of(column.name) in ("count", "n")]
    if len(bare) == 1 and not with_role(columns, "workers", "nodes"):
        warnings.append(f"Took '{bare[0].name}' as the count of workers.")
        bare[0].role = "workers"
    # Under the title `Minutes per epoch`, a column headed `time` is that.
    if (above := unit_of(sheet.title[:200])) and above.counts:
        for column in columns:
            if (unit := column.unit) and unit.counts is None and unit.is_rate == above.is_rate and not column.stated:
                column.unit = replace(above, seconds=unit.seconds or above.seconds, per=unit.per or above.per)


def _by_content(column: Column, sheet: Sheet) -> None:
    """`GPU` may hold `4` or `V100`, and `result` may hold `1.25 it/s`."""
    sample = [cell for cell in dict.fromkeys(column.cells[:500]) if cells.outcome(cell) is None]
    if column.stated or not sample:
        return

    def most(test: Callable[[str], object]) -> bool:
        return sum(map(bool, map(test, sample))) > len(sample) / 2

    def counts_workers(cell: str) -> bool:
        try:
            return bool(cells.parse_workers(cell, sheet.number))
        except ValueError:
            return False

    def has_unit(cell: str) -> bool:
        try:
            return cells.parse_figure(cell, sheet.number).unit is not None and not re.fullmatch(r"[\d.]+[Mmd]", cell)
        except ValueError:
            return False

    role, is_numeric = column.role, most(lambda cell: cell[0].isdigit())
    if role in ("workers", "nodes") and not most(lambda cell: cell[0].isdigit() or counts_workers(cell)):
        role = "setting" if not any(map(counts_workers, sample)) else role
    elif role == "repeat" and not most(
        lambda cell: re.fullmatch(r"\D{0,8}\d+(\.0)?", cell) and not COUNT_IN_TEXT.search(cell)
    ):
        role = "unknown"
    elif role == "scaling" and not all(words_of(cell).split(" ")[0] in ("weak", "strong") for cell in sample):
        role = "ignore" if is_numeric else "setting"
    elif (role == "status" and is_numeric) or (role in ("steps", "epochs") and most(has_unit)):
        role = "unknown"
    if role in ("unknown", "setting") and not COUNT_IN_TEXT.search(column.name):
        if most(lambda cell: COUNT_IN_TEXT.search(cell) or _TIMES_A_CARD.match(cell)) and most(counts_workers):
            role = "workers?"
        elif role == "unknown" and most(has_unit):  # `epoch` over `25 min` is the time of one.
            named = unit_of(f"time {column.name}")
            role, column.unit = "measure", named if named and named.counts else None
        elif role == "unknown" and REPEAT_NAME.fullmatch(words_of(column.name)) and is_numeric:
            role, column.unit = "measure", unit_of(sheet.title)
    column.role = role


def _one_of_each(columns: list[Column], warnings: list[str]) -> None:
    """Of two columns that claim a role, such as `gpus` and a loader's `num_workers`, one keeps it."""
    counted = with_role(columns, "workers", "nodes")
    for column in with_role(columns, "workers?"):
        column.role = "setting" if counted else "workers"

    def merit(column: Column) -> tuple[bool, bool, bool]:
        named = has(r"\w*gpus?|world\w*", words_of(column.name))
        return column.stated, all(cell[:1].isdigit() for cell in column.cells), bool(named)

    for role in (*SINGLE_ROLES, "unit", "scaling"):
        if len(others := with_role(columns, role)) < 2:
            continue
        others.remove(best := max(others, key=merit))
        if differing := [column.name for column in others if column.cells != best.cells]:
            warnings.append(
                f"Took '{best.name}' as {role}, not {quoted(differing)}. --column NAME={role} changes that."
            )
        for other in others:
            other.role = "ignore" if other.cells == best.cells else "unknown"


def best_measures(columns: list[Column], sheet: Sheet, warnings: list[str]) -> list[Column]:
    """The columns that say the most about throughput."""
    found = with_role(columns, "measure")
    if not found:
        return _unnamed_measures(columns, sheet, warnings)

    def rank(column: Column) -> tuple[bool, bool, int, bool]:
        unit = column.unit or Unit(False)
        order = _BEST_WITH_BATCH if with_role(columns, "batch-per-worker", "global-batch") else _BEST_WITHOUT
        counts = unit.counts or ("item" if unit.is_rate else None)
        return not column.stated, is_aside(column.name) and not column.stated, order.index(counts), unit.per is not None

    best = min(map(rank, found))
    chosen = [column for column in found if rank(column) == best]
    # Columns that differ only in their unit, or in mean and median, are one measurement.
    topics = {_topic(column.name): column for column in reversed(chosen)}
    chosen = [column for column in chosen if column.stated or topics[_topic(column.name)] is column]
    unused = [column.name for column in with_role(columns, "measure", "speed-up") if column not in chosen]
    if unused:
        warnings.append(Note(f"Used {quoted([column.name for column in chosen])}, and not {quoted(unused)}."))
    return chosen


def is_aside(name: str) -> bool:
    """A figure of evaluation, or an extreme."""
    return bool(has(_SIDE_FIGURE, words_of(name)))


def _topic(name: str) -> str:
    common = rf"per|time|throughput|speed|mean|avg|average|median|total|{TIME_UNIT}|{ITEM}|{STEP}"
    return " ".join(re.sub(rf"\b(?:{common})\b", "", words_of(name)).split())


def _unnamed_measures(columns: list[Column], sheet: Sheet, warnings: list[str]) -> list[Column]:
    unknown = with_role(columns, "unknown")
    numeric = [column for column in unknown if all(cell[:1].isdigit() or cells.outcome(cell) for cell in column.cells)]
    if numeric and (with_role(columns, "unit") or unit_of(sheet.title)):
        return [replace(column, role="measure", unit=unit_of(sheet.title)) for column in numeric]
    speedups = with_role(columns, "speed-up")
    if speedups and not numeric:
        warnings.append(f"The table has no times or rates, so '{speedups[0].name}' is taken at its word.")
        return [replace(c, role="measure", unit=Unit(True, 1.0, "item", noun="baselines")) for c in speedups]
    example = numeric[0].name if numeric else "NAME"
    raise InputError(
        f"{sheet.name}: no column is known to hold a time or a rate, among {quoted(sheet.header)}. "
        f"Say which with --column '{example}=ROLE', where ROLE is one of {', '.join(MEASURES)}."
    )
