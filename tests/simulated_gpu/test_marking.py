"""No figure from a simulated GPU passes for a measured one. These tests need no simulated GPU themselves."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import orchestrator
from orchestrator.analysis.compare import compare
from orchestrator.measure.measurements import replicas_differ
from orchestrator.report import comparison
from tests.fake_executor import HARDWARE, FakeExecutor, run_on
from tests.trials import make_trial

SWEEP = {"workload": "mlp", "workers": [1, 2], "repeats": 2, "explain": False}


def executor(simulated_gpu):
    made = FakeExecutor(hardware=replace(HARDWARE, gpus=["NVIDIA H100 80GB HBM3"] * 2, simulated_gpu=simulated_gpu))
    made.cluster = [replace(node, gpus=2) for node in made.cluster]
    return made


def test_simulated_trials_have_their_own_basis_and_ids(tmp_path):
    real = run_on(executor(None), SWEEP, tmp_path / "real")
    simulated = run_on(executor("H100"), SWEEP, tmp_path / "simulated")
    assert set(real.basis) == {"measured"}
    assert set(simulated.basis) == {"simulated"}
    assert set(simulated.gpu_type) == {"H100"}
    assert set(real.point_id).isdisjoint(simulated.point_id)


def test_trials_on_the_cpus_beside_it_are_measured(tmp_path):
    assert set(run_on(executor("H100"), SWEEP | {"device": "cpu"}, tmp_path).basis) == {"measured"}


@pytest.mark.parametrize(("first", "then"), [("H100", None), (None, "H100")])
def test_a_folder_resumes_only_on_its_own_kind(tmp_path, first, then):
    run_on(executor(first), SWEEP, tmp_path)
    again = executor(first)
    run_on(again, SWEEP, tmp_path)
    assert again.ran == []
    with pytest.raises(orchestrator.InputError, match="simulated"):
        run_on(executor(then), SWEEP, tmp_path)


def test_the_summary_and_the_predictions_say_simulated(tmp_path):
    run_on(executor("H100"), SWEEP, tmp_path)
    results = orchestrator.load(tmp_path)
    (curve,) = results.summary().curves
    assert {point.basis for point in curve.points} == {"simulated"}
    assert list(results.predict(workers=[2]).basis) == ["simulated"]


def test_a_comparison_of_simulated_runs_warns(tmp_path):
    run_on(executor("H100"), SWEEP, tmp_path)
    tables = orchestrator.load(tmp_path).tables
    assert "trial.simulated" in [note.code for note in compare(tables, tables).warnings]


@pytest.mark.parametrize("simulated", [True, False])
def test_only_computed_replicas_are_compared(simulated):
    trial = make_trial(workload="mlp", backend="torch-ddp", batch_per_worker=1, workers=2, simulated=simulated)
    trained = SimpleNamespace(weights=[[0.0], [1.0]])
    assert replicas_differ(trial, [SimpleNamespace(report=SimpleNamespace(trained=trained))]) != simulated


def test_a_comparison_with_a_real_run_names_the_simulated_side(tmp_path, capsys):
    for name, gpu in (("real", None), ("simulated", "H100")):
        run_on(executor(gpu), SWEEP, tmp_path / name)
    comparison.show(
        compare(orchestrator.load(tmp_path / "real").tables, orchestrator.load(tmp_path / "simulated").tables)
    )
    assert "after (simulated)" in capsys.readouterr().out
