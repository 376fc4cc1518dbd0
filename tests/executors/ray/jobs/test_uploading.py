import inspect

import pytest

from orchestrator import InputError
from orchestrator.cli.run import run
from orchestrator.cli.submit import submit
from orchestrator.executors.ray import files as working_files
from orchestrator.executors.ray.jobs.on_cluster import not_installed
from orchestrator.executors.ray.jobs.packages import archive, dependencies, gather
from orchestrator.sweep.reading import read_sweep

JOB = "def build(ctx): pass\n"
TABLE = "x,y\n1,0\n2,1\n3,0\n4,1"


@pytest.fixture
def gathered(tmp_path):
    def gathered(files, sweep="sweep.yaml", working_dir=None, runtime_env=None):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        said = []
        project = gather(read_sweep(tmp_path / sweep, remote=True), working_dir, runtime_env, said.append)
        return project, "\n".join(said)

    return gathered


def test_ignored_files_go_if_the_job_names_them_and_the_rest_are_listed(gathered):
    ignored = ["data/a.csv", "table.csv", "local.py", "nested.npy", "forced/x", "checkpoints/big.pt", ".env"]
    project, said = gathered(
        dict.fromkeys([*ignored, "notes.txt", "env/pyvenv.cfg", "out/trials.parquet", "private.txt"], "")
        | {
            "sweep.yaml": "workload: job.py:build\nparams: {table: table.csv}",
            "job.py": '"""Writes no checkpoints."""\nimport local\nPATH = f"data/{1}.csv"\n' + JOB,
            "local.py": "WEIGHTS = 'nested.npy'",
            ".gitignore": "data/\n*.csv\n*.npy\nlocal.py\nforced\ncheckpoints/\n.env",
            ".rayignore": "private.txt\n!forced",
        }
    )
    assert set(project.files) == {*ignored[:5], "sweep.yaml", "job.py", "notes.txt", ".gitignore", ".rayignore"}
    assert "git ignores them: .env, checkpoints." in said


def test_the_folder_widens_to_hold_the_job(gathered, tmp_path):
    files = {"sweeps/s.yaml": "workload: ../src/job.py:build", "src/job.py": JOB}
    project, _ = gathered(files, "sweeps/s.yaml")
    assert (project.base_dir, set(project.files)) == ("sweeps", set(files))
    with pytest.raises(InputError, match="does not hold"):
        gathered(files, "sweeps/s.yaml", working_dir=tmp_path / "sweeps")


def test_absolute_paths_into_the_folder_become_relative_and_others_are_the_clusters(gathered, tmp_path):
    project, _ = gathered({"sweep.yaml": f"workload: {tmp_path}/job.py:build", "job.py": JOB})
    assert project.keys["workload"] == ["job.py:build"]
    project, _ = gathered({"sweep.yaml": f"script: {tmp_path}/job.py --in={tmp_path}/d --out /on/the/nodes", "d/x": ""})
    assert project.keys["script"] == "job.py --in=d --out /on/the/nodes"
    for sweep in ("workload: only.on.cluster:build", "workload: cnn\nparams: {data: /on/the/nodes}"):
        assert "backend" not in gathered({"sweep.yaml": sweep})[0].keys


def test_a_built_in_takes_only_its_data(gathered):
    project, _ = gathered({"sweep.yaml": "workload: mlp\nparams: {data: a.csv}", "a.csv": TABLE, "b.csv": ""})
    assert list(project.files) == ["a.csv"]


def test_too_much_is_refused_or_reported_by_name(gathered, monkeypatch):
    monkeypatch.setattr(working_files, "MAX_BYTES", 5000)
    files = {"sweep.yaml": "workload: job.py:build", "job.py": JOB + "'a' + 'videos'", "videos/a": "x" * 9000}
    with pytest.raises(InputError, match="largest parts are videos"):
        gathered(files)
    assert "too large: videos" in gathered({".gitignore": "videos"})[1]


def test_the_same_files_make_the_same_package(gathered, tmp_path):
    files = {"sweep.yaml": "workload: job.py:build", "job.py": JOB}
    (tmp_path / "loop").symlink_to(tmp_path)
    assert archive(gathered(files)[0].files) == archive(gathered(files)[0].files)


def test_submit_takes_every_flag_of_run():
    assert set(inspect.signature(run).parameters) - set(inspect.signature(submit).parameters) == {"no_ray"}


def test_the_cluster_is_asked_for_the_packages_own_dependencies():
    needed = dependencies()
    assert {"pyyaml", "pathspec", "ray", "requests"} <= set(needed)
    assert {"torch", "pytest", "altair"}.isdisjoint(needed)
    assert not_installed([*needed, "no-such-distribution"]) == ["no-such-distribution"]
