"""Temporary folders that are removed with their processes, at the latest by the next run if this one is killed."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from pathlib import Path

import psutil

from orchestrator.errors import OrchestratorError

PREFIX = "so-"
LOCK = ".orchestrator-scratch"
FULL_BYTES = 2**20
"""A disk with less room than this counts as full."""


class Scratch:
    """A temporary folder. Its maker holds a lock in it, which the kernel lets go of however that process ends."""

    def __init__(self, for_sockets: bool = False) -> None:
        remove_abandoned()
        # The path of a Unix socket is limited to about 100 bytes, and Ray adds a long name.
        too_long = for_sockets and len(tempfile.gettempdir()) >= 20
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir="/tmp" if too_long else None)).resolve()
        # The lock gets its name only once it is held, so that no other run finds it free.
        unnamed_lock = self.path / "new"
        self._lock = unnamed_lock.open("w")
        print(socket.gethostname(), end="", file=self._lock, flush=True)
        with contextlib.suppress(OSError):  # On a mount with no locks it is never taken for abandoned.
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            unnamed_lock.rename(self.path / LOCK)
        self.env = {_mark(self.path): "1"}
        """A process that is started with this, and all that it starts, ends with the folder."""

    def close(self) -> None:
        remove(self.path)
        self._lock.close()


def remove(path: Path) -> None:
    """Kill the processes that were started for a scratch folder, and delete it."""
    started = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if _mark(path) in process.environ():
                started |= {process, *process.children(recursive=True)}
    started.discard(psutil.Process())
    for process in started:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(started, timeout=0.2)
    shutil.rmtree(path, ignore_errors=True)


def remove_abandoned() -> None:
    """Remove the scratch folders, and their processes, that this user's killed runs left on this machine.

    On a shared disk a lock may exclude only processes of the same machine, so another's folders are left alone.
    """
    locks: set[Path] = set()
    for parent in (tempfile.gettempdir(), "/tmp"):
        locks.update(Path(parent).glob(f"{PREFIX}*/{LOCK}"))
    for lock in locks:
        with contextlib.suppress(OSError), lock.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if lock.stat().st_uid == os.getuid() and file.read() == socket.gethostname():
                remove(lock.parent)


def check_room() -> None:
    """Raise if the temporary disk is full. Call it after a failure, so that a full disk is not blamed on the job."""
    folder = tempfile.gettempdir()
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < FULL_BYTES:  # Some file systems tell no size.
        raise OrchestratorError(
            f"The temporary disk is full ({folder} on {socket.gethostname()}). Make room, or set TMPDIR. "
            "Finished trials are kept, and the same command measures the rest."
        )


def _mark(path: Path) -> str:
    """Name the environment variable that marks a process as started for this folder."""
    return f"ORCHESTRATOR_SCRATCH_{path.name.removeprefix(PREFIX)}"
