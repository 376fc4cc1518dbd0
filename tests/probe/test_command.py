import pandas as pd


def test_the_command_line_is_all_that_a_user_types(cluster, folder, tmp_path):
    before = sorted(folder.rglob("*"))
    flags = ["--address", cluster.address, "--output", tmp_path / "out", "--set=repeats=1", "--set=seconds=0.1"]
    flags += ["--workers", "1,2", "--batch-per-worker", "8,16"]
    line = ["torchrun", "--nproc_per_node", "8", "ddp.py", "--batch-size", "{batch_per_worker}"]
    done = cluster.orchestrator("run", *flags, "--", *line, cwd=folder)
    assert done.returncode == 0, done.stderr
    trials = pd.read_parquet(tmp_path / "out/trials.parquet")
    assert sorted(trials["samples_per_step"]) == sorted(trials["global_batch"]) == [8, 16, 16, 32]
    assert sorted(folder.rglob("*")) == before
