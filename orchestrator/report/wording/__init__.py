"""The sentences of all notes.

The note `area.name` is worded by the module `area` of this package, under `name` in one of two tables:

- `WARNINGS` has the notes that give a reason to doubt an answer.
- `REMARKS` has all others. Among the notes of a summary, the terminal shows these only with `--verbose`.

An entry is a template for `str.format`, or a function that takes the note's values as keywords. Either gets a value
that is itself a note as that note's sentence. A module may leave a table out, and needs no registering.
"""

from collections.abc import Callable
from importlib import import_module

from orchestrator.spec.note import Note

Wording = str | Callable[..., str]
"""An entry of `WARNINGS` or `REMARKS`."""


def word(note: Note | str) -> str:
    """Return a note's sentence. Text, such as an exception's message, is returned as it is."""
    if isinstance(note, str):
        return note
    wording = wording_of(note.code)
    values = {name: word(value) if isinstance(value, Note) else value for name, value in note.items}
    if isinstance(wording, str):
        return wording.format(**values)
    return wording(**values)


def is_warning(note: Note | str) -> bool:
    """Return whether a note gives a reason to doubt the answer. Text without a code is taken to."""
    if isinstance(note, str):
        return True
    area, _, name = note.code.partition(".")
    return name in _table(area, "WARNINGS")


def wording_of(code: str) -> Wording:
    area, _, name = code.partition(".")
    return wordings(area)[name]


def wordings(area: str) -> dict[str, Wording]:
    """Return all entries of an area's module, by name."""
    return _table(area, "WARNINGS") | _table(area, "REMARKS")


def _table(area: str, table: str) -> dict[str, Wording]:
    return getattr(import_module(f"{__name__}.{area}"), table, {})
