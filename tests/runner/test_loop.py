"""The loop, resuming, budgets, searches and faults, against a fake executor."""

import errno
import shutil
import threading
import time
from dataclasses import fields, replace
from types import SimpleNamespace

import pandas as pd
import pytest

import orchestrator
from orchestrator.errors import InputError, OrchestratorError
from orchestrator.executors import Busy, Lost
from orchestrator.results import schema
from orchestrator.runner import dispatcher
from orchestrator.spec.note import Note
from orchestrator.spec.result import LinkRow, Measurements, StepRow, TimeResult, WindowRow
from tests.fake_executor import HARDWARE, FakeExecutor, Listener, run_on, timed

SWEEP = {"workload": "mlp", "workers": [1, 2], "batch_per_worker": 10, "repeats": 2}
WHOLE = [(1, 0, "ok"), (1, 1, "ok"), (2, 0, "ok"), (2, 1, "ok")]


def rows(trials):
    return sorted(zip(trials["workers"], trials["repeat"], trials["status"], strict=True))


def failing(at, error):
    """Raises at these calls, counted from 0."""
    calls = iter(range(1000))

    def answer(trial):
        if next(calls) in at:
            raise error
        return timed(trial)

    return answer


def test_each_typed_field_is_a_column():
    def names(table):
        return {column.name for column in schema.TABLES[table]} - {"format_version", "trial_id"}

    assert {field.name for field in fields(Measurements)} <= names("trials")
    assert [set(row._fields) for row in (StepRow, WindowRow, LinkRow)] == [
        *map(names, ("steps", "diagnostics", "links"))
    ]


def test_a_grid_runs_each_point_in_each_round_and_probes_each_link_once(tmp_path):
    executor = FakeExecutor(cpus=2)
    trials = run_on(executor, SWEEP | {"workers": [1, 2, 4], "seed": 5}, tmp_path)
    assert rows(trials) == [*WHOLE, (4, 0, "skipped")]
    assert ([trial.target.seed for trial in executor.ran], executor.probed, executor.prepared) == ([5, 5, 6, 6], [2], 1)
    assert orchestrator.load(tmp_path).scaling()["speedup"].tolist()[:2] == pytest.approx([1, 2])


@pytest.mark.parametrize("cut", range(4))
def test_an_interrupted_sweep_measures_only_what_is_missing(tmp_path, cut, monkeypatch):
    monkeypatch.setattr(dispatcher, "classified", lambda error: error)  # Ctrl-C is raised in the waiting thread.
    with pytest.raises(KeyboardInterrupt):
        run_on(FakeExecutor(failing([cut], KeyboardInterrupt)), SWEEP, tmp_path)
    executor = FakeExecutor()
    assert (rows(run_on(executor, SWEEP, tmp_path)), len(executor.ran)) == (WHOLE, 4 - cut)


def test_resuming_measures_what_was_added_and_reserves_nothing_for_nothing(tmp_path):
    run_on(FakeExecutor(), SWEEP, tmp_path)
    run_on(idle := FakeExecutor(), SWEEP, tmp_path)
    run_on(executor := FakeExecutor(), SWEEP, tmp_path, "batch_per_worker=5,10")
    assert (idle.prepared, [trial.target.batch_per_worker for trial in executor.ran]) == (0, [5] * 4)


def test_other_code_or_hardware_is_refused_but_a_new_comment_is_not(tmp_path):
    (tmp_path / "job.py").write_text("import beside\ndef build(ctx): pass")
    (tmp_path / "beside.py").write_text("WIDTH = 4")
    sweep = SWEEP | {"workload": "job.py:build", "base_dir": tmp_path}
    run_on(FakeExecutor(), sweep, tmp_path / "out")
    (tmp_path / "beside.py").write_text("WIDTH = 4  # of each layer")
    assert rows(run_on(FakeExecutor(), sweep, tmp_path / "out")) == WHOLE
    with pytest.raises(InputError, match="its processor is"):
        run_on(FakeExecutor(hardware=replace(HARDWARE, cpu="another")), sweep, tmp_path / "out")
    (tmp_path / "beside.py").write_text("WIDTH = 5")
    with pytest.raises(InputError, match=r"the code has changed in beside\.py"):
        run_on(FakeExecutor(), sweep, tmp_path / "out")


def test_the_jobs_own_failure_stays_until_retry_failed(tmp_path):
    broken = FakeExecutor(
        lambda trial: timed(trial) if trial.resources.workers == 1 else TimeResult("failed", "planted")
    )
    run_on(broken, SWEEP, tmp_path)
    assert (2, 0, "failed") in rows(run_on(FakeExecutor(), SWEEP, tmp_path))
    trials = run_on(FakeExecutor(), SWEEP, tmp_path, retry_failed=True)
    assert trials.query("workers == 2")["status"].tolist() == ["ok", "ok"]


def test_a_job_that_cannot_run_stops_the_sweep(tmp_path):
    executor = FakeExecutor(lambda trial: TimeResult("failed", f"KeyError: {trial.resources.workers}"))
    with pytest.raises(OrchestratorError, match=r"cannot run, so the sweep stops here.\nKeyError: 1"):
        run_on(executor, SWEEP, tmp_path, "batch_per_worker=1,2,4,8")
    assert len(executor.ran) == 2


def test_larger_batches_are_skipped_once_one_runs_out_of_memory(tmp_path):
    executor = FakeExecutor(
        lambda trial: timed(trial) if trial.target.batch_per_worker < 20 else TimeResult("oom", "full")
    )
    trials = run_on(executor, SWEEP, tmp_path, "workers=1", "batch_per_worker=10,20,40")
    assert trials.groupby("batch_per_worker")["status"].agg(list).tolist() == [["ok", "ok"], ["oom"], ["skipped"]]


def test_a_budget_ends_the_sweep_with_what_is_known(tmp_path, monkeypatch):
    executor, said = FakeExecutor(), Listener()
    monkeypatch.setattr(time, "monotonic", lambda: 10.0 * len(executor.ran))
    assert len(run_on(executor, SWEEP, tmp_path, "repeats=100", "budget=25s", said=said)) == 3
    assert said[-1] == Note("progress.budget_spent", budget_s=25, folder=str(tmp_path))


def test_a_budget_also_ends_the_trial_that_is_running(tmp_path):
    executor = FakeExecutor(lambda trial: threading.Event().wait(30))
    assert (len(run_on(executor, SWEEP, tmp_path, "budget=0.2s")), executor.restarts) == (0, 0)


def test_an_adaptive_search_finds_the_break_even_from_fewer_trials_and_promises_no_limit(tmp_path):
    executor, said = (
        FakeExecutor(lambda t: timed(t, t.target.batch_per_worker / 1000 + 0.045 * (t.resources.workers > 1))),
        Listener(),
    )
    batches = ",".join(str(2**power) for power in range(10))
    run_on(executor, SWEEP, tmp_path, "search=adaptive", "repeats=3", f"batch_per_worker={batches}", said=said)
    [found] = orchestrator.load(tmp_path).break_even().query("axis == 'batch_per_worker'")["value"]
    assert (found, len(executor.ran) < 30) == (pytest.approx(45, rel=0.05), True)
    assert [note["bounded"] for note in said.coded("progress.more_trials")] == [False]


def test_a_lost_trial_is_tried_again_but_not_for_ever(tmp_path):
    executor, said = FakeExecutor(failing([1, 2], Lost("a node left"))), Listener()
    assert (rows(run_on(executor, SWEEP, tmp_path / "a", said=said)), executor.prepared) == (WHOLE, 3)
    assert [note["cause"] for note in said.coded("progress.worker_lost")] == ["a node left"] * 2
    with pytest.raises(OrchestratorError, match="lost the same trial 3 times: a node left"):
        run_on(FakeExecutor(failing([1, 2, 3], Lost("a node left"))), SWEEP, tmp_path / "b")


def test_a_bug_of_ours_is_not_a_lost_node(tmp_path):
    executor, said = FakeExecutor(failing([1], KeyError("ours"))), Listener()
    with pytest.raises(OrchestratorError, match=r"(?s)bug in scaling-orchestrator.*KeyError: 'ours'"):
        run_on(executor, SWEEP, tmp_path, said=said)
    assert len(executor.ran) == 2
    assert not said.coded("progress.worker_lost")


def test_a_frozen_executor_is_restarted_and_its_trial_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "GRACE_S", (0.5, 30, 30))
    executor, said = FakeExecutor(), Listener()
    executor.answer = lambda trial: timed(trial) if executor.restarts else threading.Event().wait(60)
    assert rows(run_on(executor, SWEEP, tmp_path, "timeout=0.5", said=said)) == WHOLE
    assert executor.restarts == 1
    assert "no answer after 1 s" in said.coded("progress.worker_lost")[0]["cause"]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), Lost("the actor died")])
def test_a_full_temporary_disk_is_not_the_jobs_fault(tmp_path, monkeypatch, error):
    with monkeypatch.context() as patch, pytest.raises(OrchestratorError, match="temporary disk is full"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**30, free=0))
        run_on(FakeExecutor(failing([2], error)), SWEEP, tmp_path)
    assert len(pd.read_parquet(tmp_path / "trials.parquet")) == 2
    assert rows(run_on(FakeExecutor(), SWEEP, tmp_path)) == WHOLE


def test_a_busy_cluster_is_waited_for_and_then_given_up(tmp_path):
    executor, said, waits = FakeExecutor(), Listener(), []

    def prepare(trials, files, wait_s):
        waits.append(wait_s)
        raise Busy

    executor.prepare = prepare
    with pytest.raises(OrchestratorError, match="not free within 900 s"):
        run_on(executor, SWEEP, tmp_path, "timeout=900", said=said)
    assert waits == [45, 900]
    assert said[-1] == Note("progress.cluster_busy", limit_s=900)


def test_gpus_are_refused_where_there_are_none_and_no_folder_is_left(tmp_path):
    with pytest.raises(InputError, match="asks for GPUs, and this cluster has none"):
        run_on(FakeExecutor(), SWEEP, tmp_path / "out", "gpus=1,2")
    assert not (tmp_path / "out").exists()
