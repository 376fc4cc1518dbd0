"""Writes changes into copies of the user's files, keeping their layout, and gives the rest as lines to add."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from orchestrator.remedies import no_sync
from orchestrator.remedies.remedy import Change
from orchestrator.remedies.source import Source, Unsafe
from orchestrator.secrets import Listing
from orchestrator.spec.setting import RESET
from orchestrator.spec.tuning import Built, Edit, Survey, digest

_LINE = re.compile(rb"[^\n]*\n|[^\n]+")
"""A line as `patch` sees it. Unlike for `splitlines`, a lone carriage return does not end one."""
_NO_NEWLINE = b"\n\\ No newline at end of file\n"


@dataclass
class Patch:
    sources: dict[str, bytes] = field(default_factory=dict)
    """The patched files, by the digest of the original."""
    diff: bytes = b""
    left: list[Edit] = field(default_factory=list)
    """The edits that could not be written safely, or only by showing a secret."""


class _PatchedFile(NamedTuple):
    edits: list[Edit]
    source: Source
    diff: bytes


def write(changes: Sequence[Change], survey: Survey, base_dir: Path) -> Patch:
    """Return the patch that holds as many of these changes' edits as can be written. No file is touched."""
    patch = Patch()
    files: dict[str, _PatchedFile] = {}
    for change in changes:
        for edit in change.edits:
            try:
                file = _file_of(edit, survey)
                # An edit cannot be taken back, so each is tried on a fresh copy, after those that were safe.
                earlier = files[file].edits if file in files else []
                files[file] = _patched_file(file, [*earlier, edit], survey, base_dir)
            except Unsafe:
                patch.left.append(edit)
    for _, patched in sorted(files.items()):
        if patched.diff:
            patch.sources[digest(patched.source.original)] = patched.source.patched()
            patch.diff += patched.diff
    return patch


def target(edit: Edit, survey: Survey) -> Built:
    """Return the object that an edit changes."""
    return next(built for built in survey.of(edit.kind) if built.number == edit.number)


def _file_of(edit: Edit, survey: Survey) -> str:
    """Return the file to edit. Raise `Unsafe` if a library built the object, or it is outside the job's folder."""
    at = target(edit, survey).at
    if not at or at.file.startswith(".."):
        raise Unsafe
    return at.file


def _patched_file(file: str, edits: list[Edit], survey: Survey, base_dir: Path) -> _PatchedFile:
    """Read a file afresh and apply these edits in memory. Raise `Unsafe` if any cannot be written."""
    source = Source.read(base_dir / survey.folder / file, survey.digests.get(file))
    for edit in edits:
        _write(source, edit, target(edit, survey))
    return _PatchedFile(edits, source, _diff(file, source.original, source.patched()))


def _write(source: Source, edit: Edit, built: Built) -> None:
    """Make one edit at the call that built an object: set its argument, or put a statement beside it."""
    assert built.at
    call = source.call(built.at)
    if edit.kind == "accumulation":
        no_sync.write(source, call, built)
        return
    if edit.kind.startswith(RESET) and not edit.keyword:
        source.drop(call)
        return
    if (edit.keyword or edit.kind == "ddp") and built.called not in source.names_of(call):
        raise Unsafe  # A library makes the call, on the user's behalf.
    if edit.keyword:
        source.set_argument(call, edit.keyword, edit.position, edit.code)
    elif edit.kind == "ddp":
        source.insert(call, edit.code.replace("{model}", source.assigned_to(call)), after=True)
    elif built.name or "{model}" not in edit.code:
        source.insert(call, edit.code.replace("{model}", built.name or ""))
    else:
        raise Unsafe  # The model has no name here.
    if edit.imports:
        source.add_import(call, edit.imports)


def _diff(file: str, old: bytes, new: bytes) -> bytes:
    """Return a unified diff, with fewer context lines if they hold a secret. Raise `Unsafe` if a changed one does."""
    name = file.encode()
    if " " in file:  # A tab tells `patch` where such a name ends.
        name += b"\t"
    old_lines = _LINE.findall(old)
    new_lines = _LINE.findall(new)
    listing = Listing(decode_source(old))
    withheld = {line for number, line in enumerate(old.splitlines(), 1) if listing.holds_secret(number)}
    for context in (3, 2, 1, 0):
        lines = list(
            difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines, b"a/" + name, b"b/" + name, n=context)
        )
        if all(withheld.isdisjoint(line[1:].splitlines()) for line in lines):
            return b"".join(line if line.endswith(b"\n") else line + _NO_NEWLINE for line in lines)
    raise Unsafe
