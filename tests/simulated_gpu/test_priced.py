"""Trials on a simulated GPU that prices its operators."""

import contextlib
from pathlib import Path

import pytest

import orchestrator
from orchestrator.errors import OrchestratorError
from orchestrator.simulation.executor import SimulatingExecutor
from orchestrator.spec.link import Link, PricedRehearsal
from orchestrator.spec.placement import Placement, Share
from tests.large import config, real_size_job
from tests.trials import make_trial

pytestmark = pytest.mark.simulated_gpu

SCRIPTS = Path(__file__).parent / "scripts"
FREE = Link("free", 1e15, 0)
PRODUCTS_S = 5 * 2 * 8192**3 / 312e12
"""The script's step at an A100's peak: two products forward, and three backward."""


@pytest.fixture(scope="module")
def run():
    with contextlib.closing(SimulatingExecutor(1, 8, None)) as executor:

        def run_case(case):
            trial = make_trial(
                words=("priced.py", case),
                folder=str(SCRIPTS),
                batch_per_worker=0,
                seconds=0.1,
                device="gpu",
                placement=Placement((Share(executor.nodes()[0], 1),)),
                rehearsal=PricedRehearsal(FREE, FREE, "A100-80GB"),
            )
            executor.prepare([trial], [], 0)
            return executor.run(trial)

        yield run_case


def measured(result):
    assert result.status == "ok", result.error
    return result.measured


def test_a_step_takes_its_products_time_and_checks_for_nan_pass(run):
    step = measured(run("checked"))
    assert 1.1 < step.device_s / PRODUCTS_S < 1.7
    assert step.step_time_s >= step.device_s and not step.warnings
    assert step.reserved_memory_bytes >= step.peak_memory_bytes > 6 * 2**27


@pytest.mark.parametrize(("case", "code"), [("stops", "loss.item() < 0.1"), ("routed", "chosen == 0")])
def test_what_depends_on_values_is_refused_by_its_line(run, case, code):
    lines = (SCRIPTS / "priced.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if code in text)
    with pytest.raises(OrchestratorError, match=f"priced.py:{line}, which depends on the values"):
        run(case)


def test_a_model_larger_than_the_host_is_built_on_it(run):
    assert measured(run("huge")).peak_memory_bytes == pytest.approx(2 * 200 * 2**27, rel=0.01)


@pytest.mark.slow
def test_a_model_larger_than_the_gpu_does_not_fit(run):
    assert run("too_large").status == "oom"


@pytest.mark.slow
def test_an_operator_without_a_price_is_named_and_widens_the_error(run):
    plain, step = measured(run("plain")), measured(run("sorted"))
    assert [note.values for note in step.warnings] == [{"operators": ("sort",)}]
    assert step.device_error > 1.3 * plain.device_error


@pytest.mark.slow
def test_a_slow_loader_has_its_real_time(run):
    step = measured(run("loader"))
    assert step.step_time_s == pytest.approx(0.04, rel=0.25)
    assert step.data_wait_s > 0.005


@pytest.mark.slow
def test_a_compiled_model_has_prices(run):
    step = measured(run("compiled"))
    assert 1.1 < step.device_s / PRODUCTS_S < 1.7 and not step.warnings


@pytest.mark.slow
def test_sharding_makes_a_config_fit(tmp_path):
    job = real_size_job(tmp_path, "llama-1.1b", precision="fp16", params={"seq_len": 512})
    sweep = job | {"backend": "torch-fsdp", "workers": [1, 8], "batch_per_worker": 1}
    [curve] = orchestrator.rehearse(sweep, gpu_type="T4", output=tmp_path / "out").summary().curves
    assert [(point.basis, point.fits) for point in curve.points] == [("simulated", False), ("simulated", True)]


@pytest.mark.slow
@pytest.mark.parametrize("gpu_type", ["V100-16GB", "L40S", "B200"])
def test_a_language_model_runs_on_each_generation(tmp_path, gpu_type):
    sweep = {"workload": config(tmp_path), "workers": [1], "batch_per_worker": 8, "precision": "fp16", "seconds": 0.1}
    assert list(orchestrator.rehearse(sweep, gpu_type=gpu_type, output=tmp_path / "out").trials.status) == ["ok"]
