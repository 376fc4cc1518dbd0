import re
from pathlib import Path

import pytest

from orchestrator import InputError
from orchestrator.cli.init import init
from orchestrator.sweep.reading import read_sweep


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("kind", "backend"), [("torch", "torch-ddp"), ("keras", "tf-multiworker"), ("script", "")])
def test_the_sweep_is_valid_and_so_are_its_commented_keys(kind, backend):
    init(kind)
    sweep = read_sweep("sweep.yaml")
    assert sweep.workers == (1, 2)
    assert sweep.script or sweep.backend == (backend,)
    Path("all.yaml").write_text(re.sub(r"^# (\w+:)", r"\1", Path("sweep.yaml").read_text(), flags=re.MULTILINE))
    assert read_sweep("all.yaml").budget == 1200


@pytest.mark.parametrize("name", ["sweep.yaml", "job.py"])
def test_nothing_is_written_if_a_file_is_in_the_way(name):
    Path(name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} already exists"):
        init("torch")
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "mine")]


def test_a_script_that_is_already_there_is_the_one_swept():
    Path("train.py").write_text("mine = 1")
    init("script")
    assert (read_sweep("sweep.yaml").script, Path("train.py").read_text()) == ("train.py", "mine = 1")
