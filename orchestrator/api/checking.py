"""Checking a machine or a cluster."""

import contextlib
from typing import TYPE_CHECKING

from orchestrator.api.running import open_executor
from orchestrator.spec.note import Note

if TYPE_CHECKING:
    from orchestrator.runner.doctor import CheckUp


def doctor(*, address: str | None = None, ray: bool = True, self_test: bool = False) -> "CheckUp":
    """Describe each node, try its GPUs, and time the all-reduce. The keywords are the flags of `orchestrator doctor`.

    What does not work is among the answer's `warnings`, and makes its `ok` false.
    """
    with contextlib.closing(open_executor(address, ray)) as executor:
        from orchestrator.report.progress import ProgressDisplay
        from orchestrator.report.wording import worded
        from orchestrator.runner.doctor import check_up

        with ProgressDisplay() as progress:
            progress.say(Note("progress.using", executor=str(executor)))
            return worded(check_up(executor, progress, self_test))
