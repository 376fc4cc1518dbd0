"""A record of a job whose host runs ahead of its GPUs."""

import subprocess
import sys

import pytest

import orchestrator

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.slow]

SCRIPT = """
import os, time, torch
rank = int(os.environ["LOCAL_RANK"])
device = torch.device("cuda", rank)
torch.cuda.set_device(device)
torch.distributed.init_process_group("nccl", device_id=device)

class Net(torch.nn.Linear):
    def forward(self, x):
        torch.cuda._sleep(int((0.04, 0.08)[rank] * 1.98e9))
        return super().forward(x)

def collate(rows):
    time.sleep(0.02)  # The device is busy meanwhile.
    return torch.stack(rows)

model = torch.nn.parallel.DistributedDataParallel(Net(8, 8).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.rand(16 * 80, 8), batch_size=16, collate_fn=collate)
x = torch.rand(16, 8, device=device)
for step, _ in enumerate(loader):
    loss = model(x).mean()
    loss.backward()
    optimizer.step()
    if step % 20 == 19:
        loss.item()
torch.distributed.destroy_process_group()
"""


def test_steps_are_the_devices_and_a_slow_gpu_is_found(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py"]
    line = [sys.executable, "-m", "orchestrator", "record", "--output", "record", "--", *launch]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "recording has stopped" not in done.stderr, done.stderr

    summary = orchestrator.load(tmp_path / "record").summary()
    [run] = summary.records
    [point] = summary.curves[0].points
    assert any("Simulated H100, not measured" in warning for warning in summary.warnings)
    assert (run.steps, run.recurring) == (80, ())  # The host's wait for 20 steps at once is no pause.
    assert point.step_time_s == pytest.approx(0.08, rel=0.15)
    assert point.data_wait_s < 0.01
    [slow] = run.slow_ranks
    assert (slow.rank, slow.late_s) == (1, pytest.approx(0.04, rel=0.3))
    assert len(list((tmp_path / "record/traces").rglob("rank*.json.gz"))) == 2
