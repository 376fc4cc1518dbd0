"""Reads from a log's lines, or from a file's path, how many workers a run had and what tells it from other jobs."""

import re
from functools import lru_cache

from orchestrator.importing.units import MEASURE_WORDS, NODE, WORKER

LABEL = "label"
"""The column that holds a run's other words, such as `resnet` of `resnet_8gpu.log`, or `ddp` of `# ddp, 4 GPUs`."""
COUNT_IN_PATH = re.compile(
    rf"(?i)(?<![a-z\d])(\d+) ?[_x-]?(?:{WORKER})(?![a-z])"  # 8gpu
    rf"|(?<![a-z])(?:n?_?(?:{WORKER})|np|ws|world_?size)[_=-]?(\d+)"  # gpus=8, np8
)
_ONE = rf"(?:(?<![\w.])(?:\d+|single|one|two|four|eight)\s?[_x\u00d7-]?\s?(?:[a-z]+\d+\s)?(?:{WORKER}|nodes?)(?![a-z]))"
_STATEMENTS = [  # The surest comes last.
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"_VISIBLE_DEVICES=[\"']?([\d,]+)",
        rf"({_ONE}(?:[\sx,(*]+(?:on\s|with\s)?{_ONE})?(?:\s(?:each|per\snode))?)|^\W*((?:gpu|worker)s?[\s=_:]+\d+)\W*$",
        r"(?<![a-z_])(?:n(?:um)?[ _-]?)?(?:gpus|devices|processes)[\s.:=\"']+(\d+)(?![\d,]*,\d)",
        r"(?:nproc.per.node|\s-np)[\s=](\d+)",
        r"(?<![a-z_])world[\s_-]?size[\s.:=\"']+(\d+)",
    )
]
_OF_SOMETHING_ELSE = re.compile(r"(?i)loader|loading|cpu|thread|available|found|detected")
_NO_NAME = re.compile(
    rf"(?i)\d+(?:[-_:.T]\d\d)(?:[-_:.T]\d\d)+|\d{{5,}}|\b[\da-f]{{8,}}\b|\d+[ _-]?(?:{NODE})"  # dates, ids and nodes
    r"|(?<![a-z])(?:run|rep|repeat|seed|trial|rank|version|epoch|step|iter|jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)"
    r"[ _#-]*\d+"
)
_FILLER = re.compile(rf"(?i)[a-z]|an|on|in|with|using|for|run|python3?|torchrun|py|epochs?|{MEASURE_WORDS}")


class Run:
    """Follows a log line by line, and knows the `count` of workers and the `label` of the run that it is in."""

    def __init__(self) -> None:
        self.count = self.label = ""
        self._section = self._heading = self._block = ""
        self._sureness = -1
        self._opens_block = True

    def read(self, line: str, form: str, timing_at: int | None) -> None:
        """Take in a line. `form` is the line with its digits masked, and `timing_at` where its first timing stands."""
        sureness, span = _statement(form, timing_at is not None)
        count = _count(line, sureness, span) if span else ""
        rest = line[:timing_at].replace(line[span], " ") if span else line[:timing_at]
        is_short = timing_at is None and len(form.split()) <= (30 if form.startswith("$") else 8)
        if count and sureness >= self._sureness:  # Of a run's settings, the surest gives its count.
            self.count, self._sureness = count, sureness
            self._heading = label_of(rest) if is_short else self._heading
            self._section = self._block if timing_at is not None and self._block else self._section
        elif is_short and form.startswith(("#", "**")):
            self._section = label_of(line)
        self._block = label_of(line) if is_short and self._opens_block and not count else ""
        self._opens_block = not form.strip() or timing_at is not None
        if timing_at is not None:
            self._sureness = -1
            is_typed = timing_at < 60 and (span or rest.rstrip().endswith(":")) and not re.search(r"\b\d", rest)
            self.label = f"{self._section} {self._heading} {label_of(rest) if is_typed else ''}"


@lru_cache(maxsize=65536)
def _statement(form: str, has_timing: bool) -> tuple[int, slice | None]:
    """Return the surest of `_STATEMENTS` that a line makes, and where it stands."""
    if re.search(rf"(?i){WORKER}|node|world|-np", form) and (has_timing or not _OF_SOMETHING_ELSE.search(form)):
        for sureness, pattern in reversed(list(enumerate(_STATEMENTS))):
            if match := pattern.search(form):
                return sureness, slice(*match.span())
    return -1, None


def _count(line: str, sureness: int, span: slice) -> str:
    """Return the count of workers that a statement gives, as a cell would give it, or nothing for `GPU 0`."""
    match = _STATEMENTS[sureness].search(line[span])
    stated = next(filter(None, match.groups())) if match else ""
    if sureness == 0:
        return str(len(stated.strip(",").split(",")))
    nodes = re.search(r"nnodes[\s=](\d+)", line) if sureness == 3 else None
    return f"{nodes[1]} nodes x {stated} GPUs" if nodes else stated if re.search(r"[1-9]|^[^\d]+$", stated) else ""


@lru_cache(maxsize=4096)
def label_of(text: str) -> str:
    """Return the words of a heading or a path that may name a job: not its count, its date or its number."""
    text = _NO_NAME.sub(" ", COUNT_IN_PATH.sub(" ", text))
    label = " ".join(word for word in re.findall(r"[^\W_]+(?:\.\d+)?", text) if not _FILLER.fullmatch(word))
    return "" if len(label) < 2 else label


def without_shared_words(labels: list[str]) -> list[str]:
    """Drop the words that every label has, since they tell no jobs apart."""
    words = {label: label.split() for label in labels}
    shared = set.intersection(*map(set, words.values()))
    shortened = {label: " ".join(word for word in words[label] if word not in shared) for label in words}
    return [shortened[label] for label in labels]
