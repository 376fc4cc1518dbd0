"""What a job was seen to build, and the changes that a trial makes to it from outside."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Call(NamedTuple):
    """A call in the user's source. Its closing bracket tells it from every other."""

    file: str
    line: int
    end_line: int
    end_byte: int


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


@dataclass
class Survey:
    built: list[Built] = field(default_factory=list)
    folder: str = "."
    """Which the files are relative to: the script's, from the sweep's."""
    digests: dict[str, str] = field(default_factory=dict)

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


def digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]
