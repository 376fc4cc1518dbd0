"""The oldest supported versions, in the two environments of `make install-oldest`. Each has one framework."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import orchestrator
from tests.fake_executor import HARDWARE, FakeExecutor, run_on
from tests.needs import ROOT, require

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {extra: [*map(Requirement, listed)] for extra, listed in PROJECT["optional-dependencies"].items()}
ALWAYS = [*map(Requirement, PROJECT["dependencies"])]
slow = pytest.mark.slow


def python(framework, *arguments, cwd=ROOT, path=ROOT):
    folder = ROOT / os.environ.get("OLDEST", "build/oldest") / framework
    require((folder / "installed").exists(), "needs `make install-oldest`")
    env = os.environ | {"PATH": f"{folder}/bin:{os.environ['PATH']}", "PYTHONPATH": str(path)}
    done = subprocess.run([folder / "bin/python", *arguments], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(framework, source, folder):
    """With no index, so that it fails if it would change a version. Gives the folder that holds the package."""
    options = ["--quiet", "--no-index", "--no-build-isolation", "--prefix", folder, "--report", "-"]
    report = python(framework, "-m", "pip", "install", *options, f"scaling-orchestrator[{framework}] @ {source}")
    assert [each["metadata"]["name"] for each in json.loads(report)["install"]] == ["scaling-orchestrator"]
    return next(folder.glob("lib/*/site-packages"))


def test_the_oldest_set_is_the_lower_bounds():
    lines = [line for line in (ROOT / "constraints-oldest.txt").read_text().splitlines() if not line.startswith("#")]
    pinned = {name: Version(version).release[:2] for name, version in (line.split("==") for line in lines)}
    bounds = {each.name: each.specifier for each in (*ALWAYS, *EXTRAS["torch"], *EXTRAS["tensorflow"])}
    assert pinned == {name: Version(bound.version).release[:2] for name, (bound,) in bounds.items()}


def test_no_framework_is_forced_and_both_together_share_cuda_12():
    assert not {"torch", "tensorflow", "keras"} & {each.name for each in ALWAYS}
    gpu = {each.name: each for each in EXTRAS["gpu"]}
    assert gpu["tensorflow"].extras == {"and-cuda"}
    assert list(gpu["torch"].specifier.filter(["2.10.0", "2.11.0", "2.13.0"])) == ["2.10.0"]


@pytest.mark.parametrize(
    ("version", "skipped"),
    [
        ("2.5.1+cu124", {"torch-fsdp": "torch-fsdp needs torch 2.6 or later, which is not installed on 127.0.0.1."}),
        ("2.6.0a0+git1", {}),
        ("2.10.0", {}),
        ("unknown", {}),
    ],
)
def test_a_backend_that_needs_a_newer_torch_says_so(tmp_path, version, skipped):
    hardware = dataclasses.replace(HARDWARE, versions={"torch": version, "tensorflow": None})
    sweep = {"workload": "mlp", "backend": ["torch-ddp", "torch-fsdp", "tf-mirrored"], "workers": 1, "repeats": 1}
    trials = run_on(FakeExecutor(hardware=hardware), sweep, tmp_path)
    absent = {"tf-mirrored": "tf-mirrored needs tensorflow, which is not installed on 127.0.0.1."}
    assert dict(trials[trials.status != "ok"][["backend", "error"]].to_numpy()) == skipped | absent


@slow
@pytest.mark.parametrize(
    ("framework", "absent", "origin", "script", "how"),
    [
        ("torch", "tensorflow", "wheel", "orchestrator/cli/starters/script/train.py", "--address=local"),
        ("torch", "tensorflow", "git", "orchestrator/cli/starters/script/train.py", "--no-ray"),
        ("tensorflow", "torch", "wheel", "tests/probe/scripts/tf_multiworker.py", "--no-ray"),
    ],
)
def test_it_installs_without_changing_a_version_and_sweeps_a_script(tmp_path, framework, absent, origin, script, how):
    if origin == "git":
        require((ROOT / ".git").exists(), "needs a git checkout")
        source = f"git+{ROOT.as_uri()}"
    else:
        subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, ROOT], check=True, capture_output=True)
        source = next(tmp_path.glob("*.whl")).as_uri()
    site = install(framework, source, tmp_path / "prefix")
    (work := tmp_path / "work").mkdir()
    shutil.copy(ROOT / script, work / "train.py")
    sweep = ["--workers=1,2", "--batch-per-worker=16", "--set=repeats=2", "--set=seconds=0.2", "--output=out", how]
    line = ["python", "train.py", "--batch-size", "{batch_per_worker}"]
    python(framework, "-m", "orchestrator", "run", *sweep, "--", *line, cwd=work, path=site)

    trials = orchestrator.load(work / "out").trials
    assert set(zip(trials.status, trials.samples_per_step, strict=True)) == {("ok", 16), ("ok", 32)}
    (node,) = json.loads((work / "out/environment.json").read_text())["nodes"]
    assert f"\n{framework}=={node['versions'][framework]}" in (ROOT / "constraints-oldest.txt").read_text()
    assert node["versions"][absent] is None


@slow
@pytest.mark.parametrize(
    ("framework", "tests"),
    [
        ("torch", ["tests/results", "tests/report/test_charts.py", "tests/compatibility/test_stored_results.py"]),
        ("torch", ["tests/backends/test_backends.py", "-k", "torch-ddp and (weights_of_one or settings_leave)"]),
        ("tensorflow", ["tests/backends/test_backends.py", "-k", "tf-multiworker and weights_of_one"]),
    ],
    ids=["tables", "torch", "tensorflow"],
)
def test_known_answers_hold(tmp_path, framework, tests):
    python(framework, "-m", "pytest", "-q", "-m", "not slow", "-p", "no:cacheprovider", "--basetemp", tmp_path, *tests)
