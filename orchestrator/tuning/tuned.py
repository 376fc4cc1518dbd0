"""What `tune` answers with. The fields are those of its JSON. Rates are the whole run's, and intervals are 95%."""

from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_jsonable_python

from orchestrator.results.schema import FORMAT_VERSION


@dataclass(frozen=True)
class Kept:
    name: str
    value: Any
    gain: float
    """With all the changes, over without this one."""
    gain_low: float | None
    gain_high: float | None
    changes_numerics: bool
    file: str | None = None
    line: int | None = None
    advice: str = ""
    lines_to_add: tuple[str, ...] = ()
    """What the patch could not hold."""


@dataclass(frozen=True)
class Suggestion:
    """A change that was faster, but is right only under a condition that could not be proved."""

    name: str
    value: Any
    gain: float
    """With the patch and this change, over the patch alone."""
    gain_low: float | None
    gain_high: float | None
    file: str | None
    line: int | None
    only_if: str
    obstacle: str = ""
    """What stood in the way of a proof, where that can be named."""
    advice: str = ""


@dataclass(frozen=True)
class Rejected:
    name: str
    value: Any
    why: str


@dataclass(frozen=True)
class Tuned:
    output: str
    workers: int
    unit: str
    before_samples_per_s: float
    after_samples_per_s: float
    gain: float = 1.0
    gain_low: float = 1.0
    gain_high: float = 1.0
    changes: tuple[Kept, ...] = ()
    rejected: tuple[Rejected, ...] = ()
    patch: str | None = None
    patch_folder: str | None = None
    """Where `patch -p1` applies it."""
    env: dict[str, str] = field(default_factory=dict)
    args: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    suggestions: tuple[Suggestion, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **to_jsonable_python(self)}
