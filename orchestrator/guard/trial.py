"""The node's side of the guard: what it tells a trial's processes beforehand, and what it clears up afterwards."""

import contextlib
import math
import os
import pickle
import re
import shutil
import socket
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from orchestrator.guard import caches, findings, overlay, surroundings
from orchestrator.guard.plan import SHARED_MEMORY
from orchestrator.guard.surroundings import Surroundings, plain_address
from orchestrator.spec.host import Host

RAYS_DAEMONS = ("gcs_server", "raylet")


def this_host(with_ray: bool = False) -> Host:
    """Return this machine's addresses, and the listening sockets that are not a trial's.

    With `with_ray`, Ray's own servers count as the trial's. That is for a job whose Ray workers are guarded too.
    """
    addresses = {
        plain_address(entry.address)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }
    rays = _sockets_of_ray() if with_ray else set()
    return Host(frozenset(addresses), frozenset(one for one in surroundings.listening() if one.inode not in rays))


class TrialGuard:
    """Prepares the guard's files before each of a node's trials, and reads and clears up after it."""

    def __init__(self, scratch: Path, cache_layer: Path) -> None:
        self.scratch, self.cache_layer = scratch, cache_layer
        self.begin()  # A launcher's imports come before any trial.

    def begin(self, others: Sequence[Host] = (), with_ray: bool = False) -> None:
        """Record what is already there, and so not the trial's. `others` are the trial's other nodes."""
        abstract = re.findall(rb" (@.*)", Path("/proc/net/unix").read_bytes())
        now = Surroundings(
            time.time_ns(),
            this_host(with_ray),
            tuple(others),
            frozenset(map(os.fsdecode, abstract)),
            frozenset(entry.name for entry in SHARED_MEMORY.glob("*")),
        )
        draft = self.scratch / f"{surroundings.FILE}.partial"
        draft.write_bytes(pickle.dumps(now))
        draft.replace(self.scratch / surroundings.FILE)
        findings.clear(self.scratch)

    def stopped(self) -> list[str]:
        """Return a sentence for each connection that was stopped. The trial cannot go on after one."""
        return findings.read(self.scratch, "stopped")

    def held(self) -> list[str]:
        """Return a sentence for each host to which writes were held back."""
        return findings.read(self.scratch, "held")

    def end(self, training_since: float | None) -> None:
        """Remove the trial's new entries of /dev/shm, and what it wrote to caches during training.

        `training_since` is the wall-clock time at which its first step ended, or None if it made no step.
        """
        for path in map(Path, findings.read(self.scratch, "made")):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                with contextlib.suppress(OSError):
                    path.unlink()
        shutil.rmtree(self.cache_layer / overlay.CACHE_WORK, ignore_errors=True)
        # A data set that fetches its shards as it goes fills its cache during training.
        if not training_since or (self.scratch / findings.LAST_DOWNLOAD).stat().st_mtime > training_since:
            training_since = math.inf
        caches.keep_only_downloads(self.cache_layer, training_since)


def _sockets_of_ray() -> set[int]:
    """Return the inodes of the sockets that Ray's daemons, agents and workers hold."""
    inodes = set()
    for daemon in psutil.process_iter(["name"]):
        if daemon.info["name"] in RAYS_DAEMONS:
            with contextlib.suppress(psutil.Error):
                for process in (daemon, *daemon.children(recursive=True)):
                    inodes |= _sockets_of(process.pid)
    return inodes


def _sockets_of(pid: int) -> set[int]:
    inodes = set()
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            match = re.fullmatch(r"socket:\[(\d+)\]", str(descriptor.readlink()))
            if match:
                inodes.add(int(match[1]))
    return inodes
