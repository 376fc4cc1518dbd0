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
from orchestrator.spec.note import Note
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


def cannot_train(framework, workers, nodes=1):
    return Note("doctor.cannot_train", framework=framework, workers=workers, nodes=nodes, error="planted")


def notes(check_up):
    return [Note(warning.code, **warning.values) for warning in check_up.warnings]


@pytest.mark.parametrize(
    ("cluster", "status", "first"),
    [
        (Cluster([0]), 0, None),
        (Cluster([4, 2]), 0, None),
        (Cluster([1], lambda t: t.resources.device == "gpu"), 1, cannot_train("torch", 1)),
        (Cluster([1], lambda t: t.target.backend == "tf-multiworker"), 0, cannot_train("tensorflow", 1)),
        (
            Cluster([2], lambda t: t.target.backend != "torch-ddp" and t.resources.workers > 1),
            1,
            cannot_train("tensorflow", 2),
        ),
        (Cluster([4, 2], lambda t: t.resources.workers == 6), 1, cannot_train("torch", 6, nodes=2)),
        (
            Cluster([0], lambda t: isinstance(t.task, LinkTask)),
            1,
            Note("doctor.all_reduce_failed", workers=2, nodes=1, error="planted"),
        ),
        (
            Cluster([0], gpu_error="GPU is lost"),
            1,
            Note("doctor.gpus_unreadable", address="10.0.0.0", error="GPU is lost"),
        ),
        (Cluster([1], offered=2), 1, Note("doctor.gpus_missing", address="10.0.0.0", declared=2, present=1)),
        (
            Cluster([2], offered=0),
            0,
            Note("doctor.gpus_not_offered", address="10.0.0.0", gpus=2, variable="CUDA_VISIBLE_DEVICES"),
        ),
        (Cluster([1], versions={"torch": None, "tensorflow": None}), 1, Note("doctor.no_framework")),
    ],
)
def test_doctor_fails_on_what_does_not_work(monkeypatch, cluster, status, first):
    monkeypatch.setattr(checking, "open_executor", lambda *_: cluster)
    done = CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False)
    check_up = orchestrator.doctor()
    assert done.exit_code == status
    assert check_up.ok == (status == 0)
    assert json.loads(done.stdout) == check_up.to_json()
    assert next(iter(notes(check_up)), None) == first


def test_nodes_that_differ_are_named(monkeypatch):
    cluster = Cluster([1, 1])
    unlike = replace(HARDWARE, gpus=["A100"], versions=HARDWARE.versions | {"tensorflow": None})
    cluster.cluster[1] = replace(cluster.cluster[1], hardware=unlike)
    monkeypatch.setattr(checking, "open_executor", lambda *_: cluster)
    assert notes(orchestrator.doctor()) == [
        Note("doctor.nodes_differ", trait="tensorflow", groups=(("2.22", ("10.0.0.0",)), (None, ("10.0.0.1",)))),
        Note("doctor.nodes_differ", trait="gpu", groups=(("H100", ("10.0.0.0",)), ("A100", ("10.0.0.1",)))),
    ]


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
    assert not found.ok
    assert Note("doctor.self_test_failed", title="timed kernel", error="planted") in notes(found)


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
