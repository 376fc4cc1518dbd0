"""What a test needs from the machine: its absence is a skip for users, and a failure in CI."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def require(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
