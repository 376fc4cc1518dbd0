"""One run at a time writes a results folder."""

import contextlib
import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator

import psutil

from orchestrator.errors import InputError, OrchestratorError
from orchestrator.guard import mounts
from orchestrator.results.folder import Folder

NAME = ".lock"
LEASE = ".lease"
RENEW_S = 10
LEASE_S = 45


@contextlib.contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """Keep other runs from writing the folder during the block, or raise if one already does.

    A file lock excludes this machine's runs. On a shared disk that may be all that it does, and behind a URI there is
    none, so a lease is held too.
    """
    with contextlib.ExitStack() as held:
        alone_here = held.enter_context(_file_lock(folder)) if folder.local_path else False
        held.enter_context(_lease(folder, alone_here))
        yield


@contextlib.contextmanager
def _file_lock(folder: Folder) -> Iterator[bool]:
    """Hold an `flock` on the folder, and yield False if its file system has no locks. Raise if it is taken."""
    assert folder.local_path
    path = folder.local_path / NAME
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    except OSError as error:
        raise InputError(f"{folder}: cannot be written: {error.strerror}. Choose another --output.") from None
    with file, contextlib.ExitStack() as held:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A process forked meanwhile would keep it.
        except BlockingIOError:
            raise _taken(folder) from None
        except OSError:  # Some NFS and Lustre mounts have no locks.
            granted = False
        else:
            granted = True
        yield granted


@contextlib.contextmanager
def _lease(folder: Folder, alone_here: bool) -> Iterator[None]:
    """Hold a lease: a file that a thread keeps renewing. Another run may take it only once it is stale.

    `alone_here` says that a file lock already excludes this machine's other runs.
    """
    me = {"host": socket.gethostname(), "pid": os.getpid(), "run": secrets.token_hex(8)}
    released = threading.Event()

    def renew() -> None:
        folder.write(LEASE, json.dumps(me | {"renewed_at": time.time()}).encode())

    def keep() -> None:
        while not released.wait(RENEW_S):
            with contextlib.suppress(OrchestratorError):  # The run's own next write reports an outage.
                renew()

    if _is_leased(folder, alone_here):
        raise _taken(folder, f" If that run was killed, try again in {LEASE_S} s.")
    renew()
    if not (alone_here and _is_on_a_local_disk(folder)):
        time.sleep(0.5)  # Of two that start together, the later writer wins.
    if json.loads(folder.read(LEASE))["run"] != me["run"]:
        raise _taken(folder)
    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        released.set()
        keeper.join()
        with contextlib.suppress(OSError):
            folder.delete(LEASE)


def _is_leased(folder: Folder, alone_here: bool) -> bool:
    """Return whether a run that may still be alive has renewed the lease lately."""
    if not folder.exists(LEASE):
        return False
    holder = json.loads(folder.read(LEASE))
    if holder["host"] == socket.gethostname() and (alone_here or not psutil.pid_exists(holder["pid"])):
        return False
    return bool(time.time() - holder["renewed_at"] < LEASE_S)


def _is_on_a_local_disk(folder: Folder) -> bool:
    assert folder.local_path
    return mounts.type_at(folder.local_path.resolve(), mounts.table()) in mounts.BEAR_AN_OVERLAY


def _taken(folder: Folder, more: str = "") -> InputError:
    return InputError(f"{folder}: another run is writing this folder. Wait for it, or choose another --output.{more}")
