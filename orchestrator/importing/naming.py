"""Reads from a log's lines, or from a file's path, how many workers a run had and what tells it from other jobs."""

import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from orchestrator.importing.units import MEASURE_WORDS, NODE, WORKER
from orchestrator.secrets import WITHHELD, redact

LABEL = "label"
"""The column that holds a run's other words, such as `resnet` of `resnet_8gpu.log`, or `ddp` of `# ddp, 4 GPUs`."""
_COUNT_IN_PATH = re.compile(
    rf"(?i)(?<![a-z\d])(\d+) ?[_x-]?(?:{WORKER})(?![a-z])"  # 8gpu
    rf"|(?<![a-z])(?:n?_?(?:{WORKER})|np|ws|world_?size)[_=-]?(\d+)"  # gpus=8, np8
)
_SO_MANY = (  # `2 GPUs` or `4x A100 GPUs`, but not the ends of `step 5 rank 0` or `12:00 GPU memory`
    r"(?<![\w.:/])(?<!step\s)(?<!iter\s)(?<!epoch\s)(?:\d+|single|one|two|four|eight)[\s_x\u00d7-]{0,3}(?:[a-z]+\d+\s)?"
    rf"(?!rank\b)(?:{WORKER}|nodes?)(?![a-z_=]|\s(?:mem|util|hour))"
)
_STATEMENTS = {  # The surest comes last.
    "list": r"_VISIBLE_DEVICES=[\"']?([\d,]+)",
    "setting": r"(?<![a-z_])(?:n(?:um)?[ _-]?)?(?:gpus|devices|processes)[\s.:=\"']+(\d+)(?![\d,]*,\d)",
    "phrase": rf"({_SO_MANY}(?:[\sx,(]+(?:on\s)?{_SO_MANY})?(?:\seach|\sper\snode)?|^\W*(?:gpu|workers)[\s=:]+\d+$)",
    "each node": r"(?:nproc.per.node|\s-np)[\s=](\d+)",
    "world size": r"(?<![a-z_])world[\s_-]?size[\s.:=\"']+(\d+)",
}
_OF_SOMETHING_ELSE = re.compile(r"(?i)^[^/]*\b(?:\w*load(?:er|ing)|available)\b")
_NO_NAME = re.compile(
    rf"(?i)\d+(?:[-_:.T]\d\d){{2,}}(?:[.,]\d+)?|\d{{5,}}|\b[\da-f]{{8,}}\b|\d+[ _-]?(?:{NODE})"  # dates, ids and nodes
    r"|(?<![a-z])(?:run|rep|repeat|seed|trial|rank|version|jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[ _#-]*\d+"
)
_FILLER = re.compile(rf"(?i)[a-z]|an|on|in|with|using|for|run|python3?|torchrun|py|epochs?|{MEASURE_WORDS}")


class Statement(NamedTuple):
    """The place on a line that gives a count of workers."""

    sureness: int
    kind: str
    span: slice


class Run:
    """Follows a log line by line, and knows the `count` of workers and the `label` of the run that it is in.

    The label has the words of the last heading, of the line that gave the count, and of a lead such as `DDP:`.
    """

    def __init__(self) -> None:
        self.count = self.label = ""
        self._section = self._heading = self._lone_line = ""
        self._sureness = 0

    def read(self, line: str, form: str, timing_at: int | None) -> None:
        """Take in a line. `form` is the line with its digits masked, and `timing_at` where its first timing stands."""
        stated = statement(form)
        count = _count(line, stated) if stated else ""
        words = line[:timing_at].replace(line[stated.span], " ") if stated else line[:timing_at]
        is_heading = timing_at is None and (form.count(" ") < 8 or form.startswith(("$", "#")))
        if stated and count and stated.sureness >= self._sureness:  # Of a run's settings, the surest counts.
            self.count, self._sureness = count, stated.sureness
            if is_heading:
                self._heading = label_of(words)
            elif timing_at and self._lone_line:  # It heads lines such as `2 GPUs: 9 s`.
                self._section = label_of(self._lone_line)
        elif is_heading and form.startswith(("#", "**")):
            self._section = label_of(line)
        self._lone_line = line if is_heading and not stated and "1" not in form.split() else ""
        if timing_at is not None:
            self._sureness = 0
            is_lead = timing_at < 60 and (stated or words.rstrip().endswith(":")) and not re.search(r"\b\d", words)
            self.label = f"{self._section} {self._heading} {label_of(words) if is_lead else ''}"


@lru_cache(maxsize=65536)
def statement(form: str) -> Statement | None:
    """Return the surest statement of a count that a line makes."""
    if re.search(rf"{WORKER}|node|world|-np", form.lower()) and not _OF_SOMETHING_ELSE.search(form):
        for sureness, (kind, pattern) in reversed(list(enumerate(_STATEMENTS.items()))):
            if match := re.search(pattern, form, re.IGNORECASE):
                return Statement(sureness, kind, slice(*match.span(1 if kind == "phrase" else 0)))
    return None


def _count(line: str, stated: Statement) -> str:
    """Return the count that a statement gives, as a cell would give it. `GPU 0` gives none."""
    typed = line[stated.span].lstrip("#* ")
    if stated.kind == "list":
        return str(len(typed.strip(",").split(",")))
    if stated.kind == "phrase":
        return "" if re.search(r"\b0\b", typed) else re.sub(r"^\D+[\s=:](?=\d+$)", "", typed)
    number = re.findall(r"\d+", typed)[-1].lstrip("0")
    nodes = re.search(r"nnodes[\s=](\d+)", line) if stated.kind == "each node" else None
    return f"{nodes[1]} nodes x {number} GPUs" if nodes else number


def count_in_path(path: Path) -> str:
    """Return the last count of workers in a path, such as the 8 of `8gpu`, or nothing."""
    return "".join(["", *_COUNT_IN_PATH.findall(str(path))][-1])


@lru_cache(maxsize=4096)
def label_of(text: str) -> str:
    """Return the words of a heading or a path that may name a job: not its count, its date or its number."""
    text = WITHHELD.sub(" ", redact(text))  # Once it is cut into words, a secret could no longer be recognised.
    text = _NO_NAME.sub(" ", _COUNT_IN_PATH.sub(" ", text))
    label = " ".join(word for word in re.findall(r"[^\W_]+(?:\.\d+)?", text) if not _FILLER.fullmatch(word))
    return label if len(label) > 1 else ""


def without_shared_words(labels: list[str]) -> list[str]:
    """Drop the words that every label has, since they tell no jobs apart."""
    shared = set.intersection(*(set(label.split()) for label in set(labels)))
    return [" ".join(word for word in label.split() if word not in shared) for label in labels]
