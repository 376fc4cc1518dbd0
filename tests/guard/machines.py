"""The machines that users have, each as a process of its own that runs trials.

Its folders are `home`, `project`, `beside`, and two mounts: `cluster`, of a type that is not known to bear an overlay,
and `dead`, which never answers. All lie in a folder that cannot be listed, as /home often does.
"""

import contextlib
import ctypes
import os
import pickle
import platform
import shutil
import struct
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import landlock

from orchestrator.guard import libc
from orchestrator.node.combine import combine
from orchestrator.node.node import Node
from tests.needs import ROOT, require
from tests.trials import make_trial

USER, PROJECT_GROUP = 1234, 5678
MOUNT, UNSHARE, LANDLOCK = {"x86_64": (165, 272, 444), "aarch64": (40, 97, 444)}[platform.machine()]
MISSING = {
    "mounts": [],
    "no-local-disk": [],
    "landlock": [MOUNT, UNSHARE],
    "linux-5.15": [MOUNT, UNSHARE],
    "none": [MOUNT, UNSHARE, LANDLOCK],
}
FIRST_LANDLOCK = "import landlock.plumbing\nlandlock.plumbing.landlock_abi_version = lambda: 1\n"
TRAIN = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
while True:
    model(torch.ones(2, 4)).mean().backward(); optimizer.step()
"""


@dataclass
class Machine:
    guard: str
    user: int
    top: Path
    process: subprocess.Popen

    def path(self, name):
        """As the tests reach it: the mounts are the machine's own."""
        return Path(f"/proc/{self.process.pid}/root{self.top / name}")

    def write(self, name, content, group=None):
        path = self.path(name)
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir()
                os.chown(folder, self.user, self.user if group is None else group)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        os.chown(path, self.user, self.user if group is None else group)

    def state(self):
        """All that is the user's: contents, modes, owners, times and attributes."""
        found = {}
        for top in ("home", "project", "beside", "cluster", "/dev/shm"):
            for path in (self.path(top), *self.path(top).rglob("*")):
                status = path.lstat()
                found[str(path)] = (status.st_mode, status.st_uid, status.st_gid)
                if path.is_file():
                    found[str(path)] += (path.read_bytes(), status.st_mtime_ns, os.listxattr(path))
        return found

    def run(self, source="", folder="project", then=TRAIN, **settings):
        """One trial of this source as train.py. It fails the test if anything of the user's has changed."""
        header = f"TOP = {str(self.top)!r}\n"
        self.write(f"{folder}/train.py", header + textwrap.dedent(source) + then)
        before = self.state()
        result = self.run_unchecked(folder, **settings)
        after = self.state()
        assert [path for path in before | after if before.get(path) != after.get(path)] == [], result.log
        return result

    def run_unchecked(self, folder="project", **settings):
        script = {} if "workload" in settings else {"words": ("train.py",), "batch_per_worker": 0}
        trial = make_trial(**{"seconds": 0.05, "timeout_s": 90} | script | settings)
        pickle.dump((trial, self.top / folder), self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def succeeds(self, *arguments, **settings):
        result = self.run(*arguments, **settings)
        assert result.status == "ok", f"{result.error}\n{result.log}"
        return result


@contextlib.contextmanager
def machine(guard, as_root):
    require(os.geteuid() == 0, "making another machine needs root")
    top, user = Path(tempfile.mkdtemp(prefix="machine-", dir="/tmp")), 0 if as_root else USER
    for name in ("home", "project", "beside", "cluster", "dead", "tmp", "site-packages"):
        (top / name).mkdir()
        os.chown(top / name, user, user)
    top.chmod(0o711)
    if guard == "linux-5.15":
        (top / "site-packages/sitecustomize.py").write_text(FIRST_LANDLOCK)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_"))} | {
        "HOME": str(top / "home"),
        "TMPDIR": str(top / "tmp"),
        "PYTHONPATH": f"{ROOT}:{top / 'site-packages'}",
        "PYTHONDONTWRITEBYTECODE": "1",
        "TORCH_HOME": str(top / "beside/models"),
        "HF_DATASETS_CACHE": "./datasets",
        "TRANSFORMERS_CACHE": str(top / "cluster/cache"),
    }
    command = [sys.executable, "-m", __name__, guard, str(user), str(top)]
    try:
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert pickle.load(process.stdout) == "ready"
            yield Machine(guard, user, top, process)
    finally:
        shutil.rmtree(top, ignore_errors=True)


def _mount(source, target, kind="", flags=0, options=""):
    libc.call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode())


def _make_mounts(guard, top, user):
    libc.call("unshare", 0x20000)
    _mount("none", "/", flags=0x4000 | 0x40000)
    _mount("tmpfs", "/dev/shm", "tmpfs")
    _mount("ramfs", top / "cluster", "ramfs")
    os.chown(top / "cluster", user, user)
    if guard == "no-local-disk":
        _mount("ramfs", top / "tmp", "ramfs", options="mode=777")
    if Path("/dev/fuse").exists():
        nobody_reads = os.open("/dev/fuse", os.O_RDWR)
        options = f"fd={nobody_reads},rootmode=40000,user_id={user},group_id={user},allow_other"
        _mount("dead", top / "dead", "fuse", options=options)


def _become(user):
    """This Python may be installed where only root can see it."""
    for needed in map(Path, (sys.base_prefix, sys.prefix, ROOT)):
        closed = next((folder for folder in reversed(needed.parents) if not folder.stat().st_mode & 1), None)
        if closed:
            held = os.open(needed, os.O_PATH)
            _mount("tmpfs", closed, "tmpfs", options="mode=755")
            needed.mkdir(parents=True)
            _mount(f"/proc/self/fd/{held}", needed, flags=0x1000)
    os.setgroups([PROJECT_GROUP])
    os.setgid(user)
    os.setuid(user)


def _take_away(calls):
    """They answer that they are not implemented."""
    tests = [(0x15, len(calls) - index, 0, number) for index, number in enumerate(calls)]
    program = [(0x20, 0, 0, 0), *tests, (6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50026)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    libc.call("prctl", 38, 1, 0, 0, 0)
    libc.call("prctl", 22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def _serve(guard, user, top):
    _make_mounts(guard, top, user)
    if user:
        _become(user)
    _take_away(MISSING[guard])
    if guard == "linux-5.15":
        assert landlock.FSAccess.REFER not in landlock.FSAccess.all()
    os.chdir(top)
    with contextlib.closing(Node()) as node, contextlib.suppress(EOFError):
        answer = "ready"
        while True:
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.flush()
            trial, node.code_dir = pickle.load(sys.stdin.buffer)
            answer = combine(trial, node.run_alone(trial))


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
