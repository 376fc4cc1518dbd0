"""What users' jobs do, and what goes wrong in them."""

import time

import psutil
import pytest

from tests.notes import codes

FRAMEWORKS = ["torch-ddp", "tf-multiworker"]


def test_prefetched_batches_do_not_hide_a_slow_loader(bench):
    """Two loader processes at 100 ms a batch give 200 samples/s. The slow first step lets them run 16 ahead."""
    params = {"load_ms": 100, "step_ms": 5, "first_step_ms": 1500}
    found = bench.measured(job="with_loader", workers=2, params=params, seconds=1.5)
    assert 160 < found.samples_per_s / 2 < 230
    assert found.data_wait_s > 0.005  # All of the 50 ms that the step and its all-reduce leave over.


def test_nor_does_a_prefetching_dataset(bench):
    params = {"dataset": 1, "load_ms": 100, "step_ms": 5, "first_step_ms": 1500}
    assert 85 < bench.measured("tf-multiworker", params=params, seconds=1).samples_per_s < 112


def test_units_are_counted_as_the_job_says_across_epochs(bench):
    outcome = bench.run(job="tokens", seconds=0.05, explain=True)
    assert (outcome.measured.unit, outcome.measured.samples_per_step) == ("tokens", 21)
    assert {row.window for row in outcome.diagnostics} == {"train", "replay"}


def test_data_that_cannot_start_again_is_explained(bench):
    assert "must be re-iterable" in bench.run(job="one_pass", seconds=0.05).error


def test_unused_parameters_need_no_word_from_the_user(bench):
    assert "trial.unused_parameters" in codes(bench.measured(workers=2, params={"unused": 1}, steps=3).notes)


@pytest.mark.parametrize("backend", ["torch-ddp", "torch-fsdp"])
def test_the_loss_gets_the_users_own_model_not_a_wrapper(bench, backend):
    assert bench.measured(backend, workers=2, params={"inspect": 1}, steps=2).steps == 2


def test_a_fast_wrong_run_is_no_result(bench):
    outcome = bench.run(workers=2, params={"diverge": 1}, steps=3)
    assert (outcome.status, "different weights" in outcome.error) == ("failed", True)


def test_doubts_are_warnings(bench):
    assert bench.measured(workers=2, steps=3).warnings == ()
    assert "trial.same_samples" in codes(bench.measured(workers=2, params={"unsharded": 1}, steps=3).warnings)
    assert "trial.loss_not_finite" in codes(bench.measured(workers=2, params={"loss_scale": "nan"}, steps=3).warnings)


def test_env_and_threads_reach_the_job(bench):
    log = bench.run(job="tells_its_environment", env={"COLOUR": "red"}, threads=2, steps=1).log
    assert "COLOUR red THREADS 2" in log


@pytest.mark.parametrize("backend", FRAMEWORKS)
@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [("raise", "failed", "planted <b>failure</b>"), ("crash", "failed", "SIGSEGV"), ("oom", "oom", "allocate")],
)
def test_the_row_names_the_rank_at_fault_and_its_own_error(bench, backend, fault, status, cause):
    outcome = bench.run(backend, workers=2, params={"fault": fault}, timeout_s=600)
    headline = outcome.error.partition("\n")[0]
    assert (outcome.status, headline.startswith("rank 1 on"), cause in headline) == (status, True, True), outcome.error


@pytest.mark.parametrize("backend", ["torch-ddp", pytest.param("tf-multiworker", marks=pytest.mark.slow)])
def test_a_hang_names_the_rank_and_the_line_and_leaves_no_process(bench, backend):
    bench.run(backend, steps=1)
    before, started = set(psutil.Process().children(recursive=True)), time.monotonic()
    bench.measured(backend, workers=2, steps=4)
    timeout_s = 5 + 3 * (time.monotonic() - started)  # However busy the machine, the ranks get as far as the hang.
    outcome = bench.run(backend, workers=2, params={"fault": "hang"}, timeout_s=timeout_s)
    assert outcome.status == "timeout"
    assert outcome.error.startswith("rank 1 on")
    assert "in fail (plants.py, line" in outcome.error
    assert set(psutil.Process().children(recursive=True)) <= before


def test_the_traceback_starts_in_the_users_code(bench):
    headline, title, frame, *_ = bench.run(job="broken").error.splitlines()
    assert (headline, title) == ("KeyError: 'no such data'", "Traceback (most recent call last):")
    assert "torch_jobs.py" in frame


def test_loader_processes_end_with_their_trial(bench):
    def loaders():
        return [p for p in psutil.process_iter(["cwd", "status"]) if p.info["cwd"] == str(bench.node.code_dir)]

    bench.measured(job="with_loader", params={"load_ms": 1}, steps=2)
    deadline = time.monotonic() + 20
    while loaders() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not loaders()
