"""The results folder can be read at any moment."""

import pandas as pd
import pytest

from orchestrator.errors import InputError
from orchestrator.report.wording import word
from orchestrator.results import parquet
from orchestrator.results.folder import Folder
from orchestrator.results.rows import TrialRow
from orchestrator.results.store import Store, read_steps, read_tables
from orchestrator.spec.point import Point
from orchestrator.spec.result import LinkRow, StepRow, TimeResult

STEPS = [StepRow(0, 0, True, 0.2, None, 8), StepRow(0, 1, False, 0.1, 0.0, 8)]


def opened(path):
    store = Store(Folder(path), word)
    store.begin("name: x\n", {})
    return store


def add(store, name, model_size=None, **params):
    point = Point(name, "torch-ddp", "cpu", "weak", 1, 1, 8, 8, model_size=model_size, params=params)
    store.add([row := TrialRow(point, 0, TimeResult("ok", steps=STEPS))])
    return row.id


def test_both_tables_open_before_the_first_trial(tmp_path):
    opened(tmp_path)
    assert "samples_per_s" in pd.read_parquet(tmp_path / "trials.parquet")
    assert "step_time_s" in pd.read_parquet(tmp_path / "steps.parquet")


def test_a_link_is_known_again_by_its_library(tmp_path):
    opened(tmp_path).add_links([LinkRow("gpu", "nccl (NVLink, TCP)", 4, 2, 4, 0.1, 60)])
    assert opened(tmp_path).probed == {("gpu", "nccl", 4, 2)}


def test_swept_columns_take_their_values_type_and_widen(tmp_path):
    add(opened(tmp_path), "a", 8, rate=1, shape=[2, 2])
    add(opened(tmp_path), "b", 9, rate=0.5, new=True)
    trials = pd.read_parquet(tmp_path / "trials.parquet")
    assert (trials["model_size"].dtype, trials["params.rate"].tolist()) == ("int64", [1.0, 0.5])
    assert (trials["params.shape"][0], trials["params.new"][1]) == ("[2, 2]", True)


def test_steps_go_on_in_new_parts_and_those_of_an_unfinished_trial_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROWS_PER_PART", 3)
    store = opened(tmp_path)
    ids = [add(store, name) for name in "abc"]
    monkeypatch.setattr(store._trials, "append", lambda rows: None)  # killed between the two writes
    add(store, "d")
    ids.append(add(opened(tmp_path), "d"))
    assert len(list((tmp_path / "steps.parquet").iterdir())) == 2
    assert pd.read_parquet(tmp_path / "steps.parquet")["trial_id"].tolist() == [each for each in ids for _ in STEPS]
    assert len(read_steps(Folder(tmp_path))) == 8


def test_a_newer_format_is_refused(tmp_path):
    add(opened(tmp_path), "a")
    pd.read_parquet(tmp_path / "trials.parquet").assign(format_version=2).to_parquet(tmp_path / "trials.parquet")
    with pytest.raises(InputError, match="newer release"):
        read_tables(Folder(tmp_path))


def test_a_value_reads_the_same_however_its_column_widened(tmp_path):
    for name, value in enumerate([0, 0.1, "auto", 0]):
        add(opened(tmp_path), str(name), dropout=value)
    assert pd.read_parquet(tmp_path / "trials.parquet")["params.dropout"].tolist() == ["0", "0.1", "auto", "0"]


def test_a_key_in_the_uri_is_not_shown():
    folder = Folder("s3://someone:hunter2hunter2@bucket/x?region=us-east-1&endpoint_override=127.0.0.1:1")
    assert ("hunter2" in str(folder), "@bucket/x" in str(folder)) == (False, True)
