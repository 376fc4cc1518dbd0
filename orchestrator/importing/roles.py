"""Decides what each column holds, from its name or from `--column NAME=ROLE`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.importing.units import ITEM, NODE, STEP, WORKER, Unit, has, unit_of, words_of
from orchestrator.results import schema
from orchestrator.spreadsheet import Sheet

MEASURES = {
    "throughput": Unit(is_rate=True, counts="item"),
    "throughput-per-worker": Unit(is_rate=True, counts="item", per="worker"),
    "steps-per-s": Unit(is_rate=True, counts="step"),
    "step-time": Unit(is_rate=False, counts="step"),
    "epoch-time": Unit(is_rate=False, counts="epoch"),
    "total-time": Unit(is_rate=False, counts="job"),
}
"""The roles that a user can give a column of timings, each with the unit that it stands for."""
SINGLE_ROLES = (
    *("workers", "nodes", "workers-per-node", "batch-per-worker", "global-batch", "batch", "grad-accumulation"),
    *("model-size", "steps", "epochs", "samples", "status"),
)
"""The roles that only one column of a table can have."""
ROLES = (*SINGLE_ROLES, "repeat", "setting", "ignore")

IN_TURN = r"epoch|step|iter|iteration|line"
"""Matches the names of columns that number successive parts of one run, and not separate repeats."""
REPEAT_NAME = re.compile(r"(?:run|trial|rep|repeat|try|attempt|seed) ?\d+")
"""Matches the name of a column that holds one repeat's timings, such as `run 2`."""

_HELD_OUT = r"eval\w*|val|valid\w*|test|inference"
_SIDE_FIGURE = rf"^min|minimum|max|maximum|best|worst|peak|first|p\d\d|{_HELD_OUT}"
# Words that may stand around the name of a count, as in `total number of GPUs used`.
_COUNT = r"(?:(?:n|nr|no|nb|num|number|total|count|of|amount|used|in use|qty|the|s) ?)*"
_BATCH = r"(?:mini|micro|global|local)?batch(?: ?size)?|bs|bsz|mbs|gbs"
# Figures that are worked out from the timings, or that measure something else.
_DERIVED = (
    r"speed ?ups?|efficiency|eff|ratio|ideal|expected|theoretical|linear|relative|normali[sz]ed|factor|gain|percent|vs"
    r"|scalability|improvement|slowdown|overhead|std|stdev|stddev|sd|sem|stderr|variance|deviation|ci|err|error"
    r"|mem|memory|vram|ram|util|utili[sz]ation|usage|acc|accuracy|top ?[15]|loss|ppl|perplexity|bleu|f1|auc|wer"
    r"|mse|mae|rmse|cost|price|usd|power|watts?|energy|temp|temperature|[mh]fu|[tgp]?flops?|[gmk]i?b per s|bandwidth"
    rf"|(?:{WORKER}|{NODE}|core) (?:hours?|hrs?|h|days?|minutes?|seconds?)|peak.* [gm]i?b"
)
# Remarks and bookkeeping.
_NOTES = (
    r"notes?|comments?|remarks?|observations?|source|url|link|ref|reference|author|date|timestamp|datetime|created"
    r"|updated|started|finished|id|uuid|index|unnamed|log|hostname|(?:start|end|finish) time"
)
# The time of one of these is only part of a step.
_PARTS = (
    r"data|load|loading|loader|dataloader|io|wait|forward|fwd|backward|bwd|comm|comms|communication|all ?reduce|sync"
    r"|optimizer|compute|setup|set up|start ?up|init|warm ?up|compile|compilation|queue|checkpoint|cpu|user|sys|eta"
)
# What people vary between curves.
_SETTINGS = (
    r"model|network|net|arch|architecture|workload|task|benchmark|dataset|data|framework|library|backend|strategy"
    r"|method|precision|dtype|amp|hardware|accelerator|gpu|device|card|cluster|system|os|optimi[sz]er|version|seq"
    r"|section|sequence|context|resolution|layers|depth|width|hidden|stage|tp|pp|parallel|parallelism"
)
# A name that matches one of these patterns whole has its role. The first match wins.
_NAMED = (
    ("grad-accumulation", r".*\b(accum\w*|gas|grad acc)\b.*"),
    ("workers-per-node", rf"{_COUNT}(?:{WORKER}) per (?:{NODE})"),
    ("workers", rf"{_COUNT}(?:{WORKER}) ?{_COUNT}|(?:{NODE}) x (?:{WORKER})"),
    ("workers", r"world ?size|(?:dp|data parallel)(?: size| degree)?|np"),
    ("nodes", rf"{_COUNT}(?:{NODE}) ?{_COUNT}"),
    ("repeat", rf"(?:repeat|rep|repetition|run|trial|round|attempt|seed|{IN_TURN})(?: (?:no|n|number))?"),
    ("steps", rf"{_COUNT}(?:max |train |training )?(?:steps|iters|iterations|batches|updates)(?: per ep\w*)?"),
    ("epochs", rf"{_COUNT}(?:max |train |full )?(?:epochs|passes)"),
    ("samples", rf"{_COUNT}(?:train |training )?(?:{ITEM})(?: processed| seen| per ep\w*)?|data ?set size"),
    ("model-size", rf"model ?size|{_COUNT}(?:params|parameters)(?: [mbk]| millions?| billions?)?"),
    ("status", r"status|state|outcome"),
    ("unit", r"units?"),
    ("scaling", r"scaling(?: type| mode)?"),
)
_RATES = {"samples_per_s", "tokens_per_s", "step_time_s", "samples_per_step"}
# Columns of a sweep's own trials that are neither a timing nor a setting.
_OWN_OUTPUTS = (
    {column.name for column in schema.MEASUREMENTS}
    - schema.OBSERVED
    - _RATES
    - {"transport", "placement", "mesh", "traffic"}
)


_LONGEST_NAME = 80
_MOST_QUOTED = 12


class Recognised(NamedTuple):
    """The role and unit that a column's name suggests. Only a `measure` has a unit."""

    role: str
    unit: Unit | None = None


@dataclass(eq=False)
class TimingsColumn:
    """One column of a table of timings: its cells, and the role and unit that it is taken to have."""

    name: str
    cells: list[str]
    role: str
    """One of `ROLES`, or `measure` (a time or a rate), `unit`, `scaling`, `speed-up` or `unknown`."""
    unit: Unit | None = None
    stated: bool = False
    """Whether the user gave the role."""
    units: tuple[Unit | None, ...] = ()
    """The unit of each cell's own heading, where several columns were stacked into this one."""

    @property
    def setting_name(self) -> str:
        if self.role == "model-size":
            return "model_size"
        return words_of(self.name).replace(" ", "_")


def recognise(name: str) -> Recognised:
    """Return the role that a column's name suggests. The surest signs are tried first."""
    words = words_of(name)
    for role, pattern in _NAMED:
        if re.fullmatch(pattern, words[:_LONGEST_NAME]):
            return Recognised(role)
    if words.replace(" ", "_") in _OWN_OUTPUTS:
        return Recognised("ignore")
    if has("speed ?ups?", words) and not has("ideal|expected|linear|theoretical|percent|per", words):
        return Recognised("speed-up")
    if _is_derived_or_remark(words):
        names_a_setting = has("(?:model|gpu|device) id|data source", words)
        return Recognised("setting" if names_a_setting else "ignore")

    unit = unit_of(name)
    if unit is None:
        return Recognised(_role_without_unit(words))
    if _times_part_of_step(words, unit):
        return Recognised("ignore")
    return Recognised("measure", unit)


def _is_derived_or_remark(words: str) -> bool:
    without_goal = re.sub(r"\bto (\w+ ){0,3}accuracy", "", words)  # `time to 75% accuracy` is a time.
    return bool(has(_DERIVED, without_goal) or has(_NOTES, words))


def _times_part_of_step(words: str, unit: Unit) -> bool:
    if unit.is_rate or unit.counts == "pass":
        return False
    return bool(has(_PARTS, re.sub(r"(real|synthetic) data", "", words)))


def _role_without_unit(words: str) -> str:
    if has(rf"{_BATCH}|(?:{ITEM}) per (?:{STEP}|{WORKER})", words):
        return _batch_role(words)
    # Such as `v100 gpus`, `gpus a100` or `gpu count total`.
    if re.fullmatch(rf"[a-z]+\d\w* (?:gpus|cards)|(?:gpus|cards) \D.*|(?:{WORKER}) count .*", words):
        return "workers"
    counts_workers = has(rf"(?:n|num|number|no)(?: of)?(?: \w+)? (?:{WORKER})", words)
    if counts_workers and not has("data|loader|dataloader|per", words):
        return "workers"
    if has(_SETTINGS, words):
        return "setting"
    return "unknown"


def _batch_role(words: str) -> str:
    if has(_HELD_OUT, words):
        return "ignore"
    if has(rf"{WORKER}|local|micro\w*|mbs|localbatch\w*", words) and not has("all|across", words):
        return "batch-per-worker"
    if has(rf"global\w*|total|effective|overall|gbs|all|across|per (?:{STEP})", words):
        return "global-batch"
    return "batch"


def is_side_figure(name: str) -> bool:
    """Return whether the name is that of an extreme, or of a figure of evaluation rather than training."""
    return bool(has(_SIDE_FIGURE, words_of(name)))


def header_score(cells: list[str]) -> int:
    """Score a row as a possible header: count the distinct roles, such as workers or batch, that its cells name.

    Settings, ignored columns and unknown names do not count.
    """
    names = [cell for cell in cells if 0 < len(cell) < _LONGEST_NAME and not re.match(r"\W?\d", cell)]
    roles = {recognise(name).role for name in names}
    return len(roles - {"unknown", "ignore", "setting"})


def assign(sheet: Sheet, stated: Mapping[str, str]) -> list[TimingsColumn]:
    """Return the sheet's columns, each with the role that the user `stated` for it, or else that of its name."""
    columns = []
    for name, cells in zip(sheet.header, sheet.columns, strict=True):
        role, unit = recognise(name)
        columns.append(TimingsColumn(name, cells, role, unit))

    for name, role in stated.items():
        named = [column for column in columns if column.name == name]
        named = named or [column for column in columns if words_of(column.name) == words_of(name)]
        if not named:
            raise InputError(f"--column {name}={role}: {sheet.name} has no such column. It has {quoted(sheet.header)}.")
        for column in named:
            column.role, column.unit = _as_stated(column, role)
            column.stated = True
    return columns


def _as_stated(column: TimingsColumn, stated_role: str) -> Recognised:
    """Return the role and unit that the ROLE of `--column NAME=ROLE` stands for, or raise InputError.

    Where ROLE gives no unit of time or no noun, that in the column's heading is kept.
    """
    spelt = words_of(stated_role).replace(" ", "-")
    if spelt in ROLES:
        return Recognised(spelt)
    # Any name that a header could have will do as a role, which is also the way to give a unit: `ms/step`.
    role, unit = Recognised("measure", MEASURES[spelt]) if spelt in MEASURES else recognise(stated_role)
    if role == "unknown":
        choices = ", ".join([*MEASURES, *ROLES])
        raise InputError(f"--column {column.name}={stated_role}: unknown role. Use one of {choices}.")
    if unit and column.unit and unit.is_rate == column.unit.is_rate:
        unit = replace(unit, seconds=unit.seconds or column.unit.seconds, noun=unit.noun or column.unit.noun)
    return Recognised(role, unit)


def with_role(columns: list[TimingsColumn], *roles: str) -> list[TimingsColumn]:
    return [column for column in columns if column.role in roles]


def names_of(columns: list[TimingsColumn]) -> tuple[str, ...]:
    return tuple(column.name for column in columns)


def quoted(names: Sequence[str]) -> str:
    """List names for a message, in quotes. A long list and long names are cut short."""
    shown = ", ".join(f"'{name[:60]}'" for name in names[:_MOST_QUOTED])
    if len(names) > _MOST_QUOTED:
        return f"{shown} and {len(names) - _MOST_QUOTED} more"
    return shown
