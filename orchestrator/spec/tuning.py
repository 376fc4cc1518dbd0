"""What a job was seen to build, and the changes that a trial makes to it from outside."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Call(NamedTuple):
    """A call in the user's source. Its closing bracket tells it from every other."""

    file: str
    line: int
    end_line: int
    end_byte: int


@dataclass(frozen=True)
class Finding:
    """Whether the condition under which a change is right holds for the whole run."""

    verdict: Literal["proved", "unproved", "failed"]
    """A condition has `failed` only if it was seen not to hold."""
    why: str = ""
    """The obstacle, if one was found. It names places and identifiers, and never quotes the source."""

    @property
    def severity(self) -> int:
        return ("proved", "unproved", "failed").index(self.verdict)


PROVED, UNPROVED = Finding("proved"), Finding("unproved")


def worst(findings: Iterable[Finding]) -> Finding:
    """Return the first of the worst findings. Where there is none, nothing has been proved."""
    return max(findings, key=lambda each: each.severity, default=UNPROVED)


@dataclass
class Built:
    """All the objects of one kind that one call made."""

    kind: str
    number: int
    """Among its kind, in the order of their first appearance. Unlike a line's number, a patch leaves it as it is."""
    called: str = ""
    at: Call | None = None
    name: str | None = None
    """What the user's code calls the model there."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Its plain arguments, and what was observed of it."""
    findings: dict[str, Finding] = field(default_factory=dict)
    """By the name of a proof about these objects."""


@dataclass
class Survey:
    built: list[Built] = field(default_factory=list)
    folder: str = "."
    """Which the files are relative to: the script's, from the sweep's."""
    digests: dict[str, str] = field(default_factory=dict)
    findings: dict[str, Finding] = field(default_factory=dict)
    """By the name of a proof about the whole job."""

    def of(self, kind: str) -> list[Built]:
        return [each for each in self.built if each.kind == kind]


@dataclass(frozen=True)
class Edit:
    """Python that a trial runs and a patch writes: the value of an argument, or with no `keyword` a statement."""

    kind: str
    code: str
    """`{model}` is the model, and `{old}` the argument as it was."""
    keyword: str | None = None
    position: int | None = None
    imports: str = ""
    number: int = 0
    """With `kind`, which `Built` it changes."""


@dataclass(frozen=True)
class Tuning:
    edits: tuple[Edit, ...] = ()
    sources: dict[str, bytes] = field(default_factory=dict)
    """Patched files, by the digest of those that they stand in for."""
    survey: bool = False


STEPS_PER_EXECUTION = 8
"""The value that is tried for Keras, and that its proof is about."""


def digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]
