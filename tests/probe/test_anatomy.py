"""Real scripts with a known culprit, from the sampler to the answer."""

import json
import textwrap

import pytest

from orchestrator.profiling.task import ProfileTask
from orchestrator.spec.profile import Schedule
from tests.executors.test_local import local

LOADING = """
import time, torch
from torch.utils.data import DataLoader

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        time.sleep(0.03)  # storage
        return torch.ones(4)

def batches():
    for index in range(10**6):
        time.sleep(0.03)  # sampler
        yield [index]

def collate(rows):
    time.sleep(0.03)  # collating
    return torch.stack(rows)

net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), 1e-3)
for batch in DataLoader(Rows(), batch_sampler=batches(), collate_fn=collate):
    loss = net(batch).sum()
    time.sleep(0.03)  # None
    loss.backward()
    optimizer.step()
    time.sleep(0.03)  # overhead
"""

TRAINER = """
import time, torch
import torch.distributed as dist

def everyones(mine):
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, mine)
    return torch.cat(parts)

def score(rows):
    time.sleep(0.01 * len(rows))

def main():
    dist.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)
    while True:
        outputs = net(torch.rand(8, 4) + dist.get_rank())
        outputs.sum().backward()
        optimizer.step()
        predictions = everyones(outputs.detach())
        score(predictions)
"""


def test_the_stages_and_phases_of_a_real_step(measure):
    found = measure(source=LOADING, task=ProfileTask(Schedule(1, epoch_steps=10**6)))
    planted = {
        site.code.partition("# ")[2]: str(site.stage) for site in found.sites if "#" in site.code and site.time_s
    }
    assert planted == {stage: stage for stage in ("storage", "sampler", "collating", "None", "overhead")}
    whole_s = sum(stack.time_s for stack in found.stacks)
    for phase, share in {"data": 0.6, "forward": 0.2, "other": 0.2}.items():
        seconds = sum(stack.time_s for stack in found.stacks if stack.phase == phase)
        assert seconds / whole_s == pytest.approx(share, abs=0.12)


@pytest.mark.slow
def test_an_installed_trainers_repeated_work_is_named_at_its_own_gather(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/installed.py").write_text(TRAINER)
    stub = f"""
        import sys, torch.distributed
        sys.path.insert(0, {str(tmp_path / "site-packages")!r})
        from installed import main
        sys.exit(main())
    """
    (tmp_path / "stub.py").write_text(textwrap.dedent(stub))
    flags = ["--workers=1,2", "--set=watch=3", "--set=repeats=2", "--set=cpus_per_worker=1", "--json"]
    done = local("run", *flags, "--output", tmp_path / "out", "--", "torchrun", tmp_path / "stub.py")
    assert done.returncode == 0, done.stderr
    curve = json.loads(done.stdout)["curves"][0]
    site = curve["points"][1]["sites"][0]
    assert (site["file"], site["code"]) == ("installed.py", "predictions = everyones(outputs.detach())")
    assert "every rank then repeats" in site["what"]
    assert site["lost_s"] == pytest.approx(0.08, rel=0.3)
    assert any("most of all score of installed.py" in finding["text"] for finding in curve["findings"])
