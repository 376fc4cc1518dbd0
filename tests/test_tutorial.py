"""Every command that the README and the tutorial show, as it is typed."""

import re
import shutil
import subprocess

import pytest

from tests.needs import ROOT
from tests.ray_head import head

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def blocks(page, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def shell(lines, folder, env):
    done = subprocess.run(["bash", "-ec", lines], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "sweeps", tmp_path / "sweeps")
    return tmp_path


def test_the_tutorial(clone, cluster):
    said = shell("".join(blocks("docs/tutorial.md")), clone, cluster.env)
    assert "train.py:32 all-reduces 9.2 MB on each of 8 micro-batches" in said
    assert "require_backward_grad_sync" in (clone / "sweeps/tutorial/train.py").read_text()
    assert "rehearsed" in said and "Time and cost" in said


def test_the_readme(clone, monkeypatch):
    make, first, record, on_ray, check = blocks("README.md")
    assert first == blocks("docs/tutorial.md")[0]
    *starts, submit = on_ray.splitlines()
    assert starts == ["ray get-auth-token --generate", "ray start --head"]  # as `head` does, on ports of its own
    with head("--num-cpus=2") as started:
        # These two would run this very test, and the sweep below.
        planned = shell(make.replace("make ", "make --dry-run "), ROOT, started.env)
        assert "orchestrator run sweeps/quickstart.yaml" in planned and "pytest" in planned
        assert "2 workers: 389 steps" in shell(record, clone / "sweeps/tutorial", started.env)
        assert "Self-test" in shell(check, clone, started.env)
        assert " of 8 curves" in shell(submit, clone, started.env)
    monkeypatch.chdir(clone)
    exec(blocks("README.md", "python")[0], names := {})
    assert list(names["trials"]["status"]) == ["ok"] * 48
