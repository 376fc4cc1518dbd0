"""Turns finished sites, call trees and counts of lines into the rows of their tables, and back."""

import json
from collections import defaultdict
from typing import Any

import pandas as pd

from orchestrator.results.stored_notes import note_of
from orchestrator.results.tables import with_none
from orchestrator.secrets import redact, redact_lines
from orchestrator.spec.call_tree import Frame, Stack
from orchestrator.spec.line_count import LineCount, Operand, Place
from orchestrator.spec.note import Word
from orchestrator.spec.site import Site


def site_row(point_id: str, site: Site, word: Word) -> dict[str, Any]:
    """Return a site's row of `blamed.parquet`, with its notes as sentences and without secrets."""
    [code] = redact_lines([site.code])
    fix = redact(word(site.fix)) if site.fix else None
    return vars(site) | {"point_id": point_id, "code": code, "what": redact(word(site.what)), "fix": fix}


def sites_by_point(blamed: pd.DataFrame) -> dict[str, list[Site]]:
    sites = defaultdict(list)
    for row in with_none(blamed).to_dict("records"):
        site = Site(
            file=row["file"],
            line=int(row["line"]) if row["line"] else None,
            code=row["code"],
            lost_s=row["lost_s"],
            what=note_of(row["what"]),
            time_s=row["time_s"],
            kind=row["kind"],
            source=row["source"],
            saves_s=row["saves_s"],
            fix=note_of(row["fix"]) if row["fix"] else None,
        )
        sites[row["point_id"]].append(site)
    return dict(sites)


def stack_row(point_id: str, stack: Stack) -> dict[str, Any]:
    return stack._asdict() | {"point_id": point_id, "frames": json.dumps(stack.frames)}


def stacks_of(table: pd.DataFrame, point_id: str | None) -> list[Stack]:
    """Return a point's call tree from the rows of `stacks.parquet`. It is empty if the point has none."""
    stacks = []
    for row in table[table["point_id"] == point_id].to_dict("records"):
        frames = tuple(Frame(*frame) for frame in json.loads(row["frames"]))
        stacks.append(Stack(frames, row["phase"], row["time_s"]))
    return stacks


def count_row(point_id: str, count: LineCount) -> dict[str, Any]:
    file, line = count.place
    row = {"point_id": point_id, "file": file, "line": line, "caller": json.dumps(count.caller), "runs": count.runs}
    return row | {"operands": json.dumps(count.operands), "gathers": count.gathers, "repeated": count.repeated}


def counts_of(table: pd.DataFrame, point_id: str | None) -> dict[Place, LineCount]:
    """Return a point's rows of `line_counts.parquet` by line, in the order in which the lines first ran."""
    counts = {}
    for row in table[table["point_id"] == point_id].to_dict("records"):
        place = (row["file"], row["line"])
        caller = _place(json.loads(row["caller"]))
        operands = tuple(Operand(name, size, _place(made_at)) for name, size, made_at in json.loads(row["operands"]))
        counts[place] = LineCount(place, caller, row["runs"], operands, row["gathers"], repeated=row["repeated"])
    return counts


def _place(stored: list[Any] | None) -> Place | None:
    return (stored[0], stored[1]) if stored else None
