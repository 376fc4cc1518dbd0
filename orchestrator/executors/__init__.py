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
    """Runs trials on a machine or cluster.

    Calls block. `restart` and `close` may come from another thread, and end the call that is in flight.
    """

    def nodes(self) -> list[ClusterNode]: ...

    def prepare(self, trials: Sequence[Trial[Any]], files: Sequence[Path], wait_s: float) -> None:
        """Reserve the trials' resources, send the user's `files` to their nodes, and import the frameworks.

        Raise `Busy` if the resources are not granted within `wait_s`.
        """

    def run(self, trial: Trial[R_co]) -> R_co:
        """Run the trial where it is placed. Raises `Lost` if a worker or a node goes away."""

    def restart(self) -> None:
        """Release all workers and connections and start afresh, after the executor has stopped answering."""

    def log(self) -> str:
        """Return what the executor itself has printed."""

    def close(self) -> None: ...


class Lost(Exception):
    """A worker or a node went away. The trial says nothing about the job, and can be tried again."""


class Busy(Exception):
    """The cluster has not granted the reservation yet. The request stands, and the same call waits on."""


def classified(error: BaseException) -> Exception:
    """Return the exception to raise for `error`: itself if it is one of ours, else a full-disk or a bug report."""
    if isinstance(error, Lost | Busy | OrchestratorError):
        return error
    try:
        check_room()
    except OrchestratorError as full:
        return full
    details = "".join(traceback.format_exception(error))[-3000:]
    return OrchestratorError(f"This is a bug in scaling-orchestrator, not in your job or cluster:\n{details}")
