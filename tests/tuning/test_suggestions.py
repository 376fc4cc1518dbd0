"""What is faster but not proved is suggested, and the seeded check never passes on nothing."""

import itertools
import math

import pytest

from orchestrator.report.tuned import show, write_report
from orchestrator.results.folder import Folder
from orchestrator.spec.note import Note
from orchestrator.spec.result import TimeResult
from orchestrator.spec.tuning import Finding
from orchestrator.tuning import seeded
from orchestrator.tuning.tasks import SeededTask
from orchestrator.tuning.tuned import Rejected
from tests.fake_tuning import THREE_FAULTS, Script, tune_on

EVER_HIGHER = itertools.count(1.0)


def test_an_unproved_change_is_suggested_and_stays_out_of_the_answer(tmp_path, capsys):
    script = Script({"persistent_workers": 0.05}, effect=lambda on: 0.8 if "find_unused_parameters" in on else 1)
    script.facts = {"ddp": {"find_unused_parameters": True}}
    tuned = tune_on(script, tmp_path)
    assert [each.name for each in tuned.changes] == ["persistent_workers"]
    assert tuned.gain == pytest.approx(2, rel=0.04)
    (found,) = tuned.to_json()["suggestions"]
    only_if = "every parameter gets a gradient in every step of the run"
    expected = {"name": "find_unused_parameters", "value": False, "file": None, "line": None, "only_if": only_if}
    assert expected.items() <= found.items()
    assert found["gain"] == pytest.approx(1.25, rel=0.04)
    assert "find_unused_parameters" not in {each.name for each in tuned.rejected}
    show(tuned, "job", as_json=False)
    write_report(tuned, "job", Folder(tmp_path / "out"))
    for text in (capsys.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert f"Right only if {only_if}." in " ".join(text.split())


def test_an_obstacle_is_named_and_what_was_seen_to_fail_is_not_even_timed(tmp_path):
    script = Script()
    script.findings |= {"synced_reads": Finding("unproved", "a.py:3 clips"), "data": Finding("failed", "it caches")}
    tuned = tune_on(script, tmp_path)
    assert [each.name for each in tuned.changes] == ["num_threads"]
    assert [(each.name, each.obstacle) for each in tuned.suggestions] == [("no_sync", "a.py:3 clips")]
    assert Rejected("persistent_workers", None, Note("tune.not_safe", obstacle="it caches")) in tuned.rejected
    assert not any(edit.kind == "loader" for trial in script.ran for edit in getattr(trial.task, "edits", ()))


def test_an_unproved_change_that_alters_a_seeded_run_is_not_suggested(tmp_path):
    script = Script({"no_sync": 0.05}, loss=lambda on: 1 + ("no_sync" in on))
    del script.findings["synced_reads"]
    tuned = tune_on(script, tmp_path)
    assert (tuned.changes, tuned.suggestions) == ((), ())


class FailsWhenSeeded(Script):
    def run(self, trial):
        return TimeResult("failed", "the reason") if isinstance(trial.task, SeededTask) else super().run(trial)


@pytest.mark.parametrize(
    ("script", "obstacle"),
    [
        (Script(loss=lambda on: None), "tune.nothing_to_compare"),
        (Script(loss=lambda on: math.nan), "tune.own_loss_not_finite"),
        (Script(loss=lambda on: next(EVER_HIGHER)), "tune.not_repeatable"),
        (FailsWhenSeeded(), "tune.own_run_failed"),
    ],
)
def test_with_nothing_to_compare_every_change_is_a_suggestion(tmp_path, script, obstacle):
    tuned = tune_on(script, tmp_path)
    assert tuned.changes == ()
    assert tuned.gain == 1
    assert tuned.patch is None
    assert {each.name for each in tuned.suggestions} == THREE_FAULTS.keys()
    assert {each.obstacle.code for each in tuned.suggestions} == {obstacle}


@pytest.mark.parametrize(
    ("precision", "loss", "verdict"), [("fp32", 1.0024, "failed"), ("bf16", 1.0024, "proved"), ("bf16", 1.1, "failed")]
)
def test_rounding_depends_on_the_precision(precision, loss, verdict):
    own = {"status": "ok", "loss": 1.0}
    assert seeded.compared(own | {"loss": loss}, own, lambda: own, precision).verdict == verdict


def test_a_change_that_needs_an_unproved_one_says_so(tmp_path):
    script = Script({"num_workers": 0.05, "persistent_workers": 0.05})
    script.facts = {"loader": {"num_workers": 0}}
    del script.findings["data"]
    advice = {suggestion.name: suggestion.advice for suggestion in tune_on(script, tmp_path).suggestions}
    assert advice["persistent_workers"].code == "tune.advice_with_need"
    assert advice["persistent_workers"]["needs"] == "num_workers"
