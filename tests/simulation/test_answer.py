"""The answer of `rehearse --gpu-type`, from an executor whose steps are known. It needs no simulated GPU."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import orchestrator
from orchestrator.analysis.answers import CurvePoint
from orchestrator.analysis.compare import compare
from orchestrator.analysis.simulated import with_interval
from orchestrator.api import rehearsing, running
from orchestrator.cli.main import app
from orchestrator.report import pictures
from orchestrator.simulated_gpu.gpus import type_named
from orchestrator.simulation.executor import SimulatingExecutor
from orchestrator.spec.result import TimeResult
from tests.fake_executor import HARDWARE, FakeExecutor, run_on, timed

DEVICE_S = {"H100": 0.1, "L40S": 0.25}
SWEEP = {"workload": "mlp", "workers": [1, 8], "batch_per_worker": 100}
GOAL = {"samples": 3.6e7, "price_per_hour": "H100=3,l40s=1"}


def answer(trial):
    gpu_type, workers = trial.resources.priced_gpu, trial.resources.workers
    if gpu_type == "T4":
        return TimeResult("oom", "CUDA out of memory.")
    link_s = 0.75 if (gpu_type, workers) == ("L40S", 8) else 0
    parts = {"device_s": DEVICE_S[gpu_type], "host_s": 0.01, "exposed_link_s": link_s, "device_error": 0.1}
    return timed(trial, DEVICE_S[gpu_type] + link_s, peak_memory_bytes=2 * 10**10, **parts)


@pytest.fixture
def known_steps(monkeypatch):
    monkeypatch.setattr(rehearsing, "priced_variables", lambda gpu_type: {})
    monkeypatch.setattr(SimulatingExecutor, "prepare", lambda *_: None)
    monkeypatch.setattr(SimulatingExecutor, "run", lambda _, trial: answer(trial))


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr(running.RENDERER, "start", lambda: None)
    monkeypatch.setattr(pictures, "warm_up", lambda: None)
    monkeypatch.setattr("orchestrator.report.files.write_report", lambda *_: None)


def rehearse(tmp_path, *flags):
    sweep = ["--set", "workload=mlp", "--workers", "1,8", "--batch-per-worker", "100", "--output", tmp_path / "out"]
    done = CliRunner().invoke(app, ["rehearse", *map(str, sweep), *flags], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return done


def test_the_cheapest_and_the_quickest_are_chosen_among_the_types(known_steps, no_charts, tmp_path):
    done = rehearse(
        tmp_path, "--gpu-type", "H100,L40S,T4", "--samples", "3.6e7", "--price-per-hour", "H100=3,L40S=1,T4=1"
    )
    assert "cheapest is 1 x L40S (25 h, costs 25.00); quickest is 8 x H100 (75 min, costs 30.00)" in done.stdout
    rows = {" ".join(line.split()[:3]): line for line in done.stdout.splitlines()}
    assert "no" in rows["1 x T4"].split() and "link" in rows["8 x L40S"].split() and "20 GB" in rows["1 x H100"]
    assert "H100: use 8 GPUs (nvlink4 inside a node)" in done.stdout
    assert "Simulated, not measured" in done.stderr and "simulated" in done.stdout.splitlines()[0]


def test_the_json_marks_each_point_and_gives_its_interval(known_steps, no_charts, tmp_path):
    curves = json.loads(rehearse(tmp_path, "--gpu-type", "NVIDIA H100 80GB HBM3", "--json").stdout)["curves"]
    assert [(curve["key"]["gpu_type"], curve["key"]["basis"]) for curve in curves] == [("H100", "simulated")]
    for point in curves[0]["points"]:
        assert (point["basis"], point["fits"], point["bound"]) == ("simulated", True, "device")
        assert [point["step_time_low_s"], point["step_time_high_s"]] == pytest.approx([0.088, 0.1137], rel=0.01)
    assert curves[0]["points"][1]["speedup_low"] > 7.5  # A GPU that is slower than we think is so at every count.


def test_fitting_nowhere_is_an_answer(known_steps, no_charts, tmp_path):
    assert "it fits on none of these" in rehearse(tmp_path, "--gpu-type", "T4").stdout


def test_python_gets_the_same_and_a_later_run_is_set_beside_its_own_gpu(known_steps, no_charts, tmp_path):
    results = orchestrator.rehearse(SWEEP, gpu_type=["H100", "L40S"], deadline="2h", output=tmp_path / "out", **GOAL)
    [advice] = results.advice()
    assert (advice.cheapest.key["gpu_type"], advice.cheapest.workers) == ("H100", 8)
    assert "L40S" in results.chart("time-and-cost").to_json()

    real = FakeExecutor(lambda trial: timed(trial, 0.125), hardware=replace(HARDWARE, gpus=["NVIDIA H100 80GB HBM3"]))
    real.cluster = [replace(node, gpus=8) for node in real.cluster]
    run_on(real, SWEEP | {"repeats": 1, "explain": False}, tmp_path / "real")
    comparison = compare(results.tables, orchestrator.load(tmp_path / "real").tables)
    assert [comparison.miss(match) for match in comparison.matches] == pytest.approx([-0.2, -0.2])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gpu_type": "A100"}, "Use one of A100-40GB, A100-80GB, A100-80GB-PCIe."),
        ({"gpu_type": ""}, "no simulated GPU named"),
        ({"gpu_type": "H100,T4", **GOAL}, "no price for T4"),
        ({"gpu_type": "H100", "samples": 1, "price_per_hour": "H100=cheap"}, "expected a number"),
        ({"gpu_type": "H100", "samples": 1, "price_per_hour": "H100=2,5"}, "expected a number"),
        ({"gpu_type": "H100", "samples": 1, "price_per_hour": "H100=2,h100=3"}, "twice"),
        ({"gpu_type": "H100", "price_per_hour": 1}, "needs the job's size"),
        (GOAL, "not from --gpu-type"),
    ],
)
def test_bad_input_is_refused_before_any_trial(keywords, message, tmp_path):
    with pytest.raises(orchestrator.InputError, match=message):
        orchestrator.rehearse(SWEEP, output=tmp_path / "out", **keywords)
    assert not (tmp_path / "out").exists()


def test_each_listed_gpu_answers_to_both_its_names():
    listed = json.loads(CliRunner().invoke(app, ["rehearse", "--list-gpus", "--json"]).stdout)["gpus"]
    assert {"T4", "V100-16GB", "3090", "4090", "B200"} <= {gpu["gpu_type"] for gpu in listed}
    assert all(type_named(gpu["name"]) == type_named(gpu["gpu_type"].lower()) == gpu["gpu_type"] for gpu in listed)


def test_a_step_that_the_host_bounds_is_less_sure():
    def point(**parts):
        return with_interval(CurvePoint(1, 1, step_time_s=1.0, device_error=0.1, **parts))

    on_device, on_host = point(device_s=1.0, host_s=0.2), point(device_s=0.2, host_s=1.0)
    starved = point(device_s=0.2, host_s=1.0, data_wait_s=0.7)
    assert [each.bound for each in (on_device, on_host, starved)] == ["device", "host", "loader"]
    assert on_host.step_time_high_s - 1 > 3 * (on_device.step_time_high_s - 1)


@pytest.mark.parametrize(
    ("given", "nodes", "links"),
    [
        ({}, 1, ("efa-3200", "nvlink4")),
        ({"workers_per_node": 1, "link": "10Gbit", "node_link": "nvlink3"}, 8, ("10Gbit", "nvlink3")),
    ],
)
def test_a_gpu_has_its_usual_node_unless_another_is_given(known_steps, monkeypatch, given, nodes, links):
    monkeypatch.setattr(rehearsing, "run_with", lambda *arguments: arguments)
    executor, *_, [rehearsal], _ = orchestrator.rehearse(SWEEP, gpu_type="H100", **given)
    executor.close()
    assert len(executor.nodes()) == nodes
    assert (rehearsal.between.name, rehearsal.inside.name) == links
