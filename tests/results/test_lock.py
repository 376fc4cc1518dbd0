"""A results folder has one writer."""

import errno
import fcntl
import json
import os
import socket
import threading
import time

import pytest

from orchestrator.errors import InputError
from orchestrator.results import lock
from orchestrator.results.folder import Folder
from orchestrator.results.lock import locked


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


@pytest.fixture
def bucket():
    folder = Folder("mock:///bucket")
    folder._fs.create_dir("bucket")
    folder._root = "bucket"
    return folder


def lease(host="elsewhere", pid=1, age_s=0):
    return json.dumps({"host": host, "pid": pid, "run": "other", "renewed_at": time.time() - age_s}).encode()


def has_one_writer(folder):
    with locked(folder), pytest.raises(InputError, match="another run"), locked(folder):
        pass
    with locked(folder):
        return folder.exists(".lease")


def test_one_writer_at_a_time(tmp_path, bucket):
    assert has_one_writer(Folder(tmp_path / "new"))
    assert has_one_writer(bucket)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_one_writer_at_a_time_on_a_mount_with_no_locks(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert has_one_writer(Folder(tmp_path))


def test_a_lock_that_excludes_only_this_machine_does_not_let_two_nodes_write(tmp_path):
    (tmp_path / ".lease").write_bytes(lease(host="another node"))
    with pytest.raises(InputError, match="another run"), locked(Folder(tmp_path)):
        pass
    (tmp_path / ".lease").write_bytes(lease(host=socket.gethostname(), pid=os.getppid()))  # killed; its pid is reused
    with locked(Folder(tmp_path)):
        pass
    assert not (tmp_path / ".lease").exists()


def test_a_release_that_calls_flock_itself_is_excluded_both_ways(tmp_path):
    with (tmp_path / ".lock").open("a") as theirs:
        with locked(Folder(tmp_path)), pytest.raises(BlockingIOError):
            fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(InputError, match="another run"), locked(Folder(tmp_path)):
            pass


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / ".lock").mkdir()
    with pytest.raises(InputError, match="cannot be written"), locked(Folder(tmp_path)):
        pass


@pytest.mark.parametrize("holder", [{"age_s": lock.LEASE_S + 1}, {"host": socket.gethostname(), "pid": 2**30}])
def test_a_stale_or_dead_runs_lease_is_taken_over(bucket, holder):
    bucket.write(".lease", lease(**holder))
    with locked(bucket):
        assert json.loads(bucket.read(".lease"))["pid"] == os.getpid()


def test_of_two_that_start_together_the_earlier_gives_way(bucket, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: bucket.write(".lease", lease()))
    with pytest.raises(InputError, match="another run"), locked(bucket):
        pass


def test_a_lease_is_renewed(bucket, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_S", 0.01)
    renewed = threading.Event()
    with locked(bucket):
        monkeypatch.setattr(Folder, "write", lambda *_: renewed.set())
        assert renewed.wait(5)
