"""How a launcher and its trials are guarded. It is decided once, and every process that they start can read it."""

import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from orchestrator.guard.mounts import Mount

CHOICE = "ORCHESTRATOR_FILE_GUARD"
"""`landlock` or `none`, to do without the better guards."""
WRITABLE = "ORCHESTRATOR_WRITABLE"
"""Folders that trials may really write to, joined by colons."""
REACHABLE = "ORCHESTRATOR_REACHABLE"
"""Hosts that trials may really change, or reach by a route that cannot be checked, joined by commas."""
VARIABLES = (CHOICE, WRITABLE, REACHABLE)

PLAN = "ORCHESTRATOR_GUARD_PLAN"
TRIAL_SCRATCH = "ORCHESTRATOR_GUARD_TRIAL"
REDIRECTED_FROM = "ORCHESTRATOR_GUARD_FOLDER"
"""The trial's working folder, if Python's writes are redirected."""
CONFINES_ITSELF = "ORCHESTRATOR_GUARD_SELF"
"""Set for a Python that will call `confine`, so that it does not also get hooks from a plan that it has inherited."""
SHARED_MEMORY = Path("/dev/shm")

Kind = Literal["mounts", "landlock", "none"]


@dataclass
class Plan:
    """Records which kind of guard a launcher has, and what its trials may write and reach."""

    kind: Kind
    scratch: Path
    """The node's scratch folder."""
    cache_layer: Path
    """Where writes to caches are kept until the sweep ends."""
    writable: list[Path]
    """All that is really written to, the two folders above included."""
    reachable: list[str] = field(default_factory=list)
    refusal: str | None = None
    """Why the user's code must not run here."""
    mounts: dict[Path, Mount] = field(default_factory=dict)
    """The mounts as they were before the launcher made them read-only."""
    overlaid_caches: dict[Path, Path] = field(default_factory=dict)
    """For each cache that gets an overlay, the folder that takes its writes."""
    viewed_caches: list[Path] = field(default_factory=list)
    users_temporary_folder: str | None = None

    def publish(self) -> None:
        """Save the plan to scratch and name the file in the environment, so that `current` finds it in children."""
        path = self.scratch / f"plan-{os.getpid()}.pickle"
        path.write_bytes(pickle.dumps(self))
        os.environ[PLAN] = str(path)


def current() -> Plan:
    """Load the plan that this process or an ancestor published."""
    plan: Plan = pickle.loads(Path(os.environ[PLAN]).read_bytes())
    return plan


def refusal(place: str) -> str:
    """Return the error message for a machine, named by `place`, that has no guard."""
    return (
        f"There is no guard on {place}, so your code could overwrite your files or change other machines. A guard "
        "needs mount namespaces or Landlock, and seccomp's user notification. "
        f"To run it all the same, set {CHOICE}=none."
    )
