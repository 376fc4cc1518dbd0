"""The sentences of all notes.

The note `area.name` is worded by the module `area` of this package, under `name` in one of two tables:

- `WARNINGS` has the notes that give a reason to doubt an answer.
- `REMARKS` has all others. Among the notes of a summary, the terminal prints these as `note:`, not `warning:`.

An entry is a template for `str.format`, or a function that takes the note's values as keywords. Either gets a value
that is itself a note as that note's sentence. A module may leave a table out, and needs no registering.
"""

from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from orchestrator.spec.note import Note

Wording = str | Callable[..., str]
"""An entry of `WARNINGS` or `REMARKS`."""

Answer = TypeVar("Answer")


class Sentence(str):
    """A note's sentence, as Python's users get it: text that still has the note's `code` and `values`."""

    code: str
    values: dict[str, Any]


def word(note: Note | str) -> str:
    """Return a note's sentence. Text, such as an exception's message, is returned as it is."""
    if isinstance(note, str):
        return note
    wording = wording_of(note.code)
    values = {name: word(value) if isinstance(value, Note) else value for name, value in note.items}
    if isinstance(wording, str):
        return wording.format(**values)
    return wording(**values)


def worded(answer: Answer) -> Answer:
    """Return a copy of an answer with a `Sentence` for each note in its dataclasses, tuples, lists and dicts.

    The JSON and the Python API hand out answers in this form. Parts that hold no note are shared with the original,
    and a part that occurs twice is copied once, so `advice.best is advice.configurations[0]` still holds.
    """
    copies: dict[int, Any] = {}

    def copy(part: Any) -> Any:
        if part is None or isinstance(part, str | float | int):
            return part
        if id(part) not in copies:
            copies[id(part)] = _sentence(part) if isinstance(part, Note) else _with_parts(part, copy)
        return copies[id(part)]

    return copy(answer)


def _sentence(note: Note) -> Sentence:
    sentence = Sentence(word(note))
    sentence.code = note.code
    sentence.values = note.values
    return sentence


def _with_parts(whole: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each part of a container. Return the container itself if no part changed."""
    parts: dict[Any, Any]
    if is_dataclass(whole):
        parts = {field.name: getattr(whole, field.name) for field in fields(whole)}
    elif isinstance(whole, dict):
        parts = whole
    elif isinstance(whole, tuple | list):
        parts = dict(enumerate(whole))
    else:
        return whole
    changed = {name: change(part) for name, part in parts.items()}
    if all(changed[name] is part for name, part in parts.items()):
        return whole
    if isinstance(whole, dict):
        return changed
    if hasattr(whole, "_fields"):  # a NamedTuple
        return whole._make(changed.values())
    if isinstance(whole, tuple | list):
        return type(whole)(changed.values())
    return replace(whole, **changed)


def is_warning(note: Note | str) -> bool:
    """Return whether a note is listed under `WARNINGS`, and not `REMARKS`. Plain text counts as a warning."""
    if not isinstance(note, Note | Sentence):
        return True
    area, _, name = note.code.partition(".")
    return name in _table(area, "WARNINGS")


class Sentences(NamedTuple):
    warnings: list[str]
    remarks: list[str]


def sorted_out(notes: Iterable[Note | str]) -> Sentences:
    """Return the notes' sentences, split into warnings and remarks. A sentence that repeats is kept once."""
    warns: dict[str, bool] = {}
    for note in notes:
        warns.setdefault(word(note), is_warning(note))
    return Sentences(
        warnings=[sentence for sentence in warns if warns[sentence]],
        remarks=[sentence for sentence in warns if not warns[sentence]],
    )


def distinct(notes: Iterable[Note | str]) -> list[str]:
    """Return the notes' sentences in order, without repeats."""
    return list(dict.fromkeys(map(word, notes)))


def wording_of(code: str) -> Wording:
    area, _, name = code.partition(".")
    return wordings(area)[name]


def wordings(area: str) -> dict[str, Wording]:
    """Return all entries of an area's module, by name."""
    return _table(area, "WARNINGS") | _table(area, "REMARKS")


def _table(area: str, table: str) -> dict[str, Wording]:
    return getattr(import_module(f"{__name__}.{area}"), table, {})
