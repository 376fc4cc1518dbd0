"""A Ray head as users start it, kept apart from any other on the machine, and the command as they type it."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from orchestrator.executors.ray.address import private_environment
from tests.needs import ROOT

BIN = Path(sys.executable).parent
KNOWN = ROOT / "tests/known"
COMMAND = [sys.executable, "-m", "orchestrator"]


def until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def write_sweep(folder, name="sweep.yaml", **keys):
    """Of the planted PyTorch job, and quick, unless the keys say otherwise. JSON is YAML."""
    defaults = {"workload": f"{KNOWN}/torch_jobs.py:planted", "workers": [1, 2], "batch_per_worker": 10}
    defaults |= {"repeats": 2, "seconds": 0.1, "explain": False, "params": {"step_ms": 10}}
    path = Path(folder, name)
    path.write_text(json.dumps({key: value for key, value in (defaults | keys).items() if value is not None}))
    return path


@dataclass(frozen=True)
class Head:
    address: str
    jobs_address: str
    env: dict
    pid: int

    def orchestrator(self, *arguments, env=None, **options):
        command = [*COMMAND, *map(str, arguments)]
        return subprocess.run(command, env=self.env | (env or {}), capture_output=True, text=True, **options)

    def start(self, *arguments):
        """In a process group of its own, as a shell would start it."""
        command = [*COMMAND, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=self.env, start_new_session=True, **pipes)

    def ray(self, *arguments, **options):
        return subprocess.run(
            [BIN / "ray", *map(str, arguments)], env=self.env, capture_output=True, text=True, **options
        )

    def processes(self, named):
        """This cluster's own, whose command line holds `named`."""
        found = []
        for process in psutil.Process(self.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] if named in " ".join(process.cmdline()) else []
        return found

    def is_idle(self):
        if self.processes("RayTrainWorker") or self.processes("orchestrator.node"):
            return False
        code = "import ray; ray.init(); a, c = ray.available_resources(), ray.cluster_resources(); "
        code += "print(a.get('CPU') == c['CPU'] and not any('group' in name for name in c))"
        return (
            "True" in subprocess.run([sys.executable, "-c", code], env=self.env, capture_output=True, text=True).stdout
        )


@contextmanager
def head(*options, settings=None, port=None):
    """`settings` are environment variables for the head alone."""
    with tempfile.TemporaryDirectory(prefix="head-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= private_environment(Path(folder)) | {"RAY_TMPDIR": folder, "PATH": f"{BIN}:{os.environ['PATH']}"}
        env |= {"AWS_EC2_METADATA_DISABLED": "true"}
        subprocess.run([BIN / "ray", "get-auth-token", "--generate"], env=env, check=True, capture_output=True)
        port, jobs_port = port or free_port(), free_port()
        ports = [f"--port={port}", f"--dashboard-port={jobs_port}", f"--dashboard-agent-listen-port={free_port()}"]
        ports += [f"--ray-client-server-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"]
        with Path(folder, "head.log").open("w") as log:
            command = [BIN / "ray", "start", "--head", "--block", "--object-store-memory=200000000", *ports, *options]
            process = subprocess.Popen(
                command, env=env | (settings or {}), stdout=log, stderr=log, start_new_session=True
            )
        try:
            until(lambda: Path(folder, "ray/ray_current_cluster").exists() or process.poll(), "the head to start")
            assert process.poll() is None, Path(folder, "head.log").read_text()
            yield Head(f"127.0.0.1:{port}", f"http://127.0.0.1:{jobs_port}", env, process.pid)
        finally:
            with suppress(psutil.Error):
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.Error):
                        each.send_signal(signal.SIGKILL)
            process.wait()
