"""Rank 0 alone, in a process group that claims the other ranks and takes the time that their links would."""

from pkgutil import resolve_name
from typing import Any

from orchestrator.node.child import Reporter
from orchestrator.trial.trial import Process


def install(process: Process, reporter: Reporter) -> Any:
    """The `Stage`, if this is a rehearsal. Only then is torch imported."""
    return resolve_name(f"{__name__}.stage:Stage")(process, reporter) if process.rehearses else None
