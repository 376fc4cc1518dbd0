"""`cluster/lab.sh`, for tests and benchmarks.

with lab(nodes=2, cpus=1) as cluster:
    cluster.shape("100mbit")
    cluster.orchestrator("submit", "--address", cluster.address, "sweep.yaml", cwd=folder)
"""

import itertools
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.needs import ROOT, require

_numbers = itertools.count()


def require_lab():
    tools = all(shutil.which(tool) for tool in ("ip", "tc", "unshare", "nsenter", "pgrep"))
    allowed = tools and os.geteuid() == 0 and not subprocess.run(["unshare", "--net", "true"]).returncode
    require(allowed, "the lab needs root, iproute2 and util-linux")


@dataclass(frozen=True)
class Lab:
    name: str
    subnet: str

    @property
    def address(self):
        """The Jobs address."""
        return f"http://{self.ip(0)}:8265"

    @property
    def token_path(self):
        return Path("/run/orchestrator-lab", self.name, "token")

    @property
    def env(self):
        """The environment of a user who may submit to it."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
        return inherited | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(self.token_path)}

    def ip(self, node):
        return f"{self.subnet}.{10 + node}"

    def shape(self, rate):
        """Such as `100mbit`, or `none`."""
        self.script("shape", rate)

    def kill(self, node):
        self.script("kill", node)

    def exec(self, node, *command, check=True, **options):
        """Run a command on a node, in its home folder."""
        return self.script("exec", node, *command, check=check, **options)

    def write(self, node, path, text):
        """Make a file on one node, which sees none of ours."""
        self.exec(node, "sh", "-c", 'mkdir -p "$(dirname "$0")" && cat >"$0"', path, input=text)

    def orchestrator(self, *arguments, **options):
        """Run the command on this side of the link, as a user with the token."""
        command = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, **{"env": self.env} | options)

    def script(self, *arguments, check=True, settings=None, **options):
        env = os.environ | {"LAB_NAME": self.name, "LAB_SUBNET": self.subnet, "LAB_PYTHON": sys.executable}
        command = [ROOT / "cluster/lab.sh", *map(str, arguments)]
        done = subprocess.run(command, env=env | (settings or {}), cwd=ROOT, capture_output=True, text=True, **options)
        if check and done.returncode:
            raise RuntimeError(f"lab.sh {arguments} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done


@contextmanager
def lab(nodes=2, rate="none", *, cpus=2, gpus=0, bare=False, ray=True):
    """`cpus` and `gpus` are a number, or text such as "2,1" with one for each node. `bare` hides this package."""
    require_lab()
    number = (os.getpid() + next(_numbers)) % 250
    cluster = Lab(f"testlab{number}", f"10.214.{number}")
    settings = {"LAB_CPUS": str(cpus), "LAB_GPUS": str(gpus), "LAB_BARE": "1" if bare else ""}
    settings["LAB_NO_RAY"] = "" if ray else "1"
    cluster.script("up", nodes, rate, settings=settings)
    try:
        yield cluster
    finally:
        cluster.script("down")
