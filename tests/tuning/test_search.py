"""The whole of `tune`, against a formula."""

import time

import pandas as pd
import pytest

from orchestrator import InputError, OrchestratorError
from orchestrator.report.tuned import show, write_report
from orchestrator.report.wording import worded
from orchestrator.results.folder import Folder
from orchestrator.spec.note import Note
from orchestrator.spec.result import TimeResult
from tests.fake_executor import FakeExecutor, run_on
from tests.fake_tuning import THREE_FAULTS, Script, switched_on, tune_on


def whys(tuned):
    return {each.name: each.why for each in tuned.rejected}


def test_three_faults_are_found_at_once_and_nothing_else_is_kept(tmp_path):
    script = Script()
    tuned = tune_on(script, tmp_path)
    shares = {change.name: change.gain for change in tuned.changes}
    assert shares == pytest.approx({name: 1 + cost / 0.05 for name, cost in THREE_FAULTS.items()}, rel=0.04)
    assert tuned.workers == 2
    assert tuned.gain_low < 3 < tuned.gain_high
    assert (tuned.before_samples_per_s, tuned.after_samples_per_s) == pytest.approx((16 / 0.15, 16 / 0.05), rel=0.03)
    assert next(on for on in map(switched_on, script.ran) if on).keys() >= THREE_FAULTS.keys()
    assert whys(tuned)["fused"].code == "tune.no_gain"
    assert whys(tuned)["broadcast_buffers"] == Note("tune.not_safe", obstacle="the buffers change in training")
    assert whys(tuned)["bf16"] == Note("tune.not_allowed", kind="numerics")
    assert not any("numerics" in switched_on(trial) for trial in script.ran)
    trials = pd.read_parquet(tmp_path / "out/trials.parquet")
    assert len(trials) == len(script.ran)
    assert trials["remedies.no_sync"].any()


def test_a_second_run_measures_nothing_and_answers_the_same(tmp_path):
    first, again = tune_on(Script(), tmp_path), Script(seed=1)
    assert tune_on(again, tmp_path) == first
    assert again.ran == []


@pytest.mark.parametrize("seed", range(4))
def test_a_healthy_noisy_job_gains_nothing(tmp_path, seed):
    tuned = tune_on(Script({}, noise=0.06, seed=seed), tmp_path)
    assert tuned.changes == ()
    assert tuned.gain == 1
    assert tuned.patch is None


def test_a_gain_that_only_the_search_saw_is_not_reported(tmp_path):
    script = Script({})
    script.effect = lambda on: 0.7 if "fused" in on and sum("fused" in switched_on(t) for t in script.ran) < 2 else 1
    tuned = tune_on(script, tmp_path)
    assert tuned.changes == ()
    assert whys(tuned)["fused"].code == "tune.no_gain"


@pytest.mark.parametrize("status", ["failed", "timeout", "oom"])
def test_a_candidate_that_fails_is_rejected_and_the_rest_are_found(tmp_path, status):
    script = Script(effect=lambda on: TimeResult(status, "the reason") if "no_sync" in on else 1)
    tuned = tune_on(script, tmp_path)
    assert {change.name for change in tuned.changes} == {"persistent_workers", "num_threads"}
    assert whys(tuned)["no_sync"] == Note("tune.trial_failed", status=status, error="the reason")
    assert max(trial.resources.timeout_s for trial in script.ran if switched_on(trial)) < 30


def test_candidates_of_a_job_that_compiles_itself_get_time_to_compile_anew(tmp_path):
    script = Script()
    script.facts["setup"] = {"compiles": True}
    tune_on(script, tmp_path)
    assert min(trial.resources.timeout_s for trial in script.ran if switched_on(trial)) > 60


def test_a_change_of_results_is_rejected_unless_it_was_allowed(tmp_path):
    script = Script(
        effect=lambda on: 0.5 if "numerics" in on else 1,
        loss=lambda on: 1 + 0.01 * len({"no_sync", "numerics"} & {*on}),
    )
    tuned = tune_on(script, tmp_path, allow=["numerics"])
    kept = {change.name: change.changes_numerics for change in tuned.changes}
    assert kept == {"persistent_workers": False, "num_threads": False, "compile": True}
    assert whys(tuned)["no_sync"] == Note("tune.changes_results", loss=1.01, own_loss=1)


def test_changes_that_pay_only_together_are_found(tmp_path):
    pair = {"fused", "gradient_as_bucket_view"}
    tuned = tune_on(Script({}, effect=lambda on: 0.6 if pair <= {*on} else 1), tmp_path)
    assert {change.name for change in tuned.changes} == pair


def test_the_users_lists_join_the_search(tmp_path):
    script = Script({}, effect=lambda on: {1: 1, 2: 0.8, 4: 0.5}[on["chunks"]] * (0.7 if on["MODE"] == "b" else 1))
    tuned = tune_on(script, tmp_path, "params.chunks=1,2,4", "env.MODE=a,b", line="train.py --chunks {chunks} -v")
    assert {change.name: change.value for change in tuned.changes} == {"params.chunks": 4, "env.MODE": "b"}
    assert tuned.args == ("--chunks", "4")
    assert tuned.env == {"MODE": "b"}


def test_a_short_budget_keeps_time_to_confirm_and_the_search_goes_on_later(tmp_path, monkeypatch):
    script, real = Script(), time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: real() + 10 * len(script.ran))
    tuned = tune_on(script, tmp_path, "budget=330")
    assert len(tuned.changes) == 3
    assert len(script.ran) <= 33
    assert tuned.warnings[-1].code == "tune.search_cut_short"
    assert Note("tune.out_of_budget") in whys(tuned).values()
    assert tune_on(script, tmp_path, "budget=1h").warnings == ()


def test_mistakes_are_named(tmp_path):
    with pytest.raises(InputError, match="workers has several values"):
        tune_on(Script(), tmp_path, "workers=1,2")
    with pytest.raises(OrchestratorError, match="cannot be tuned: NameError"):
        tune_on(Script(effect=lambda on: TimeResult("failed", "NameError")), tmp_path)
    with pytest.raises(InputError, match="holds the results of `tune`"):
        run_on(FakeExecutor(cpus=2), {"script": "train.py", "base_dir": tmp_path}, tmp_path / "out")


def test_what_cannot_be_patched_is_given_as_lines_on_the_page_and_in_the_terminal(tmp_path, capsys):
    tuned = tune_on(Script(), tmp_path)
    show(tuned, "<b>", as_json=False)
    write_report(tuned, "<b>", Folder(tmp_path / "out"))
    page = (tmp_path / "out/report.html").read_text()
    for text in (page, capsys.readouterr().out):
        assert "DataLoader(..., persistent_workers=True)" in text
        assert "with 3 changes" in text
    assert "<h1>&lt;b&gt;" in page
    assert "all but no_sync" in page
    assert "the buffers change" in page


def test_the_json_gives_each_reason_as_a_sentence(tmp_path):
    script = Script(effect=lambda on: TimeResult("timeout", "the reason") if "no_sync" in on else 1)
    rejected = worded(tune_on(script, tmp_path)).to_json()["rejected"]
    assert {"name": "no_sync", "value": True, "why": "hung: the reason"} in rejected
    assert {"name": "bf16", "value": None, "why": "not tried: it needs --allow numerics"} in rejected
