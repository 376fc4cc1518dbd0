"""What a job was seen to build, and the changes that a trial makes to it from outside."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from orchestrator.spec.setting import Call, Setting


@dataclass(frozen=True)
class Finding:
    """The verdict on a remedy's safety condition: proved to hold for the whole run, unproved, or seen to fail."""

    verdict: Literal["proved", "unproved", "failed"]
    """A condition has `failed` only if it was seen not to hold."""
    why: str = ""
    """The obstacle, if one was found. It names places and identifiers, and never quotes the source."""

    @property
    def severity(self) -> int:
        return ("proved", "unproved", "failed").index(self.verdict)


PROVED, UNPROVED = Finding("proved"), Finding("unproved")


def worst(findings: Iterable[Finding]) -> Finding:
    """Return the first finding with the worst verdict, or `UNPROVED` if there are no findings."""
    return max(findings, key=lambda each: each.severity, default=UNPROVED)


@dataclass
class Built:
    """What was observed of the objects of one kind, such as loaders, that one call in the user's source built."""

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
    """What a job was seen to build, and which safety conditions of remedies hold for it."""

    built: list[Built] = field(default_factory=list)
    folder: str = "."
    """Which the files are relative to: the script's, from the sweep's."""
    digests: dict[str, str] = field(default_factory=dict)
    findings: dict[str, Finding] = field(default_factory=dict)
    """By the name of a proof about the whole job."""
    settings: list[Setting] = field(default_factory=list)

    def of(self, kind: str) -> list[Built]:
        return [each for each in self.built if each.kind == kind]


@dataclass(frozen=True)
class Edit:
    """A change to one call: a new value for an argument or, with no `keyword`, an added statement.

    A trial applies it at run time, and a patch writes it into the source.
    """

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
    """The edits and patched files that a trial applies to a job, and whether it surveys what the job builds."""

    edits: tuple[Edit, ...] = ()
    sources: dict[str, bytes] = field(default_factory=dict)
    """Patched files, by the digest of those that they stand in for."""
    survey: bool = False


STEPS_PER_EXECUTION = 8
"""The value that is tried for Keras, and that its proof is about."""


def digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]
