"""Scripts that build a Ray Train trainer, on a private Ray."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from orchestrator.executors.ray.address import RayTarget
from orchestrator.executors.ray.executor import RayExecutor
from orchestrator.spec.placement import Placement, Share
from tests.guard import servers
from tests.needs import ROOT
from tests.notes import codes
from tests.ray_head import until
from tests.trials import make_trial

slow = pytest.mark.slow

SCRIPTS = ROOT / "tests/probe/scripts"
BROKEN = """
import sys, time, ray.train.torch
def train():
    import beside
    open("log.txt", "a").write("more")
    time.sleep(beside.SECONDS[mode])
    raise ValueError("no such data set")
mode = sys.argv[1]
ray.train.torch.TorchTrainer(train).fit()
"""
HARMFUL = """
import os, sys, ray, ray.train.torch, requests, torch
log, url = sys.argv[1:]
def harm():
    os.system(f"echo changed > {log}; chmod 600 {log}")
    open(log, "w").close()
    requests.put(url)
    return requests.get(url).content
def train():
    assert harm() == b"weights"
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    def epoch():
        for _ in range(5):
            model(torch.ones(2, 4)).mean().backward(); optimizer.step()
    for _ in range(4):
        epoch()
    requests.get(f"{url}/published")
ray.init()
assert ray.get(ray.remote(harm).remote()) == b"weights"
ray.train.torch.TorchTrainer(train).fit()
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = Path(shutil.copytree(SCRIPTS, tmp_path_factory.mktemp("ray") / "project"))
    (folder / "broken.py").write_text(BROKEN)
    (folder / "beside.py").write_text("SECONDS = {'raises': 0, 'hangs': 10_000}")
    (folder / "log.txt").write_text("before")
    return folder


@pytest.fixture(scope="module")
def run(home):
    with closing(RayExecutor(RayTarget(None))) as cluster:
        [node] = cluster.nodes()

        def run(line, workers, **settings):
            settings = {"batch_per_worker": 8, "seconds": 0.2, "timeout_s": 300} | settings
            # The workers take every CPU, so a trial starts only if the one before gave all of them back.
            settings |= {"placement": Placement((Share(node, workers),), node.cpus // workers), "start": "ray_train"}
            trial = make_trial(words=tuple(line.split()), folder=str(home), workers=workers, **settings)
            cluster.prepare([trial], [home], 60)
            return cluster.run(trial)

        yield run


def train_workers():
    ours = psutil.Process().children(recursive=True)
    named = (each for each in psutil.process_iter(["cmdline"]) if "RayTrainWorker" in str(each.info["cmdline"]))
    return [each for each in named if each in ours]


@slow
def test_an_error_in_the_training_function_is_the_trials_error(run, home):
    outcome = run("broken.py raises", 1)
    assert outcome.status == "failed" and outcome.error.startswith("ValueError: no such data set")
    assert (home / "log.txt").read_text() == "before"


@slow
def test_the_scripts_workers_and_tasks_harm_nothing(run, home):
    (home / "harmful.py").write_text(HARMFUL)
    log = home / "log.txt"
    mode = log.stat().st_mode
    with servers.store() as store:
        outcome = run(f"harmful.py {log} http://127.0.0.1:{store.server_port}", 1, seconds=60, batch_per_worker=0)
    assert outcome.status == "ok", f"{outcome.error}\n{outcome.log}"
    assert (log.read_text(), log.stat().st_mode) == ("before", mode)
    assert store.seen == ["GET /", "GET /"]
    assert "trial.held_back" in codes(outcome.measured.warnings)


@slow
def test_a_trainer_that_hangs_is_ended_with_its_workers(run):
    assert not psutil.wait_procs(train_workers(), timeout=15)[1]
    with ThreadPoolExecutor() as pool:
        trial = pool.submit(run, "broken.py hangs", 1, timeout_s=60)
        workers = until(train_workers, "the trainer's worker", 90)
        assert trial.result().status == "timeout"
    assert not psutil.wait_procs(workers, timeout=15)[1]


@pytest.mark.parametrize(
    ("script", "backend", "workers"),
    [
        ("ray_torch.py", "torch-ddp", 2),
        pytest.param("ray_torch.py", "torch-ddp", 1, marks=slow),
        pytest.param("ray_tensorflow.py", "tf-multiworker", 1, marks=slow),
        pytest.param("ray_tensorflow.py", "tf-multiworker", 2, marks=slow),
    ],
)
def test_samples_per_step(run, script, backend, workers):
    outcome = run(f"{script} 8", workers, backend=backend)
    assert outcome.status == "ok", f"{outcome.error}\n{outcome.log}"
    assert outcome.measured.samples_per_step == 8 * workers
    assert {step.rank for step in outcome.steps} == set(range(workers))
    assert "probe.own_ray_trainer" in codes(outcome.measured.notes)
