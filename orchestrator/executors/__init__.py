"""Where trials run: on this machine (`local`), or on a Ray cluster (`ray`)."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from orchestrator.errors import OrchestratorError
from orchestrator.node.scratch import check_room
from orchestrator.spec.placement import ClusterNode
from orchestrator.trial.trial import R_co, Trial


class Executor(Protocol):
    """Calls block. `restart` and `close` may come from another thread, and end the call that is in flight."""

    def nodes(self) -> list[ClusterNode]: ...

    def prepare(self, trials: Sequence[Trial[Any]], files: Sequence[Path], wait_s: float) -> None:
        """Hold what these trials need, send the user's `files` along, and import the frameworks. Raises `Busy`."""

    def run(self, trial: Trial[R_co]) -> R_co:
        """Run the trial where it is placed. Raises `Lost` if a worker or a node goes away."""

    def restart(self) -> None:
        """Give up all that it holds, which no longer answers."""

    def log(self) -> str:
        """Return what the executor itself has printed."""

    def close(self) -> None: ...


class Lost(Exception):
    """A worker or a node went away. The trial says nothing about the job, and can be tried again."""


class Busy(Exception):
    """The cluster has not granted the reservation yet. The request stands, and the same call waits on."""


def classified(error: BaseException) -> Exception:
    """Classify an executor's exception: a lost node, a full disk, the user's mistake, or our own bug."""
    if isinstance(error, Lost | Busy | OrchestratorError):
        return error
    try:
        check_room()
    except OrchestratorError as full:
        return full
    details = "".join(traceback.format_exception(error))[-3000:]
    return OrchestratorError(f"This is a bug in scaling-orchestrator, not in your job or cluster:\n{details}")
