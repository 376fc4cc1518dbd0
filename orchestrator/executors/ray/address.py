"""Which Ray cluster to use, found without importing Ray, and the environment of one that we start."""

import os
import site
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.node.environment import USER_HOME

NODE_ID = "ray.io/node-id"
"""The label by which work is pinned to a node."""


@dataclass(frozen=True)
class RayTarget:
    """The Ray cluster that a sweep runs on."""

    address: str | None
    """None for a private Ray."""
    origin: str = ""
    """Where the address came from, for messages."""

    def __str__(self) -> str:
        return f"the Ray cluster at {self.address} ({self.origin})" if self.address else "a private Ray on this machine"


def find(address: str | None) -> RayTarget:
    """Choose the cluster: by `--address`, `RAY_ADDRESS`, this program's `ray.init`, or `ray start`, in that order.

    With none of them, or with the address `local`, the sweep starts a private Ray.
    """
    given_by = {"--address": address, "RAY_ADDRESS": os.environ.get("RAY_ADDRESS")}
    for origin, given in given_by.items():
        if given == "local":
            return RayTarget(None)
        if given and given != "auto":
            _check(given, origin)
            return RayTarget(given, origin)
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return RayTarget(ray.get_runtime_context().gcs_address, "this program's ray.init")
    started = _address_left_by_ray_start()
    if started and _answers(started):
        return RayTarget(started, "left by ray start")
    if "auto" in given_by.values():
        raise InputError("The address is `auto`, and no Ray runs on this machine. Start one with `ray start --head`.")
    return RayTarget(None)


def _address_left_by_ray_start() -> str | None:
    """Read the address that `ray start` notes in its temporary folder, which is found as Ray finds it."""
    temp = os.environ.get("RAY_TMPDIR")
    if not temp and sys.platform == "linux":
        temp = os.environ.get("TMPDIR")
    note = Path(temp or "/tmp", "ray", "ray_current_cluster")
    return note.read_text().strip() if os.access(note, os.R_OK) else None


def private_environment(scratch: Path) -> dict[str, str]:
    """Return the variables for a private Ray that listens on loopback alone, and contacts nothing."""
    # Without this file in its HOME a head asks cloud metadata addresses where it is, usage statistics or no.
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(scratch),
        USER_HOME: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, the switch for loopback on Linux too
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",
    }


def _check(address: str, origin: str) -> None:
    """Refuse an address that is not a head's, or at which nothing listens."""
    if "://" in address:
        raise InputError(
            f"{origin} is {address}, which is not a head's own address, such as 10.0.0.1:6379. To reach a cluster "
            "through its Jobs address, use `orchestrator submit --address http://HOST:8265`."
        )
    if not _answers(address):
        raise InputError(
            f"Nothing answers at {address} ({origin}). Give the HOST:PORT that `ray start --head` printed, "
            "or no address, to start a private Ray."
        )


def _answers(address: str) -> bool:
    """Return whether something accepts connections at HOST:PORT."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True
