"""What `tune` answers with. The fields are those of its JSON. Rates are the whole run's, and intervals are 95%.

Reasons and warnings are notes at first. `api.tune` has them worded before it hands the answer out.
"""

from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_jsonable_python

from orchestrator.results.schema import FORMAT_VERSION
from orchestrator.spec.note import Note

PATCH_FILE = "tune.patch"


@dataclass(frozen=True)
class Kept:
    """A change that is proved, and was confirmed to be faster."""

    name: str
    value: Any
    gain: float
    """The rate with all the changes, over the rate with all but this one."""
    gain_low: float | None
    gain_high: float | None
    changes_numerics: bool
    file: str | None = None
    line: int | None = None
    advice: Note | str = ""
    lines_to_add: tuple[str, ...] = ()
    """The code that the patch could not hold."""


@dataclass(frozen=True)
class Suggestion:
    """A change that was faster, but is right only under a condition that could not be proved."""

    name: str
    value: Any
    gain: float
    """The rate with the patch and this change, over the rate with the patch alone."""
    gain_low: float | None
    gain_high: float | None
    file: str | None
    line: int | None
    only_if: Note | str
    obstacle: Note | str = ""
    """What stood in the way of a proof, where that can be named."""
    advice: Note | str = ""


@dataclass(frozen=True)
class Rejected:
    """A change that did not help, or was not tried. Its value is None if none was chosen."""

    name: str
    value: Any
    why: Note


@dataclass(frozen=True)
class Tuned:
    """The result of `tune`: the rates before and after, the changes kept, suggested or rejected, and the patch."""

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
    """The folder in which `patch -p1` applies it."""
    env: dict[str, str] = field(default_factory=dict)
    unset: tuple[str, ...] = ()
    """The variables to run without."""
    args: tuple[str, ...] = ()
    warnings: tuple[Note | str, ...] = ()
    suggestions: tuple[Suggestion, ...] = ()
    basis: str = "measured"
    """It is `simulated` if the trials ran on a simulated GPU."""

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **to_jsonable_python(self)}
