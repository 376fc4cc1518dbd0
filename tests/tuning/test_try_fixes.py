"""`try_fixes`, against a formula."""

import pandas as pd
import pytest

from orchestrator.remedies.remedy import Remedy
from orchestrator.tuning.tasks import SurveyTask, TuningResult
from tests.fake_executor import Listener, run_on
from tests.fake_tuning import Script

RESTARTS = {"persistent_workers": 0.05}


@pytest.fixture
def sweep(tmp_path):
    (tmp_path / "train.py").touch()
    return {"script": "train.py", "base_dir": tmp_path, "workers": 1, "repeats": 3, "try_fixes": True}


def test_the_remedies_of_tune_are_measured_on_one_worker(sweep, tmp_path):
    trials = run_on(Script(RESTARTS), sweep, tmp_path / "out")
    fixes = pd.read_parquet(tmp_path / "out/fixes.parquet")
    rates = fixes.groupby("fix")["whole_run_samples_per_s"].mean()
    assert rates["persistent_workers"] / rates["unchanged"] == pytest.approx(2, rel=0.05)
    assert set(fixes["fix_of"]) == set(trials["point_id"])
    assert len(trials) == 3


def test_a_healthy_job_has_none_tried(sweep, tmp_path):
    said = Listener()
    run_on(Script({}), sweep, tmp_path / "out", said=said)
    assert said[-1].code == "progress.no_remedy_to_try"


def test_a_second_run_adds_only_the_rounds_that_are_missing(sweep, tmp_path):
    run_on(Script(RESTARTS), sweep, tmp_path / "out")
    again = Script(RESTARTS)
    run_on(again, sweep, tmp_path / "out")
    assert again.ran == []
    run_on(again, sweep, tmp_path / "out", "repeats=4")
    rounds = pd.read_parquet(tmp_path / "out/fixes.parquet").groupby("fix")["repeat"].apply(sorted)
    assert rounds.to_dict() == {"unchanged": [0, 1, 2, 3], "persistent_workers": [0, 1, 2, 3]}


class CannotBeSurveyed(Script):
    def run(self, trial):
        return TuningResult("failed", "the reason") if isinstance(trial.task, SurveyTask) else super().run(trial)


def test_without_a_survey_nothing_is_edited(sweep, tmp_path):
    script = CannotBeSurveyed(RESTARTS)
    run_on(script, sweep, tmp_path / "out")
    assert not any(getattr(trial.task, "edits", ()) for trial in script.ran)


def test_a_remedy_must_name_a_registered_cause():
    with pytest.raises(ValueError, match="'sync'"):
        Remedy("mine", causes=("sync",), advice="")
