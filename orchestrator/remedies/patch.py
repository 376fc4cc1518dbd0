"""Writes changes into copies of the user's files, keeping their layout, and gives the rest as lines to add."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import libcst as cst

from orchestrator.remedies import no_sync
from orchestrator.remedies.remedy import Change
from orchestrator.remedies.source import Source, Unsafe
from orchestrator.secrets import redact
from orchestrator.spec.tuning import Built, Edit, Survey, digest


@dataclass
class Patch:
    sources: dict[str, bytes] = field(default_factory=dict)
    """By the digest of the original."""
    diff: bytes = b""
    left: list[Edit] = field(default_factory=list)
    """What could not be written safely."""


def write(changes: Sequence[Change], survey: Survey, base_dir: Path) -> Patch:
    patch = Patch()
    opened: dict[str, Source] = {}
    for edit in (edit for change in changes for edit in change.edits):
        built = target(edit, survey)
        try:
            if not built.at or built.at.file.startswith(".."):
                raise Unsafe
            if (file := built.at.file) not in opened:
                opened[file] = Source.read(base_dir / survey.folder / file, survey.digests.get(file))
            _write(opened[file], edit, built)
        except Unsafe:
            patch.left.append(edit)
    for file, source in sorted(opened.items()):
        if (patched := source.patched()) != source.original:
            patch.sources[digest(source.original)] = patched
            patch.diff += _diff(file, source.original, patched)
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
    """With as much context as gives no secret away."""
    before, after = (f"{side}/{file}".encode() + b"\t" * (" " in file) for side in "ab")
    old_lines, new_lines = (re.findall(rb"[^\n]*\n|[^\n]+", each) for each in (old, new))
    for context in (3, 0):
        lines = difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines, before, after, n=context)
        diff = b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
        if redact(text := diff.decode(errors="replace")) == text:
            break
    return diff
