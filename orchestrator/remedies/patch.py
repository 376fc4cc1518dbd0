"""Writes changes into copies of the user's files, keeping their layout, and gives the rest as lines to add."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path

import libcst as cst

from orchestrator.remedies import no_sync
from orchestrator.remedies.remedy import Change
from orchestrator.remedies.source import Source, Unsafe
from orchestrator.secrets import Listing
from orchestrator.spec.tuning import Built, Edit, Survey, digest

_NO_NEWLINE = b"\n\\ No newline at end of file\n"


@dataclass
class Patch:
    sources: dict[str, bytes] = field(default_factory=dict)
    """By the digest of the original."""
    diff: bytes = b""
    left: list[Edit] = field(default_factory=list)
    """What could not be written safely, or only by showing a secret."""


def write(changes: Sequence[Change], survey: Survey, base_dir: Path) -> Patch:
    patch = Patch()
    written: dict[str, list[Edit]] = {}
    edited: dict[str, tuple[Source, bytes]] = {}
    for edit in (edit for change in changes for edit in change.edits):
        at = target(edit, survey).at
        try:
            if not at or at.file.startswith(".."):
                raise Unsafe
            # An edit cannot be taken back, so each is tried on a fresh copy, after those that were safe.
            edits = [*written.get(at.file, ()), edit]
            source = Source.read(base_dir / survey.folder / at.file, survey.digests.get(at.file))
            for each in edits:
                _write(source, each, target(each, survey))
            edited[at.file] = source, _diff(at.file, source.original, source.patched())
            written[at.file] = edits
        except Unsafe:
            patch.left.append(edit)
    for _, (source, diff) in sorted(edited.items()):
        if diff:
            patch.sources[digest(source.original)] = source.patched()
            patch.diff += diff
    return patch


def target(edit: Edit, survey: Survey) -> Built:
    return next(built for built in survey.of(edit.kind) if built.number == edit.number)


def _write(source: Source, edit: Edit, built: Built) -> None:
    assert built.at
    call = source.call(built.at)
    if edit.kind == "accumulation":
        return no_sync.write(source, call, built)
    if (edit.keyword or edit.kind == "ddp") and built.called not in source.names_of(call):
        raise Unsafe  # A library makes the call, on the user's behalf.
    if edit.keyword:
        source.set_argument(call, edit.keyword, edit.position, edit.code)
    elif edit.kind == "ddp":
        source.insert(call, edit.code.replace("{model}", source.assigned_to(call)), after=True)
    elif built.name or "{model}" not in edit.code:
        source.insert(call, edit.code.replace("{model}", built.name or ""))
    else:
        raise Unsafe
    if edit.imports:
        source.need(call, cst.parse_statement(edit.imports))


def _diff(file: str, old: bytes, new: bytes) -> bytes:
    """Return the diff with as much context as gives no secret away. It is unsafe if a changed line holds one."""
    before, after = (f"{side}/{file}".encode() + b"\t" * (" " in file) for side in "ab")
    old_lines, new_lines = (re.findall(rb"[^\n]*\n|[^\n]+", each) for each in (old, new))
    listing = Listing(decode_source(old))
    withheld = {line for number, line in enumerate(old.splitlines(), 1) if listing.holds_secret(number)}
    for context in (3, 2, 1, 0):
        lines = list(difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines, before, after, n=context))
        if all(withheld.isdisjoint(line[1:].splitlines()) for line in lines):
            return b"".join(line if line.endswith(b"\n") else line + _NO_NEWLINE for line in lines)
    raise Unsafe
