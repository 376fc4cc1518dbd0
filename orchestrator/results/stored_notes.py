"""The tables hold messages as text. This module alone reads that text, and gives it back as notes with codes."""

import re
from collections.abc import Iterable
from typing import Any

from orchestrator.spec.note import Note

_CODES_BY_BEGINNING = {
    "It would run out of memory": "stored.would_not_fit",
    "Nodes are joined by": "stored.link_between_nodes",
    "The workers of a node are joined by": "stored.link_inside_nodes",
}
"""The messages that the analysis must recognise. Stored results have these words, so an entry is never changed."""


def note_of(text: str, is_warning: bool = False) -> Note:
    """Wrap a stored message in a `Note`, whose code comes from how it begins, or else from `is_warning`."""
    for beginning, code in _CODES_BY_BEGINNING.items():
        if text.startswith(beginning):
            return Note(code, text=text)
    if is_warning:
        return Note("stored.warning", text=text)
    return Note("stored.remark", text=text)


def would_not_fit(error: Any) -> bool:
    """Return whether a trial's `error` says that it was skipped for its estimated memory."""
    return note_of(str(error)).code == "stored.would_not_fit"


def slow_transport(warnings: str) -> str | None:
    """Return the link that a trial's warnings say NCCL fell back to, if they do."""
    fallback = re.search(r"^NCCL fell back to (TCP|host memory)", warnings, re.MULTILINE)
    return fallback[1] if fallback else None


def lines_of(cells: Iterable[Any]) -> list[str]:
    """Return the non-empty lines of a column's distinct cells, each of which holds one message a line."""
    lines = []
    for cell in dict.fromkeys(cells):
        if cell:
            lines += [line.strip() for line in str(cell).splitlines()]
    return [line for line in lines if line]


def distinct_messages(cells: Iterable[Any]) -> list[str]:
    """Return each message of a column once. Of those that differ only in their figures, the last is kept."""
    by_words = {re.sub(r"[\d.,]+", "", line): line for line in lines_of(cells)}
    return list(by_words.values())


def disturbers(cells: Iterable[Any]) -> tuple[str, ...]:
    """Return what disturbed the trials, from their `disturbance` cells, whose lines read `what (extent)`."""
    return tuple(sorted({line.partition(" (")[0] for line in lines_of(cells)}))


def gist(error: str | None) -> str:
    """Return the line of an error that names its cause: the last of a traceback, or the first of any other message."""
    lines = lines_of([error])
    if not lines:
        return ""
    if "Traceback (most recent call last)" in lines[0]:
        return lines[-1]
    return lines[0]
