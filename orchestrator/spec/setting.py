"""The settings of a job that differ from their defaults, as a rank saw them, and how a trial is told to reset one."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Plain = bool | int | float | str | None
SettingKind = Literal["argument", "switch", "variable", "affinity", "threads", "transport", "parameters"]
"""An `argument` of a call, a global `switch`, an environment `variable`, the cores that a rank is bound to, its compute
`threads`, the library that carries its collectives, or `parameters` that are trainable and never trained."""

RESET = "reset "
SUSPECT = 0.08
"""A setting is a suspect if the call tree lays this share of the step near it."""


class Call(NamedTuple):
    """Where a call is in the user's source. The end column tells it from other calls on the same lines."""

    file: str
    line: int
    end_line: int
    end_byte: int


class SettingKey(NamedTuple):
    """Names a setting in the same way in every trial of a job."""

    kind: SettingKind
    owner: str
    """For an argument, its `Builder`'s kind, or the `module:function` that takes it."""
    name: str

    def __str__(self) -> str:
        return " ".join(self)

    @property
    def as_edit(self) -> str:
        """The `kind` of the `Edit` that resets it."""
        return f"{RESET}{self}"

    @classmethod
    def of_edit(cls, kind: str) -> "SettingKey | None":
        """Return the setting that an `Edit` of this `kind` resets, or None if it is another edit."""
        return cls._make(kind.removeprefix(RESET).split(" ", 2)) if kind.startswith(RESET) else None


@dataclass(frozen=True)
class Where:
    """Where a setting is made: on a line of the user's, by a flag on the command line, or in no known place."""

    file: str | None = None
    line: int | None = None
    code: str = ""
    flag: str | None = None


@dataclass(frozen=True)
class Setting:
    """One thing that the job has otherwise than by default, and that a trial can put back."""

    key: SettingKey
    name: str
    """What the user calls it. It has no dot."""
    text: str
    """The setting as one would write it, such as `detect_anomaly=True`. It holds no secret."""
    where: Where = Where()
    default: Plain = None
    called: str = ""
    """The class or function that it is given to."""
    call: Call | None = None
    """The call that a patch would have to change, if the user's own code makes it."""
    debugging: bool = False
    """It only looks for errors, so training is the same without it, however long the run."""
    variable: str | None = None
    """The environment variable that a trial's launcher must be started without, to reset it."""
    turns_off: bool = False
    suspicion: float = 0.0
    """The share of a step that it may answer for. It is 1 where the cost would be spread over the whole call tree."""
    facts: dict[str, Plain] = field(default_factory=dict)
    """What else its sentence needs."""

    @property
    def may_change_training(self) -> bool:
        """Whether only a seeded run can tell that the job is the same without it."""
        return self.key.kind in ("argument", "parameters") and not self.debugging


@dataclass(frozen=True)
class CoreUse:
    """How many cores a rank and its loader's workers kept busy, and how many their node has."""

    busy: float
    cores: int
    processes: int
    """The rank, and its loader's workers."""
    loader: Where = Where()


@dataclass
class SettingsSeen:
    """The settings of one rank, or of a whole trial."""

    settings: list[Setting] = field(default_factory=list)
    core_use: CoreUse | None = None
    import_path: list[str] = field(default_factory=list)
    """The folders in which the rank finds its libraries."""
