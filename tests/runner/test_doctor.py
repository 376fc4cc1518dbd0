import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.api import checking
from orchestrator.cli.main import app
from orchestrator.measure.link_task import LinkTask
from orchestrator.spec.placement import ClusterNode
from tests.fake_executor import HARDWARE, FakeExecutor, timed
from tests.needs import ROOT


class Cluster(FakeExecutor):
    def __init__(self, gpus, fails=lambda trial: False, offered=None, **hardware):
        super().__init__(timed)
        self.fails = fails
        self.cluster = [
            ClusterNode(str(n), f"10.0.0.{n}", 8, count if offered is None else offered, None, machine)
            for n, count in enumerate(gpus)
            for machine in [replace(HARDWARE, gpus=["H100"] * count, **hardware)]
        ]

    def run(self, trial):
        return trial.task.result_type("failed", "planted") if self.fails(trial) else super().run(trial)


@pytest.mark.parametrize(
    ("cluster", "status", "said"),
    [
        (Cluster([0]), 0, None),
        (Cluster([4, 2]), 0, None),
        (Cluster([1], lambda t: t.resources.device == "gpu"), 1, "torch cannot train on 1 GPU: planted"),
        (Cluster([1], lambda t: t.target.backend == "tf-multiworker"), 0, "tensorflow cannot train on 1 GPU: planted"),
        (
            Cluster([2], lambda t: t.target.backend != "torch-ddp" and t.resources.workers > 1),
            1,
            "tensorflow cannot train on 2 GPUs",
        ),
        (Cluster([4, 2], lambda t: t.resources.workers == 6), 1, "torch cannot train on 6 GPUs on 2 nodes: planted"),
        (Cluster([0], lambda t: isinstance(t.task, LinkTask)), 1, "The all-reduce of 2 workers failed: planted"),
        (Cluster([0], gpu_error="GPU is lost"), 1, "The GPUs of 10.0.0.0 cannot be read: GPU is lost."),
        (Cluster([1], offered=2), 1, "Ray declares 2 GPUs on 10.0.0.0, and it has 1."),
        (Cluster([2], offered=0), 0, "10.0.0.0 has 2 GPUs and offers none"),
        (Cluster([1], versions={"torch": None, "tensorflow": None}), 1, "Nothing could be tried"),
    ],
)
def test_doctor_fails_on_what_does_not_work(monkeypatch, cluster, status, said):
    monkeypatch.setattr(checking, "open_executor", lambda *_: cluster)
    done = CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False)
    found = json.loads(done.stdout)
    assert (done.exit_code, found["ok"], found) == (status, not status, orchestrator.doctor().to_json())
    assert found["warnings"][0].startswith(said) if said else found["warnings"] == []


def test_a_fallback_of_nccl_is_one_warning(monkeypatch):
    class Slow(Cluster):
        def run(self, trial):
            result = super().run(trial)
            if not isinstance(trial.task, LinkTask):
                return result
            return replace(result, warnings=("fell back",) * trial.resources.workers)

    monkeypatch.setattr(checking, "open_executor", lambda *_: Slow([2, 2]))
    assert orchestrator.doctor().warnings == ["fell back"]


def test_a_self_test_whose_trials_fail_gives_their_error(monkeypatch):
    monkeypatch.setattr(checking, "open_executor", lambda *_: Cluster([1], lambda trial: trial.target.is_users_code))
    found = orchestrator.doctor(self_test=True)
    assert {(answer.ok, answer.got) for answer in found.self_test} == {(False, "failed")}
    assert {"all-reduce over NCCL: mean gradient", "tf32: mantissa bits"} <= {each.name for each in found.self_test}
    assert (found.ok, "In the self-test of timed kernel: planted" in found.warnings) == (False, True)


def test_the_self_test_of_fp32_turns_off_the_machines_tf32(monkeypatch):
    tf32_options = {}

    def fails(trial):
        if getattr(trial.target, "workload", "").endswith(":mantissa_bits"):
            tf32_options[trial.target.precision] = trial.target.options.get("tf32")
        return trial.target.is_users_code

    monkeypatch.setattr(checking, "open_executor", lambda *_: Cluster([1], fails))
    orchestrator.doctor(self_test=True)
    assert tf32_options["fp32"] is False


WITH_TORCH_ALONE = """
import sys
sys.modules.update(dict.fromkeys(["ray", "tensorflow", "keras", "altair", "vl_convert", "optuna", "libcst"]))
"""
FAST_CLOCK = "import time; real = time.perf_counter; time.perf_counter = lambda: 1.25 * real()"
MISCOUNTING = """
from orchestrator.measure.meter import Meter
real = Meter.step_done
Meter.step_done = lambda self, samples, *more, **named: real(self, samples + 1, *more, **named)
"""
SHORTENED = """
from orchestrator.runner import self_test
every, self_test.TAKES = self_test._trials, 1
self_test._trials = lambda *points: [each for each in every(*points) if each[0] in ("timed", "script")]
"""


def self_test(folder, everywhere, first=""):
    (folder / "sitecustomize.py").write_text(everywhere)
    code = f"{first}\nfrom orchestrator.cli.main import main; main()"
    words = [sys.executable, "-c", code, "doctor", "--self-test", "--no-ray", "--json"]
    done = subprocess.run(words, env=os.environ | {"PYTHONPATH": f"{folder}:{ROOT}"}, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done, {answer["name"]: answer["ok"] for answer in json.loads(done.stdout)["self_test"]}


@pytest.mark.slow
def test_the_self_test_passes_with_torch_alone(tmp_path):
    done, answers = self_test(tmp_path, WITH_TORCH_ALONE)
    assert (done.returncode, set(answers.values())) == (0, {True}), done.stdout + done.stderr
    kinds = {"timed kernel", "input stall", "out of memory", "fork after preload", "fp32", "bf16", "fp16", "script"}
    assert {name.partition(":")[0] for name in answers} >= kinds


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "wrong", "right"),
    [(FAST_CLOCK, "step_time_s", "samples_per_step"), (MISCOUNTING, "samples_per_step", "data_wait_s")],
    ids=["clock", "count"],
)
def test_the_self_test_fails_with_a_broken_meter(tmp_path, fault, wrong, right):
    done, answers = self_test(tmp_path, fault, SHORTENED)
    assert (done.returncode, answers[f"timed kernel: {wrong}"], answers[f"script: {wrong}"]) == (1, False, False)
    assert answers[f"timed kernel: {right}"]
