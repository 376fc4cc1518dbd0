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
from orchestrator.results.folder import Folder

NAME = ".lock"
RENEW_S = 10
LEASE_S = 45


def locked(folder: Folder) -> contextlib.AbstractContextManager[None]:
    return _file_lock(folder) if folder.local_path else _lease(folder)


@contextlib.contextmanager
def _file_lock(folder: Folder) -> Iterator[None]:
    """The kernel lets go of it however the process ends."""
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
            held.enter_context(_lease(folder))
        yield


@contextlib.contextmanager
def _lease(folder: Folder) -> Iterator[None]:
    """An object store has no locks, so the holder renews a file, and others wait for it to grow stale."""
    me = {"host": socket.gethostname(), "pid": os.getpid(), "run": secrets.token_hex(8)}
    released = threading.Event()

    def renew() -> None:
        folder.write(NAME, json.dumps(me | {"renewed_at": time.time()}).encode())

    def keep() -> None:
        while not released.wait(RENEW_S):
            with contextlib.suppress(OrchestratorError):  # The run's own next write reports an outage.
                renew()

    if folder.exists(NAME) and (written := folder.read(NAME)):  # The kernel's lock leaves an empty file.
        holder = json.loads(written)
        dead = holder["host"] == me["host"] and not psutil.pid_exists(holder["pid"])
        if not dead and time.time() - holder["renewed_at"] < LEASE_S:
            raise _taken(folder, f" If that run was killed, try again in {LEASE_S} s.")
    renew()
    time.sleep(0.5)  # Of two that start together, the later writer wins.
    if json.loads(folder.read(NAME))["run"] != me["run"]:
        raise _taken(folder)
    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        released.set()
        keeper.join()
        with contextlib.suppress(OSError):
            folder.delete(NAME)


def _taken(folder: Folder, more: str = "") -> InputError:
    return InputError(f"{folder}: another run is writing this folder. Wait for it, or choose another --output.{more}")
