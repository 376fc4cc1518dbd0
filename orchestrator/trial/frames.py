"""Tells the user's code from ours, a library's and Python's."""

import os
from pathlib import Path

PACKAGE = str(Path(__file__).parent.parent)
_NOT_USERS = (PACKAGE, str(Path(os.__file__).parent), "<")


def is_users(filename: str) -> bool:
    """Return whether a frame from this file runs the user's own code."""
    if filename.startswith(_NOT_USERS):
        return False
    return "/site-packages/" not in filename and "/dist-packages/" not in filename
