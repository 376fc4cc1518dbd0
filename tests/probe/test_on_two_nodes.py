"""A script and its data reach a node that shares no file system with the head."""

import pandas as pd
import pytest

from tests.lab import lab

pytestmark = pytest.mark.slow

READS_DATA = """import beside; assert open("./data/points.txt").read() == beside.TEXT; open("log.txt", "a").close()"""


@pytest.fixture(scope="module")
def two_nodes():
    with lab(nodes=2, cpus=1) as started:
        yield started


@pytest.mark.parametrize(
    ("script", "arguments", "in_every_worker"),
    [("single.py", ["--batch-size"], "def main():"), ("ray_torch.py", [], "def train(config):")],
    ids=["plain", "own trainer"],
)
def test_a_submitted_script_reads_its_data_on_every_node(two_nodes, folder, script, arguments, in_every_worker):
    source = (folder / script).read_text().replace(in_every_worker, f"{in_every_worker}\n    {READS_DATA}")
    assert READS_DATA in source
    (folder / "train.py").write_text(source)
    (folder / "beside.py").write_text("TEXT = '1 2 3'")
    (folder / "data").mkdir()
    (folder / "data/points.txt").write_text("1 2 3")
    settings = ["--workers=2", "--nodes=2", "--batch-per-worker=8", "--output=out"]
    settings += ["--set=repeats=1", "--set=seconds=0.2", "--set=explain=false"]
    line = ["--", "train.py", *arguments, "{batch_per_worker}"]
    done = two_nodes.orchestrator("submit", "--address", two_nodes.address, *settings, *line, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    row = pd.read_parquet(folder / "out/trials.parquet").query("workers == 2").iloc[0]
    assert (row["status"], row["nodes"], row["samples_per_step"]) == ("ok", 2, 16)
