"""The layout of a record: a folder with one file for each rank and start, which is only ever appended to.

A file is `MAGIC`, and then frames: a kind, a length and that many bytes. A reader stops at a frame that is not whole,
so a file can be read while it grows, and after its writer was killed. Times are seconds since the process started.

- `FACTS` is a JSON object. A later value replaces an earlier one, but for the lists in `ADDING_UP`.
- `STEPS` holds one `STEP` for each step.
- `SAMPLES` holds a `WINDOW` of steps, and then a `SAMPLED` for each line that its stack samples were charged to.
"""

import json
import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

VERSION = 1
MAGIC = b"orchestrator record %d\n" % VERSION
RANKS = "recorded-ranks"
"""The subfolder with the ranks' files, by which a record is recognised."""
SUFFIX = ".rec"

FACTS, STEPS, SAMPLES = range(1, 4)
ADDING_UP = ("lines", "source", "traced")
FRAME = struct.Struct("<BI")


class StepRow(NamedTuple):
    end_s: float
    samples: int
    tokens: int
    validation_s: float
    wait_s: float
    checkpoint_s: float
    """From the stack samples, and so only as exact as their interval."""
    generation_s: float
    lead_s: float
    """From the end of the last step to the first backward pass, before which ranks do not wait for gradients. Or 0."""
    steps: int
    """One compiled call can hold several."""
    new_epoch: bool


class WindowRow(NamedTuple):
    first_step: int
    steps: int
    plain_steps: int
    """Those with no pause, validation, checkpoint or start of an epoch. The next three cover only these."""
    samples: int
    sampled_s: float
    waiting_s: float
    """In calls that can wait for another rank."""


class LineRow(NamedTuple):
    """An entry of the facts' `lines`."""

    file: str
    line: int
    kind: str
    stage: str | None = None
    innermost: bool = True
    """Whether it does the work itself, and is not only the caller of a line that does."""
    library: bool = False


class SampledRow(NamedTuple):
    line: int
    """Its index in the facts' `lines`."""
    plain: bool
    seconds: float


STEP = struct.Struct("<dIIfeeeeH?")
LONGEST_HALF_S = 65504.0
"""The most that a half-precision field holds. Its error is under 0.1%."""
WINDOW = struct.Struct("<IIIIff")
SAMPLED = struct.Struct("<H?f")
MOST_LINES = 2**16


def frame(kind: int, payload: bytes) -> bytes:
    return FRAME.pack(kind, len(payload)) + payload


def facts_frame(facts: dict[str, Any]) -> bytes:
    return frame(FACTS, json.dumps(facts, separators=(",", ":")).encode())


def is_record(folder: Path) -> bool:
    return os.path.isdir(folder / RANKS)  # noqa: PTH112 (pathlib raises for a name that is too long)


def records_in(location: str) -> list[str]:
    """Return this folder if it is a record, or else its subfolders if all of them are, as with one for each task."""
    folder = Path(os.path.expanduser(location))  # noqa: PTH111 (pathlib raises for an unknown user)
    if is_record(folder):
        return [location]
    try:
        inner = sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and not entry.name.startswith("."))
    except (OSError, ValueError):
        return []
    if not all(is_record(folder / name) for name in inner):
        return []
    return [f"{location.rstrip('/')}/{name}" for name in inner]


def traces_in(folder: Path, processes: int, step: int) -> Path:
    """Return the folder for the ranks' traces of one step."""
    return folder / "traces" / f"{processes}-ranks-step-{step}"
