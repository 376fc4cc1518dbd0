"""Two real processes over the simulated NCCL."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.simulated_gpu


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, Path(__file__).parent / "scripts/ranks.py", folder], check=True, timeout=120)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        ("sum", [[4.5, -6]] * 2),
        ("mean", [[2.25, -3]] * 2),
        ("max", [[2, -2]] * 2),
        ("shard", [[4.5], [-6]]),
        ("swapped", [[1.5, 3], [-2, -4]]),
        ("received", [[3, -4], [1.5, -2]]),
        ("objects", [[["a", 300_000], ["b", 300_000]]] * 2),
        ("alone", [[1.5, -2], [3, -4]]),
    ],
)
def test_small_collectives_carry_their_values(ranks, collective, expected):
    assert [rank[collective] for rank in ranks] == expected


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_ranks_end_with_the_weights_of_one_cpu(ranks, layout):
    for rank in ranks:
        assert rank[layout] == pytest.approx(rank["cpu"], abs=1e-5)


def test_large_models_train_under_both_layouts(ranks):
    assert all(rank["large"] for rank in ranks)


def test_a_collective_waits_on_the_device_for_the_slowest_rank(ranks):
    fast, slow = ranks
    assert fast["queued"] - slow["began"] < 0.2
    assert 0.32 <= fast["ended"] - slow["began"] < 0.4


@pytest.mark.slow
def test_a_rank_that_dies_fails_the_other_rather_than_hanging_it(tmp_path):
    code = """
import os, sys, torch, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("nccl", f"file://{sys.argv[2]}", rank=rank, world_size=2, device_id=torch.device("cuda", rank))
if rank == 0:
    dist.all_reduce(torch.ones(1, device="cuda"))
os._exit(0)
"""
    dying = subprocess.Popen([sys.executable, "-c", code, "1", tmp_path / "store"])
    left = subprocess.run([sys.executable, "-c", code, "0", tmp_path / "store"], capture_output=True, timeout=60)
    assert dying.wait() == 0
    assert b"remote process exited" in left.stderr
