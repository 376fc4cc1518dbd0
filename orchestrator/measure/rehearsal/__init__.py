"""Rank 0 alone, in a process group that claims the other ranks and takes the time that their links would."""

from typing import TYPE_CHECKING

from orchestrator.node.child import Reporter
from orchestrator.spec.trial import Process

if TYPE_CHECKING:
    from orchestrator.measure.rehearsal.stage import Stage


def install(process: Process, reporter: Reporter) -> "Stage | None":
    if not process.rehearses:
        return None
    from orchestrator.measure.rehearsal.stage import Stage  # It imports torch.

    return Stage(process, reporter)
