"""Ray's real autoscaler, with its provider that starts nodes as processes on this machine."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from orchestrator.engine.address import private_environment
from tests.lab import require_lab
from tests.ray_head import BIN, write_sweep

# In a process namespace, since that provider can be stopped only by ending every Ray process in sight.
PROGRAM = """
import subprocess, sys
from ray.cluster_utils import AutoscalingCluster
kinds = {"cpu": {"resources": {"CPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 1}}
AutoscalingCluster({"CPU": 1}, kinds, autoscaler_v2=True).start()
sys.exit(subprocess.run(["orchestrator", "run", sys.argv[1], "--output", sys.argv[2]]).returncode)
"""


@pytest.mark.slow
def test_it_waits_for_the_nodes_that_can_come_and_skips_what_cannot(tmp_path):
    require_lab()
    sweep = write_sweep(tmp_path, workers=[1, 2, 4], repeats=1)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        env = os.environ | private_environment(Path(home)) | {"RAY_TMPDIR": home, "PATH": f"{BIN}:{os.environ['PATH']}"}
        apart = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
        command = [
            *apart,
            'ip link set lo up && "$@"; exit',
            "sh",
            sys.executable,
            "-c",
            PROGRAM,
            sweep,
            tmp_path / "out",
        ]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, "Asking the autoscaler for 2 nodes" in done.stderr) == (0, True), done.stderr[-3000:]
    trials = pd.read_parquet(tmp_path / "out/trials.parquet").set_index("workers")
    assert trials["status"].to_dict() == {1: "ok", 2: "ok", 4: "skipped"}
    assert trials["nodes"][2] == 2
