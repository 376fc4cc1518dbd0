"""Something to tell the user, as a code and values. Only `report.wording` turns it into a sentence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, init=False, repr=False)
class Note:
    """A remark, warning or reason, such as `Note("trial.crowded", workers=4, threads=4, cores=2)`.

    A code is `area.name`, and its sentence is in `report/wording/<area>.py`. Code that must tell notes apart compares
    `note.code`, and reads a value as `note["workers"]`. Values are hashable: numbers, names, tuples, other notes.
    """

    code: str
    items: tuple[tuple[str, Any], ...]

    def __init__(self, code: str, /, **values: Any) -> None:
        object.__setattr__(self, "code", code)
        object.__setattr__(self, "items", tuple(sorted(values.items())))

    @property
    def values(self) -> dict[str, Any]:
        return dict(self.items)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def __repr__(self) -> str:
        arguments = [repr(self.code), *(f"{name}={value!r}" for name, value in self.items)]
        return f"Note({', '.join(arguments)})"


Word = Callable[[Note], str]
"""The type of `report.wording.word`, which the API hands to the layers that store sentences."""
