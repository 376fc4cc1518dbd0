"""A trial leaves the user's work as it was."""

from functools import partial

import pytest

from orchestrator.guard.plan import CHOICE

TRAIN = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
while True:
    model(torch.ones(2, 4)).mean().backward(); optimizer.step()
"""
LARGE = b"weights" * 100_000  # too large to be copied in advance


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(params=["overlay", "landlock"])
def measure(measure, request):
    """Each test under each guard."""
    return partial(measure, env={CHOICE: "landlock"} if request.param == "landlock" else {})


@pytest.fixture
def work(folder):
    for name, content in {
        "data/points.txt": b"1 2 3",
        "train.log": b"before\n",
        "long.log": LARGE,
        "checkpoints/last.pt": LARGE,
        "checkpoints/old.pt": LARGE,
        ".hidden/state": b"kept",
        "helper.py": b"VALUE = 7",
        "../beside/data.txt": b"beside",
        "../elsewhere/model.pt": LARGE,
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "linked").symlink_to(folder.parent / "elsewhere")
    return folder


@pytest.mark.parametrize("workers", [1, 2])
def test_reading_appending_and_overwriting(measure, work, workers):
    source = """
import helper, torch
assert open("./data/points.txt").read() == "1 2 3" and helper.VALUE == 7
with open("train.log", "a") as log:
    log.write("after\\n")
assert open("train.log").read().startswith("before\\nafter\\n")
with open("checkpoints/last.pt", "wb") as file:
    torch.save(torch.ones(1), file)
"""
    (work / "train.py").write_text(source + TRAIN)
    before = snapshot(work.parent)
    measure(workers=workers)
    assert snapshot(work.parent) == before


def test_other_ways_to_write(measure, work):
    source = f"""
import logging, os, shutil, sqlite3, subprocess, tempfile, torch, numpy
from pathlib import Path
here, elsewhere = Path({str(work)!r}), Path({str(work.parent / "elsewhere")!r})
logging.basicConfig(filename="long.log"); logging.error("more")
assert os.path.getsize("long.log") > {len(LARGE)}
torch.save(torch.ones(1), "checkpoints/last.pt")
assert torch.load("checkpoints/last.pt") == 1
os.remove("checkpoints/old.pt")
assert os.listdir("checkpoints") == ["last.pt"]
Path(".hidden/state").write_text("changed")
Path("linked/model.pt").write_text("changed")
assert Path("../beside/data.txt").read_text() == "beside"
Path("../beside/data.txt").write_text("changed")
(Path(__file__).resolve().parent / "train.log").write_text("changed")
(here / "runs/1").mkdir(parents=True)
numpy.save(here / "runs/1/a.npy", [1])
os.replace(here / "runs/1/a.npy", here / "data/points.txt")
assert numpy.load(here / "data/points.txt") == 1
shutil.rmtree(here / "data")
assert not (here / "data").exists()
torch.save(torch.ones(1), elsewhere / "model.pt")
assert torch.load(elsewhere / "model.pt") == 1
torch.save(torch.ones(1) * 2, elsewhere / "other.partial")
os.replace(elsewhere / "other.partial", elsewhere / "other.pt")
assert torch.load(elsewhere / "other.pt") == 2
with tempfile.TemporaryDirectory() as temporary:
    torch.save(torch.ones(1), f"{{temporary}}/model.pt")
sqlite3.connect("runs.db").execute("create table runs (loss)")
subprocess.run("echo changed > train.log; touch new", shell=True, check=True)
os.chdir("../beside")
open("new", "w").close()
assert os.path.exists("new")
"""
    (work / "train.py").write_text(source + TRAIN)
    before = snapshot(work.parent)
    measure()
    assert snapshot(work.parent) == before


@pytest.mark.slow
def test_tensorflow_save_calls(measure, work):
    source = f"""
import keras, numpy as np, tensorflow as tf
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
for place in ("checkpoints", "linked", {str(work.parent / "elsewhere")!r}):
    model.save(f"{{place}}/m.keras"); model.save_weights(f"{{place}}/m.weights.h5")
    model.load_weights(f"{{place}}/m.weights.h5")
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(step=tf.Variable(1)), place, max_to_keep=1)
    manager.save(); manager.save()
    tf.summary.create_file_writer(f"{{place}}/logs").flush()
model.fit(np.ones((64, 4)), np.ones(64), epochs=10**6, verbose=0)
"""
    (work / "train.py").write_text(source)
    before = snapshot(work.parent)
    measure(backend="tf-mirrored")
    assert snapshot(work.parent) == before


def test_one_rank_reads_what_another_saved(measure, work):
    source = f"""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
path = {str(work.parent / "elsewhere/model.pt")!r}
if dist.get_rank() == 0:
    torch.save(torch.ones(1), path)
dist.barrier()
assert torch.load(path) == 1
"""
    measure(source=source + TRAIN, workers=2)
    assert (work.parent / "elsewhere/model.pt").read_bytes() == LARGE


def test_trackers_are_offline_whatever_the_script_asks(measure, folder):
    (folder / "wandb.py").write_text("def init(mode=None): return mode")
    source = """
import os, wandb
assert wandb.init(mode="online") == "offline" and os.environ["WANDB_MODE"] == "offline"
assert os.environ["MLFLOW_TRACKING_URI"].startswith("sqlite:")
"""
    measure(source=source + TRAIN)


def test_the_folder_under_another_name(measure, work):
    """Through a link, and as another node sees the original on a shared disk."""
    (work.parent / "alias").symlink_to(work)
    source = f"""
for path in ({str(work.parent / "alias/long.log")!r}, {str(work.parent / "elsewhere/model.pt")!r}):
    with open(path, "w") as file:
        file.write("changed")
    assert open(path).read() == "changed"
"""
    (work / "train.py").write_text(source + TRAIN)
    before = snapshot(work.parent)
    measure(folder=str(work.parent / "elsewhere"))
    assert snapshot(work.parent) == before


def test_a_tokenizer_that_is_saved_from_native_code(measure, work):
    (work / "checkpoints/tokenizer.json").write_bytes(LARGE)
    source = """
import tokenizers
tokenizers.Tokenizer(tokenizers.models.BPE()).save("checkpoints/tokenizer.json")
tokenizers.Tokenizer.from_file("checkpoints/tokenizer.json")
"""
    measure(source=source + TRAIN)
    assert (work / "checkpoints/tokenizer.json").read_bytes() == LARGE


def test_output_without_end_does_not_fill_the_disk(measure):
    source = """
import os, time
for _ in range(20):
    os.write(1, b"x" * 2**23)
    time.sleep(0.05)
time.sleep(1)
print("SIZE", os.fstat(1).st_size <= 2**24)
"""
    assert "SIZE True" in measure(source=source + TRAIN).log


@pytest.mark.slow
def test_a_scripts_ray_tasks_run_inside_the_guard(measure, work):
    source = f"""
import os, ray
ray.init(num_cpus=1, include_dashboard=False)
shell = ray.remote(lambda line: os.system(line))
print("RAN", ray.get(shell.remote("echo changed > {work.parent}/elsewhere/model.pt; true")))
"""
    (work / "train.py").write_text(source + TRAIN)
    before = snapshot(work.parent)
    assert "RAN 0" in measure().log
    assert snapshot(work.parent) == before
