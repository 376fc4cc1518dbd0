"""What the loop and the answers make of watches, against a fake executor."""

import contextlib
from dataclasses import replace

import pytest

import orchestrator
from orchestrator.analysis.advice import Goal
from orchestrator.analysis.compare import compare
from orchestrator.profiling.task import ProfileResult, ProfileTask
from orchestrator.report.charts import figures
from orchestrator.report.page import page
from orchestrator.report.pictures import Pictures
from orchestrator.report.verdict import verdict
from orchestrator.results.folder import Folder
from orchestrator.results.store import read_tables
from orchestrator.runner.dispatcher import BudgetSpent, Dispatcher
from orchestrator.spec.note import Note
from orchestrator.spec.profile import SiteRow
from tests.fake_executor import FakeExecutor, Listener, quiet, run_on, timed


@pytest.fixture
def run(tmp_path):
    (tmp_path / "train.py").touch()

    def run(executor, *settings, output="out", **options):
        sweep = {"script": "train.py", "workers": [1, 2], "repeats": 3, "base_dir": tmp_path}
        run_on(executor, sweep, tmp_path / output, *settings, **options)
        return orchestrator.load(tmp_path / output)

    return run


def saving(seconds, line=7, code="save(model)"):
    """A checkpoint of 100 x `seconds` in each epoch, which has 100 steps on one worker."""

    def watch(trial):
        each_s = seconds * trial.resources.workers
        result = quiet(trial, checkpoint_s=each_s, recurring_s=each_s, epoch_steps=100 / trial.resources.workers)
        sites = [
            SiteRow("train.py", 3, "step()", "compute", 0.1),
            SiteRow("train.py", line, code, "checkpoint", each_s),
        ]
        return replace(result, sites=sites)

    return FakeExecutor(watch=watch)


def test_the_advice_follows_the_whole_run_and_names_the_line(run):
    results = run(saving(0.2))
    (curve,) = results.summary().curves
    two = curve.points[1]
    assert (two.steady.speedup, two.speedup, two.whole_run.epoch_s) == pytest.approx((2, 1.2, 25))
    assert two.whole_run.share["checkpoint"] == pytest.approx(0.8)
    assert (curve.recommended_workers, two.cause) == (1, "checkpoint")
    assert results.sites().query("workers == 2")[["line", "lost_s"]].values.tolist() == [[7, pytest.approx(0.2)]]
    assert results.whole_run()["speedup"].tolist() == pytest.approx([1, 1.2])
    said = str(verdict(results.summary(), 10))
    assert all(text in said for text in ("1.20x", "steady steps alone: 2.00x", "train.py:7", "watched for 100 steps"))


def test_the_report_shows_the_source_as_text_and_the_parts_of_an_epoch(run):
    results = run(saving(0.2, code="save('<script>x</script>')"))
    tables, summary = results.tables, results.summary()
    drawn = [figure for figure in figures(tables, summary, Goal()) if figure.name == "whole-run"]
    html = page(tables, summary, Goal(), Pictures(drawn))
    assert "&lt;script&gt;x" in html and "<script>" not in html
    assert "2 workers, checkpoints: 20 s" in html
    assert drawn[0].chart().to_dict(validate=True)


def test_every_trial_of_a_job_that_pauses_says_so(run):
    def watch(trial):
        return quiet(
            trial, other_s=0.05 * (trial.resources.workers - 1), recurring_s=0.05 * (trial.resources.workers - 1)
        )

    trials = run(FakeExecutor(watch=watch)).trials
    assert (trials.warnings.str.contains("pauses", na=False) == (trials.workers == 2)).all()


def test_samples_that_two_ranks_share_count_once(run):
    results = run(FakeExecutor(lambda trial: timed(trial, distinct_share=1 / trial.resources.workers)))
    (curve,) = results.summary().curves
    two = curve.points[1]
    assert (two.speedup, two.whole_run.passes_per_epoch) == pytest.approx((1, 2))
    assert (curve.recommended_workers, two.cause) == (1, "repeated_data")


def test_each_point_is_watched_once_even_when_resumed_and_never_without_explain(run):
    first, second, plain = FakeExecutor(), FakeExecutor(), FakeExecutor()
    run(first, "watch=2m")
    run(second, "repeats=5")
    run(plain, "explain=false", output="plain")
    assert sorted((trial.resources.workers, trial.task.schedule.seconds) for trial in first.watched) == [
        (1, 120),
        (2, 120),
    ]
    assert second.ran and not second.watched and not plain.watched


def test_a_trial_that_was_timed_during_a_long_warm_up_is_not_stored(run):
    executor = FakeExecutor(
        lambda trial: timed(trial, 0.1 if trial.task.warm_up_steps >= 40 else 0.5),
        watch=lambda trial: quiet(trial, settled_steps=40),
    )
    assert set(run(executor).trials["step_time_s"]) == {0.1}


def test_a_watch_that_fails_costs_no_trial(run):
    said = Listener()
    results = run(FakeExecutor(watch=lambda trial: ProfileResult("failed", "KeyError: 'val'")), said=said)
    assert results.summary().curves[0].points[1].speedup == pytest.approx(2)
    assert Note("progress.profile_failed", workers=2, error="KeyError: 'val'") in said


def test_compare_names_the_line_that_got_slower_though_it_moved(run, tmp_path):
    run(saving(0.01), output="a")
    run(saving(0.2, line=12), output="b")
    before, after = (read_tables(Folder(tmp_path / name)) for name in "ab")
    assert {(one.line, one.code) for one in compare(before, after).slower_lines} == {(12, "save(model)")}
    assert not compare(after, before).slower_lines


def test_a_built_in_on_made_up_data_is_not_watched(tmp_path):
    executor = FakeExecutor()
    run_on(executor, {"workload": "mlp", "workers": [1, 2], "repeats": 1}, tmp_path / "out")
    assert executor.ran and not executor.watched


def test_break_evens_and_their_charts_follow_the_whole_run(run):
    results = run(
        FakeExecutor(watch=lambda t: quiet(t, other_s=t.resources.workers - 1, recurring_s=t.resources.workers - 1))
    )
    summary = results.summary()
    assert summary.curves[0].points[1].steady.speedup == pytest.approx(2)
    assert [entry.status for entry in summary.break_even] == ["never"]
    (drawn,) = (figure for figure in figures(results.tables, summary, Goal()) if figure.name == "speedup")
    assert "2 workers: 0.18x" in str(drawn.chart().to_dict())


def test_compare_warns_where_only_the_work_between_steps_has_changed(run, tmp_path):
    run(saving(0.01), output="a")
    run(saving(0.2), output="b")
    before, after = (read_tables(Folder(tmp_path / name)) for name in "ab")
    (warning,) = compare(before, after).warnings
    assert warning.code == "compare.whole_run_differs"
    assert warning["workers"] == 2
    assert warning["whole_run"] == pytest.approx(0.24, abs=0.005)
    assert warning["steady"] == pytest.approx(1)
    assert not compare(before, before).warnings


@pytest.mark.parametrize("explain", [False, True])
def test_a_script_that_is_not_watched_is_said_to_be_so(run, explain):
    said = Listener()
    run(FakeExecutor(), f"explain={explain}", said=said)
    assert (Note("progress.not_profiled") in said) != explain


@pytest.mark.parametrize("interruption", [BudgetSpent, KeyboardInterrupt])
def test_a_trial_is_kept_when_its_watch_is_interrupted_and_the_watch_is_made_up(
    run, tmp_path, monkeypatch, interruption
):
    def interrupted(dispatcher, point, task, *more):
        if isinstance(task, ProfileTask):
            raise interruption
        return dispatch(dispatcher, point, task, *more)

    dispatch = Dispatcher.run
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(Dispatcher, "run", interrupted)
        run(saving(0.2), "repeats=1", "budget=1h")
    assert orchestrator.load(tmp_path / "out").trials["status"].tolist() == ["ok"]

    results = run(resumed := saving(0.2), "repeats=1")
    assert (len(resumed.ran), len(resumed.watched)) == (1, 2)
    assert results.whole_run()["speedup"].tolist() == pytest.approx([1, 1.2])
    run(again := saving(0.2), "repeats=1")
    assert again.watched == []
