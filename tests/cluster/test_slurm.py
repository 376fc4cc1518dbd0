"""The batch file on a real Slurm of one node, in namespaces that end its daemons with it."""

import os
import shutil
import socket
import subprocess

import pytest

import orchestrator
from tests.needs import ROOT, require
from tests.ray_head import BIN, write_sweep

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
"""
SESSION = """
mount -t tmpfs run /run
ip link set lo up
ip link add site type bridge && ip address add 10.214.0.1/24 dev site && ip link set site up
slurmctld -D & slurmd -D &
until sinfo --noheader --format=%t | grep -q idle; do sleep 0.5; done
sbatch --wait --nodes=1 --cpus-per-task=2 --output=job.log "$@"
"""


@pytest.mark.slow
def test_a_sweep_runs_on_four_gpus_of_a_node_that_has_eight(tmp_path):
    require(shutil.which("slurmd") and os.geteuid() == 0, "needs root, and Debian's slurmctld, slurmd and slurm-client")
    host = socket.gethostname().partition(".")[0]
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(host=host, folder=tmp_path))
    (tmp_path / "gres.conf").write_text(f"Name=gpu File={tmp_path}/gpu[0-7]\n")
    for index in range(8):
        (tmp_path / f"gpu{index}").symlink_to("/dev/null")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env = {"PATH": f"{BIN}:/usr/sbin:/usr/bin", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    env |= {"HOME": str(tmp_path), "SLURM_CONF": str(tmp_path / "slurm.conf"), "RAY_TMPDIR": "/run"}
    apart = ["unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    job = [ROOT / "cluster/slurm.sbatch", write_sweep(tmp_path, device="cpu"), "--output", "out"]
    command = [*apart, "bash", "-ec", SESSION, "session", *job]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=240)
    log = "".join(path.read_text() for path in tmp_path.glob("job.log"))
    assert done.returncode == 0, log or done.stderr
    assert "2 CPUs, 4 GPUs" in log
    trials = orchestrator.load(tmp_path / "out").trials
    assert (set(trials.workers), set(trials.status)) == ({1, 2}, {"ok"})
