"""What each column holds, from its name or from `--column NAME=ROLE`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from orchestrator.errors import InputError
from orchestrator.importing.units import ITEM, NODE, STEP, WORKER, Unit, has, unit_of, words_of
from orchestrator.results import schema
from orchestrator.spreadsheet import Sheet

MEASURES = {
    "throughput": Unit(True, counts="item"),
    "throughput-per-worker": Unit(True, counts="item", per="worker"),
    "steps-per-s": Unit(True, counts="step"),
    "step-time": Unit(False, counts="step"),
    "epoch-time": Unit(False, counts="epoch"),
    "total-time": Unit(False, counts="job"),
}
SINGLE_ROLES = (
    *("workers", "nodes", "workers-per-node", "batch-per-worker", "global-batch", "batch", "grad-accumulation"),
    *("model-size", "steps", "epochs", "samples", "status"),
)
ROLES = (*SINGLE_ROLES, "repeat", "setting", "ignore")

IN_TURN = r"epoch|step|iter|iteration|line"
"""Rows that are numbered so are parts of one run, one after another."""
HELD_OUT = r"eval\w*|val|valid\w*|test|inference"
_COUNT = r"(?:(?:n|nr|no|nb|num|number|total|count|of|amount|used|in use|qty|the|s) ?)*"
_BATCH = r"(?:mini|micro|global|local)?batch(?: ?size)?|bs|bsz|mbs|gbs"
_DERIVED = (
    r"speed ?ups?|efficiency|eff|ratio|ideal|expected|theoretical|linear|relative|normali[sz]ed|factor|gain|percent|vs"
    r"|scalability|improvement|slowdown|overhead|std|stdev|stddev|sd|sem|stderr|variance|deviation|ci|err|error"
    r"|mem|memory|vram|ram|util|utili[sz]ation|usage|acc|accuracy|top ?[15]|loss|ppl|perplexity|bleu|f1|auc|wer"
    r"|mse|mae|rmse|cost|price|usd|power|watts?|energy|temp|temperature|[mh]fu|[tgp]?flops?|[gmk]i?b per s|bandwidth"
    rf"|(?:{WORKER}|{NODE}|core) (?:hours?|hrs?|h|days?|minutes?|seconds?)"
)
_NOTES = (
    r"notes?|comments?|remarks?|observations?|source|url|link|ref|reference|author|date|timestamp|datetime|created"
    r"|updated|started|finished|id|uuid|index|unnamed|log|hostname|(?:start|end|finish) time"
)
_PARTS = (
    r"data|load|loading|loader|dataloader|io|wait|forward|fwd|backward|bwd|comm|comms|communication|all ?reduce|sync"
    r"|optimizer|compute|setup|set up|start ?up|init|warm ?up|compile|compilation|queue|checkpoint|cpu|user|sys|eta"
)
_SETTINGS = (
    r"model|network|net|arch|architecture|workload|task|benchmark|dataset|data|framework|library|backend|strategy"
    r"|method|precision|dtype|amp|hardware|accelerator|gpu|device|card|cluster|system|os|optimi[sz]er|version|seq"
    r"|section|sequence|context|resolution|layers|depth|width|hidden|stage|tp|pp|parallel|parallelism"
)
_NAMED = (
    ("grad-accumulation", r".*\b(accum\w*|gas|grad acc)\b.*"),
    ("workers-per-node", rf"{_COUNT}(?:{WORKER}) per (?:{NODE})"),
    ("workers", rf"{_COUNT}(?:{WORKER}) ?{_COUNT}|(?:{NODE}) x (?:{WORKER})"),
    ("workers", r"world ?size|(?:dp|data parallel)(?: size| degree)?|np"),
    ("nodes", rf"{_COUNT}(?:{NODE}) ?{_COUNT}"),
    ("repeat", rf"(?:repeat|rep|repetition|run|trial|round|attempt|seed|{IN_TURN})(?: (?:no|n|number))?"),
    ("steps", rf"{_COUNT}(?:max |train |training )?(?:steps|iters|iterations|batches|updates)(?: per epoch)?"),
    ("epochs", rf"{_COUNT}(?:max |train |full )?(?:epochs|passes)"),
    ("samples", rf"{_COUNT}(?:train |training )?(?:{ITEM})(?: processed| seen| per epoch)?|data ?set size"),
    ("model-size", rf"model ?size|{_COUNT}(?:params|parameters)(?: [mbk]| millions?| billions?)?"),
    ("status", r"status|state|outcome"),
    ("unit", r"units?"),
    ("scaling", r"scaling(?: type| mode)?"),
)
_RATES = {"samples_per_s", "tokens_per_s", "step_time_s", "samples_per_step"}
_OWN_OUTPUTS = (
    {column.name for column in schema.MEASUREMENTS}
    - schema.OBSERVED
    - _RATES
    - {"transport", "placement", "mesh", "traffic"}
)


@dataclass(eq=False)
class Column:
    name: str
    cells: list[str]
    role: str
    """One of `ROLES`, or `measure`, `unit`, `scaling`, `speed-up` or `unknown`."""
    unit: Unit | None = None
    stated: bool = False
    """The user gave the role."""
    units: tuple[Unit | None, ...] = ()
    """Each cell's own heading's unit, where several columns were stacked into this one."""

    @property
    def setting_name(self) -> str:
        return "model_size" if self.role == "model-size" else words_of(self.name).replace(" ", "_")


def recognise(name: str) -> tuple[str, Unit | None]:
    words = words_of(name)
    if named := next((role for role, pattern in _NAMED if re.fullmatch(pattern, words[:80])), None):
        return named, None
    if words.replace(" ", "_") in _OWN_OUTPUTS:
        return "ignore", None
    unit = unit_of(name)
    if has("speed ?ups?", words) and not has("ideal|expected|linear|theoretical|percent|per", words):
        return "speed-up", None
    if has(_DERIVED, re.sub(r"\bto (\w+ ){0,3}accuracy", "", words)) or has(_NOTES, words):
        return ("setting" if has("(?:model|gpu|device) id|data source", words) else "ignore"), None
    if unit:
        is_part = (
            not unit.is_rate and unit.counts != "pass" and has(_PARTS, re.sub(r"(real|synthetic) data", "", words))
        )
        return ("ignore", None) if is_part else ("measure", unit)
    if has(rf"{_BATCH}|(?:{ITEM}) per (?:{STEP}|{WORKER})", words):
        if has(HELD_OUT, words):
            return "ignore", None
        if has(rf"{WORKER}|local|micro\w*|mbs|localbatch\w*", words) and not has("all|across", words):
            return "batch-per-worker", None
        whole = has(rf"global\w*|total|effective|overall|gbs|all|across|per (?:{STEP})", words)
        return "global-batch" if whole else "batch", None
    counted = has(rf"(?:n|num|number|no)(?: of)?(?: \w+)? (?:{WORKER})", words)
    described = re.fullmatch(rf"[a-z]+\d\w* (?:gpus|cards)|(?:gpus|cards) \D.*|(?:{WORKER}) count .*", words)
    if described or (counted and not has("data|loader|dataloader|per", words)):
        return "workers", None
    return "setting" if has(_SETTINGS, words) else "unknown", None


def header_score(cells: list[str]) -> int:
    """How many of a row's cells are names of the columns that matter."""
    names = [cell for cell in cells if cell and len(cell) < 80 and not re.match(r"\W?\d", cell)]
    return len({recognise(name)[0] for name in names} - {"unknown", "ignore", "setting"})


def assign(sheet: Sheet, stated: Mapping[str, str]) -> list[Column]:
    columns = [Column(name, cells, *recognise(name)) for name, cells in zip(sheet.header, sheet.columns, strict=True)]
    for name, role in stated.items():
        found = [column for column in columns if column.name == name]
        found = found or [column for column in columns if words_of(column.name) == words_of(name)]
        if not found:
            raise InputError(f"--column {name}={role}: {sheet.name} has no such column. It has {quoted(sheet.header)}.")
        for column in found:
            column.role, column.unit = _as_stated(column, role)
            column.stated = True
    return columns


def _as_stated(column: Column, role: str) -> tuple[str, Unit | None]:
    spelt = words_of(role).replace(" ", "-")
    if spelt in ROLES:
        return spelt, None
    # Any name that a header could have will do as a role, which is also the way to give a unit: `ms/step`.
    known, unit = ("measure", MEASURES[spelt]) if spelt in MEASURES else recognise(role)
    if known == "unknown":
        raise InputError(f"--column {column.name}={role}: unknown role. Use one of {', '.join([*MEASURES, *ROLES])}.")
    if unit and column.unit and unit.is_rate == column.unit.is_rate:
        unit = replace(unit, seconds=unit.seconds or column.unit.seconds, noun=unit.noun or column.unit.noun)
    return known, unit


def with_role(columns: list[Column], *roles: str) -> list[Column]:
    return [column for column in columns if column.role in roles]


def quoted(names: list[str]) -> str:
    shown = ", ".join(f"'{name[:60]}'" for name in names[:12])
    return shown + (f" and {len(names) - 12} more" if len(names) > 12 else "")
