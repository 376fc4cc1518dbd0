"""The command's refusals and the cache. These need no compiler and no CUDA build."""

import os
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.simulated_gpu import build
from tests.needs import ROOT


def refusal(folder, *options, torch="2.11.0", cuda="13.0", **env):
    """Run the command beside a made-up torch, with no other package in sight."""
    if torch:
        (folder / "torch").mkdir()
        (folder / "torch/__init__.py").touch()
        (folder / "torch/version.py").write_text(f"__version__ = {torch!r}\ncuda = {cuda!r}\n")
    command = [sys.executable, "-S", "-m", "orchestrator.simulated_gpu", *options, "--", "true"]
    env = os.environ | {"PYTHONPATH": f"{folder}:{ROOT}"} | env
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stderr.count("\n") == 1, done.stderr
    return done


@pytest.mark.parametrize("installed", [{"torch": None}, {"cuda": None}, {"cuda": "12.8"}, {"torch": "2.9.1"}], ids=str)
def test_the_right_torch_is_named(tmp_path, installed):
    done = refusal(tmp_path, **installed)
    assert done.returncode == 1
    assert "pip install 'torch>=2.11'" in done.stderr


def test_a_missing_compiler_is_named(tmp_path):
    assert "apt install g++" in refusal(tmp_path, CXX="no-such-compiler").stderr


def test_missing_headers_are_named(tmp_path):
    (tmp_path / "bin").mkdir()
    for tool in ("g++", "nm", "readelf"):
        (tmp_path / "bin" / tool).touch(mode=0o755)
    assert "nvidia-cuda-runtime" in refusal(tmp_path, PATH=str(tmp_path / "bin"), CXX="").stderr


@pytest.mark.parametrize("options", [("--gpu", "H1000"), ("--count", "0"), ("--count", "65")], ids=" ".join)
def test_a_wrong_gpu_or_count_is_the_users_error(tmp_path, options):
    assert refusal(tmp_path, *options).returncode == 2


def test_of_several_first_uses_one_compiles_and_none_sees_half_a_build(tmp_path, monkeypatch):
    monkeypatch.setenv(build.CACHE_VARIABLE, str(tmp_path))
    builds = []

    def make(folder):
        builds.append(folder)
        time.sleep(0.2)
        (folder / "library").write_text("whole")

    def use(_):
        return (build._cached("part", "digest", make) / "library").read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, range(4))) == ["whole"] * 4
    assert len(builds) == 1


def test_an_interrupted_build_is_begun_again(tmp_path, monkeypatch):
    monkeypatch.setenv(build.CACHE_VARIABLE, str(tmp_path))

    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build._cached("part", "digest", interrupted)
    folder = build._cached("part", "digest", lambda folder: (folder / "whole").touch())
    assert [path.name for path in folder.iterdir()] == ["whole"]


def test_the_wheel_ships_the_native_source(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "-wn", "-o", tmp_path, ROOT], check=True, capture_output=True)
    shipped = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    sources = {str(path.relative_to(ROOT)) for path in build.NATIVE.rglob("*") if path.is_file()}
    assert sources
    assert sources <= shipped
