"""Where trials run: on this machine (`local`), or on a Ray cluster (`ray`)."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from orchestrator.errors import OrchestratorError
from orchestrator.node.scratch import check_room
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.result import TrialResult
from orchestrator.trial.trial import Trial


class Executor(Protocol):
    """Calls block. `restart` and `close` may come from another thread, and end the call that is in flight."""

    def nodes(self) -> list[ClusterNode]: ...

    def prepare(self, trials: Sequence[Trial], files: Sequence[Path], wait_s: float) -> None:
        """Hold what these trials need, send the user's `files` along, and import the frameworks. Raises `Busy`."""

    def run(self, trial: Trial) -> TrialResult:
        """Raises `Lost`."""

    def restart(self) -> None:
        """Give up all that it holds, which no longer answers."""

    def log(self) -> str:
        """What it has printed itself."""

    def close(self) -> None: ...


class Lost(Exception):
    """A worker or a node went away. The trial says nothing about the job, and can be tried again."""


class Busy(Exception):
    """The cluster has not granted the reservation yet. The request stands, and the same call waits on."""


def explained(error: BaseException) -> Exception:
    """An executor's failure, laid at the right door: the cluster's, the disk's, the user's or ours."""
    if isinstance(error, Lost | Busy | OrchestratorError):
        return error
    try:
        check_room()
    except OrchestratorError as full:
        return full
    details = "".join(traceback.format_exception(error))[-3000:]
    return OrchestratorError(f"This is a bug in scaling-orchestrator, not in your job or cluster:\n{details}")
