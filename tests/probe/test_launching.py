"""How scripts are started, and what is said of those that go wrong."""

import pytest

from tests.notes import codes

LOOP = """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    while True:
        optimizer.zero_grad(); model(torch.full((3, 4), float(rank))).mean().backward(); optimizer.step()
"""
SPAWN = f"""
import os, sys, torch
def train(rank, size):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="not a port")
    torch.distributed.init_process_group("gloo", rank=rank, world_size=size){LOOP}
if __name__ == "__main__":
    size = int(sys.argv[1])
    torch.multiprocessing.spawn(train, args=(size,), nprocs=size)
"""


def test_a_module_runs_as_main_with_its_arguments_untouched(measure, folder):
    (folder / "package").mkdir()
    (folder / "package/settings.py").write_text("WORD = '$HOME; echo *'")
    (folder / "package/train.py").write_text(f"""
import os, sys, torch
from .settings import WORD
if __name__ == "__main__":
    assert sys.argv[1:] == [WORD]
    rank = int(os.environ["LOCAL_RANK"])
    torch.distributed.init_process_group("gloo"){LOOP}""")
    assert measure("-m package.train '$HOME; echo *'", workers=2).measured.samples_per_step == 6


def test_spawn_is_intercepted(measure):
    measured = measure("train.py 2", SPAWN, workers=2).measured
    assert measured.samples_per_step == 6 and "probe.spawn_intercepted" in codes(measured.notes)


def test_spawning_another_number_is_refused_with_what_to_pass(sweep):
    outcome = sweep("train.py 4", SPAWN, workers=2)
    assert outcome.status == "failed" and "spawns 4" in outcome.error and "{workers}" in outcome.error


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("import sys; sys.exit('no data found')", "failed", ["exited with status 1", "no data found"]),
        ("import os; os._exit(0)", "failed", ["exited with status 0"]),
        ("import argparse; argparse.ArgumentParser().parse_args()", "failed", ["unrecognized arguments: --fast"]),
        ("pass", "failed", ["no training step", "orchestrator.step"]),
        ("import time\nwhile True: time.sleep(1)", "timeout", ["train.py, line 3", "orchestrator.step"]),
        ("input('Overwrite? ')", "failed", ["waits for input (train.py, line 2)", "Overwrite?"]),
        ("import torch; torch.ones(1).cuda()", "failed", ["needs a GPU", "--gpus"]),
        ("import torch; torch.distributed.init_process_group('nccl')", "failed", ["needs a GPU"]),
    ],
    ids=["exits", "dies", "arguments", "ends", "never steps", "input", "cuda", "nccl"],
)
def test_a_script_that_goes_wrong(sweep, source, status, words, workers):
    timeout_s = 2 if status == "timeout" else 60
    outcome = sweep("train.py --fast", f"print('last words')\n{source}", workers=workers, timeout_s=timeout_s)
    assert outcome.status == status
    assert [each for each in [*words, "last words"] if each not in outcome.error] == []
    assert len(outcome.error.splitlines()) < 30


def test_too_few_steps(sweep):
    outcome = sweep("ddp.py --samples 96 --epochs 1")
    assert outcome.status == "failed" and "ended after 3 steps" in outcome.error


def test_training_in_a_process_of_the_scripts_own_is_refused_at_once(sweep):
    source = """
import multiprocessing, torch
def train():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    while True:
        model(torch.ones(3, 4)).mean().backward(); optimizer.step()
worker = multiprocessing.get_context("fork").Process(target=train)
worker.start(); worker.join()
"""
    outcome = sweep(source=source)
    assert outcome.status == "failed" and "its own training processes" in outcome.error


@pytest.mark.slow
def test_one_rank_that_exits_early_is_named(sweep):
    loop = LOOP.replace("while True", "for _ in range(15 if rank else 10**6)")
    source = f"import torch\ntorch.distributed.init_process_group('gloo')\ndef train(rank):{loop}"
    outcome = sweep(source=f"{source}train(torch.distributed.get_rank())", workers=2, seconds=30)
    assert outcome.status == "failed" and outcome.error.startswith("rank 1") and "after 15 steps" in outcome.error
