"""Planted faults on the lab's nodes, each of which has a record of its own, and a job under a real Slurm."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import orchestrator
from tests.cluster.test_slurm import SESSION, SLURM_CONF
from tests.lab import lab
from tests.needs import ROOT, require
from tests.ray_head import BIN

pytestmark = pytest.mark.slow
SOURCE = (Path(__file__).parent / "scripts/planted.py").read_text()


def line_of(comment):
    return next(number for number, line in enumerate(SOURCE.splitlines(), 1) if line.endswith(f"# {comment}"))


def fetched(nodes, folder):
    """Copy each node's record to `folder`, and return the answer from both."""
    for node in (0, 1):
        (folder / str(node)).mkdir(exist_ok=True)
        packed = nodes.exec(node, "sh", "-c", "mkdir -p record && tar -cC record . | base64").stdout
        subprocess.run(["sh", "-c", "base64 -d | tar -x"], input=packed, text=True, cwd=folder / str(node), check=True)
    return orchestrator.load([folder / "0", folder / "1"]).summary().to_json()


def test_a_slow_node_a_slow_down_and_a_hang_are_each_named_with_their_line(tmp_path):
    with ThreadPoolExecutor() as pool, lab(nodes=2, cpus=1, ray=False) as nodes:
        for node in (0, 1):
            nodes.write(node, "train.py", SOURCE)
            nodes.exec(node, "mkdir", "-p", "record/recorded-ranks")
            where = ["--nnodes=2", f"--node-rank={node}", f"--master-addr={nodes.ip(0)}", "--master-port=29500"]
            faults = ["--steps=400", "--slow", "--slow-from=80", "--hang-at=140"]
            recording = ["GLOO_SOCKET_IFNAME=eth0", sys.executable, "-m", "orchestrator", "record", "--output=record"]
            pool.submit(nodes.exec, node, *recording, "--", "torchrun", *where, "train.py", *faults, check=False)
        deadline = time.monotonic() + 180
        said = fetched(nodes, tmp_path)
        while not (said["hang"] and said["hang"]["since_s"] > 7) and time.monotonic() < deadline:
            time.sleep(3)
            said = fetched(nodes, tmp_path)

    [run] = said["records"]
    slow_node = f"{nodes.name}-1"
    assert (run["workers"], run["nodes"], run["steps"]) == (2, 2, 140)
    [slow] = said["slow_ranks"]
    assert (slow["rank"], slow["node"], slow["line"]) == (1, slow_node, line_of("slow"))
    slowdown = run["slowdowns"][0]
    assert (slowdown["nodes"], slowdown["line"]) == ([slow_node], line_of("slows down"))
    assert slowdown["step"] == pytest.approx(80, abs=8)
    places = [(group["ranks"], group["file"], group["line"]) for group in said["hang"]["ranks"]]
    assert places == [([1], "train.py", line_of("hangs")), ([0], "train.py", line_of("waits"))]
    assert said["hang"]["waiting_for"] == [1]


def test_the_manuals_batch_file_records_each_task_of_srun(tmp_path):
    require(shutil.which("slurmd") and os.geteuid() == 0, "needs root, and Debian's slurmctld, slurmd and slurm-client")
    host = socket.gethostname().partition(".")[0]
    conf = SLURM_CONF.format(host=host, folder=tmp_path).replace(" Gres=gpu:8", "").replace("GresTypes=gpu\n", "")
    (tmp_path / "slurm.conf").write_text(conf)
    (tmp_path / "train.py").write_text(SOURCE.replace("default=120", "default=40"))
    batch_file = re.search(r"```bash\n(#!/bin/bash\n.*?)```", (ROOT / "docs/recording.md").read_text(), re.DOTALL)[1]
    (tmp_path / "train.sbatch").write_text(re.sub(r"#SBATCH --gpus.*\n", "", batch_file))
    env = {"PATH": f"{BIN}:/usr/sbin:/usr/bin", "PYTHONPATH": str(ROOT), "SLURM_CONF": str(tmp_path / "slurm.conf")}
    apart = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    job = ["--ntasks-per-node=2", "--cpus-per-task=1", "train.sbatch"]
    command = [*apart, "bash", "-ec", SESSION, "session", *job]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=240)
    log = "".join(path.read_text() for path in tmp_path.glob("job.log"))
    assert done.returncode == 0, log or done.stderr
    assert log.count("orchestrator: recording") == 1
    [run] = orchestrator.load(tmp_path / "records").summary().records
    assert (run.workers, run.steps, run.state) == (2, 40, "finished")
