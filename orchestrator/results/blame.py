"""Turns finished sites and call trees into the rows of `blamed.parquet` and `stacks.parquet`, and back."""

import json
from collections import defaultdict
from typing import Any

import pandas as pd

from orchestrator.results.stored_notes import note_of
from orchestrator.secrets import redact, redact_lines
from orchestrator.spec.call_tree import Frame, Stack
from orchestrator.spec.note import Word
from orchestrator.spec.site import Site


def site_row(point_id: str, site: Site, word: Word) -> dict[str, Any]:
    """Return a site's row of `blamed.parquet`, with its notes as sentences and without secrets."""
    [code] = redact_lines([site.code])
    fix = redact(word(site.fix)) if site.fix else None
    return vars(site) | {"point_id": point_id, "code": code, "what": redact(word(site.what)), "fix": fix}


def sites_by_point(blamed: pd.DataFrame) -> dict[str, list[Site]]:
    sites = defaultdict(list)
    for row in blamed.astype(object).where(blamed.notna(), None).to_dict("records"):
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
