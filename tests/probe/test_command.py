import subprocess

import pandas as pd

from tests.ray_head import COMMAND


def test_the_command_line_is_all_that_a_user_types(folder, tmp_path):
    before = sorted(folder.rglob("*"))
    flags = ["--no-ray", "--output", tmp_path / "out", "--set=repeats=1", "--set=seconds=0.1", "--set=explain=false"]
    flags += ["--workers", "1,2", "--batch-per-worker", "8,16"]
    line = ["torchrun", "--nproc_per_node", "8", "ddp.py", "--batch-size", "{batch_per_worker}"]
    done = subprocess.run([*COMMAND, "run", *flags, "--", *line], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    trials = pd.read_parquet(tmp_path / "out/trials.parquet")
    assert sorted(trials["samples_per_step"]) == sorted(trials["global_batch"]) == [8, 16, 16, 32]
    assert sorted(folder.rglob("*")) == before
