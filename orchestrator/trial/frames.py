"""Tells the user's code from ours, a library's and Python's."""

import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

PACKAGE = str(Path(__file__).parent.parent)
_PYTHON = str(Path(os.__file__).parent)
_NOT_USERS = (PACKAGE, _PYTHON, "<")
_INSTALLED = re.compile(r".*/(site|dist)-packages/")


def is_users(filename: str) -> bool:
    """Return whether a frame from this file runs the user's own code."""
    if filename.startswith(_NOT_USERS):
        return False
    return "/site-packages/" not in filename and "/dist-packages/" not in filename


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame, and then each of its callers."""
    while frame:
        yield frame
        frame = frame.f_back


def current_stack() -> Iterator[FrameType]:
    """Return the frames of the caller and of its callers, the innermost first."""
    return outward(sys._getframe(1))  # noqa: SLF001 (documented)


def users_frames(frames: Iterable[FrameType] | None = None) -> list[FrameType]:
    """Return those of the frames that run the user's code. By default, look at the present stack."""
    frames = current_stack() if frames is None else frames
    return [frame for frame in frames if is_users(frame.f_code.co_filename)]


def is_installed(filename: str) -> bool:
    """Return whether a file belongs to an installed package other than this one."""
    return not filename.startswith(PACKAGE) and bool(_INSTALLED.match(filename))


@functools.cache
def short_name(filename: str, folder: Path) -> str:
    """Name a file of the user's from `folder`, and any other by its module's path, such as `torch/optim/adam.py`."""
    if filename and is_users(filename):
        return os.path.relpath(filename, folder)
    return _INSTALLED.sub("", filename).removeprefix(f"{_PYTHON}/")
