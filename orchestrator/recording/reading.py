"""Parses one rank's file, as far as it is whole."""

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.errors import InputError
from orchestrator.recording import format

_HEAD_BYTES = 1 << 16
_NUMPY_CODES = {"d": "<f8", "f": "<f4", "e": "<f2", "I": "<u4", "H": "<u2", "?": "?"}


def _dtype(layout: struct.Struct, fields: tuple[str, ...]) -> np.dtype:
    return np.dtype([(name, _NUMPY_CODES[code]) for name, code in zip(fields, layout.format[1:], strict=True)])


STEP = _dtype(format.STEP, format.StepRow._fields)
WINDOW = _dtype(format.WINDOW, format.WindowRow._fields)
SAMPLED = _dtype(format.SAMPLED, format.SampledRow._fields)


@dataclass(frozen=True, eq=False)
class RankFile:
    facts: dict[str, Any]
    steps: np.ndarray
    windows: np.ndarray
    sampled: np.ndarray
    window_of: np.ndarray
    """For each row of `sampled`, its index in `windows`."""


def files_in(folder: Path) -> list[Path]:
    return sorted((folder / format.RANKS).glob(f"*{format.SUFFIX}"))


def first_facts(path: Path) -> dict[str, Any]:
    """Return the facts at the start of a file, which say whose it is. They are empty if it was cut before them."""
    return read(path, _HEAD_BYTES).facts


def read(path: Path, most_bytes: int = -1) -> RankFile:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if not data.startswith(format.MAGIC) and not format.MAGIC.startswith(data.rstrip(b"\0")):
        raise InputError(f"{path}: is no rank's file of a record, or one of a later version. Remove it, or upgrade.")

    facts: dict[str, Any] = {name: [] for name in format.ADDING_UP}
    steps, windows, sampled = [], [], []
    for kind, payload in _frames(data):
        if kind == format.STEPS and not len(payload) % STEP.itemsize:
            steps.append(payload)
        elif kind == format.SAMPLES and _is_window(payload):
            windows.append(payload[: WINDOW.itemsize])
            sampled.append(payload[WINDOW.itemsize :])
        elif kind != format.FACTS or not _add_facts(facts, payload):
            break  # A node that crashes can leave zeros, or part of a frame.
    rows_in_window = np.array([len(rows) // SAMPLED.itemsize for rows in sampled], int)
    return RankFile(
        facts if "job" in facts else {},
        _while_in_order(np.frombuffer(b"".join(steps), STEP)),
        np.frombuffer(b"".join(windows), WINDOW),
        np.frombuffer(b"".join(sampled), SAMPLED),
        np.repeat(np.arange(len(windows)), rows_in_window),
    )


def _frames(data: bytes) -> Iterator[tuple[int, bytes]]:
    unpack, header_bytes = format.FRAME.unpack_from, format.FRAME.size
    end = len(format.MAGIC)
    while end + header_bytes <= len(data):
        kind, length = unpack(data, end)
        start = end + header_bytes
        end = start + length
        if end <= len(data):
            yield kind, data[start:end]


def _is_window(payload: bytes) -> bool:
    rows_bytes = len(payload) - WINDOW.itemsize
    return rows_bytes >= 0 and not rows_bytes % SAMPLED.itemsize


def _add_facts(facts: dict[str, Any], payload: bytes) -> bool:
    """Add a frame's facts to those so far, and return whether it could be read."""
    try:
        given = dict(json.loads(payload))
    except (ValueError, TypeError):
        return False
    for name, value in given.items():
        if name in format.ADDING_UP:
            facts[name] += value
        else:
            facts[name] = value
    return True


def _while_in_order(steps: np.ndarray) -> np.ndarray:
    """Return the steps before the first that cannot be one, as where a frame's end was never written."""
    is_sound = (np.diff(steps["end_s"], prepend=0) >= 0) & (steps["steps"] > 0)
    return steps if is_sound.all() else steps[: is_sound.argmin()]
