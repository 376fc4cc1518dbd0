"""Proofs that a remedy is right for the whole run, made in a surveyed rank from the user's source and live objects.

A survey sees a few steps, so it can only show that a change is wrong. A proof reads all the code that may still run,
and accepts only what it knows to be harmless. Each proof yields its obstacles, and holds if there is none.
"""

import traceback
from collections.abc import Iterator

from orchestrator.spec.tuning import PROVED, Finding


def attempt(obstacles: Iterator[str | Finding]) -> Finding:
    """Return a proof's first obstacle as a finding, or `PROVED` if it yields none. An exception is "unproved"."""
    try:
        first = next(obstacles, PROVED)
    except Exception as error:
        traceback.print_exc()  # into the trial's log
        return Finding("unproved", f"the script could not be analysed ({type(error).__name__})")
    return first if isinstance(first, Finding) else Finding("unproved", first)
