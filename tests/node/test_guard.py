"""The kernel keeps every kind of write from the user's files."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from orchestrator.node.guard import CHOICE, WRITABLE, writable

from orchestrator.node import overlay
from orchestrator.node.combine import combine
from orchestrator.spec.trial import SCRIPT_TASK, Trial
from tests.needs import require

ROUTES = """
import ctypes, os, shutil, subprocess, torch, numpy, pyarrow, pyarrow.parquet
from pathlib import Path
libc = ctypes.CDLL(None)
routes = [
    lambda path: Path(path).resolve().write_text("changed"),
    lambda path: torch.jit.trace(torch.nn.Linear(4, 1), torch.ones(1, 4)).save(path),
    lambda path: pyarrow.parquet.write_table(pyarrow.table({"a": [1]}), path),
    lambda path: numpy.memmap(path, mode="r+").fill(0),
    lambda path: subprocess.run(f"echo changed >> {path}", shell=True, check=True),
    lambda path: libc.truncate(path.encode(), 0),
    lambda path: libc.unlink(path.encode()),
    lambda path: libc.rename(path.encode(), f"{path}.moved".encode()),
    lambda path: (libc.link(path.encode(), f"{path}.hard".encode()), os.system(f"echo changed > {path}.hard")),
    lambda path: shutil.rmtree(Path(path).resolve().parent),
]
for place in ("inside", "../beside", "linked", OUTSIDE):
    for number, route in enumerate(routes):
        try:
            route(f"{place}/{number}")
        except Exception as error:
            print("REFUSED", place, number, error)
Path(os.environ["HF_HOME"], "model").write_text("downloaded")
"""
TRAIN = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
while True:
    model(torch.ones(2, 4)).mean().backward(); optimizer.step()
"""


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def run(node, tmp_path):
    def run(source, **env):
        (tmp_path / "files/project/train.py").write_text(source + TRAIN)
        node.code_dir, before = tmp_path / "files/project", snapshot(tmp_path / "files")
        trial = Trial(script=("train.py",), task=SCRIPT_TASK, batch_per_worker=0, seconds=0.05, env=env)
        return combine(trial, node.run_alone(trial)), snapshot(tmp_path / "files") == before

    for place in ("project/inside", "beside", "target", "outside"):
        (tmp_path / "files" / place).mkdir(parents=True)
        for number in range(10):
            (tmp_path / "files" / place / str(number)).write_bytes(b"weights" * 20_000)
    (tmp_path / "files/project/linked").symlink_to(tmp_path / "files/target")
    return run


@pytest.mark.parametrize("guard", ["overlay", "landlock", "none"])
def test_no_route_changes_a_file_and_caches_stay_writable(run, tmp_path, guard):
    """With no guard, the same script does change them."""
    env = {} if guard == "overlay" else {CHOICE: guard}
    setting = f"import os; OUTSIDE = {str(tmp_path / 'files/outside')!r}"
    result, unchanged = run(setting + ROUTES, HF_HOME=str(tmp_path / "cache"), **env)
    assert (result.status, unchanged) == ("ok", guard != "none"), result.log
    assert (tmp_path / "cache/model").read_text() == "downloaded"
    assert guard == "none" or ("REFUSED" in result.log) == (guard == "landlock"), result.log


def test_a_refused_write_names_the_path_and_the_way_out(run, tmp_path):
    path = tmp_path / "files/outside/0"
    source = f"import pyarrow; pyarrow.OSFile({str(path)!r}, 'w')"
    result, unchanged = run(source, **{CHOICE: "landlock"})
    headline = result.error.partition("\n")[0]
    assert (result.status, unchanged, str(path) in headline, WRITABLE in headline) == ("failed", True, True, True)
    result, unchanged = run(
        f"import os; os.environ[{WRITABLE!r}]\n{source}", **{CHOICE: "landlock", WRITABLE: str(path.parent)}
    )
    assert (result.status, unchanged) == ("ok", False)


def test_a_user_who_is_not_root_gets_an_overlay_that_ranks_share():
    require(os.geteuid() == 0 and Path("/usr/bin/python3").exists(), "needs root, and a Python that any user can run")
    code = """
import os, overlay, pathlib
home = pathlib.Path.cwd()
first, written = os.pipe()
if rank := os.fork():
    os.read(first, 1)
assert overlay.enter(home.parent / "scratch", home, [])
with open("log", "a") as log:
    log.write(" more")
os.write(written, b"1")
print(open("log").read()) if rank else __import__("time").sleep(5)
"""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("project", "scratch"):
            Path(folder, name).mkdir()
        shutil.copy(overlay.__file__, home := Path(folder, "project"))
        (home / "log").write_text("before")
        subprocess.run(["chown", "-R", "1234:1234", folder], check=True)
        user = {"user": 1234, "group": 1234, "extra_groups": [], "env": {"HOME": str(home)}, "cwd": home}
        with subprocess.Popen(["/usr/bin/python3", "-Bc", code], stdout=subprocess.PIPE, text=True, **user) as ranks:
            assert (ranks.stdout.readline(), (home / "log").read_text()) == ("before more more\n", "before")


def test_of_a_cache_that_holds_other_work_only_the_libraries_folders_are_writable(tmp_path_factory, monkeypatch):
    disk = tmp_path_factory.mktemp("disk")
    for name in ("hub", "runs"):
        (disk / name).mkdir()
    monkeypatch.setenv("HF_HOME", str(disk))
    assert [path for path in writable(Path("/nowhere")) if path.is_relative_to(disk)] == [disk / "hub"]
