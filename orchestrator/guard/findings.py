"""What the guard saw during a trial. Any of the trial's processes appends to one file, which the node reads."""

import json
from pathlib import Path
from typing import Literal

Kind = Literal["stopped", "held", "made", "resolved"]
"""A connection that was stopped, a write that was held back, an entry of shared memory, and a host's address."""

FILE = "findings.jsonl"
LAST_DOWNLOAD = "last-download"


def record(scratch: Path, kind: Kind, text: str) -> None:
    """Append a finding to the file in `scratch`, unless it is there already."""
    if text not in read(scratch, kind):
        with (scratch / FILE).open("a") as file:
            file.write(json.dumps([kind, text]) + "\n")


def read(scratch: Path, kind: Kind) -> list[str]:
    """Return the distinct findings of one kind, oldest first."""
    whole_lines = (scratch / FILE).read_text().split("\n")[:-1]
    return list(dict.fromkeys(text for its_kind, text in map(json.loads, whole_lines) if its_kind == kind))


def clear(scratch: Path) -> None:
    (scratch / FILE).write_text("")
    (scratch / LAST_DOWNLOAD).touch()
