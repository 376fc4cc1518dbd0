import pandas as pd
import pytest

import orchestrator
from tests.report.sweeps import store, sweep


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return store(sweep(batches=(32, 512)), tmp_path_factory.mktemp("results") / "x")


def test_a_folder_answers_in_data_frames(folder):
    results = orchestrator.load(folder)
    assert (len(results.trials), len(results.steps)) == (12, 72)
    assert results.scaling()["verdict"].tolist() == ["baseline", "slower", "baseline", "faster"]
    (batch,) = results.break_even().query("axis == 'batch_per_worker'")["value"]
    assert batch == pytest.approx(90, rel=0.3)  # where 1 ms + 0.1 ms a sample equals the 10 ms all-reduce
    assert set(results.causes().query("main")["cause"]) == {"communication"}


def test_a_folder_is_found_by_its_uri_and_by_its_table(folder):
    for source in (folder.as_uri(), folder / "trials.parquet", f"{folder}/"):
        results = orchestrator.load(source)
        assert results.summary().name == "made-up"
        assert len(results.steps) == 72


def test_a_folder_of_folders_points_at_one_inside(folder):
    with pytest.raises(orchestrator.InputError, match="such as x"):
        orchestrator.load(folder.parent)


def test_a_missing_source_is_named(tmp_path):
    with pytest.raises(orchestrator.InputError, match="nowhere"):
        orchestrator.load(tmp_path / "nowhere")


def test_a_data_frame_of_timings():
    results = orchestrator.load(pd.DataFrame({"gpus": [1, 2, 4], "img/s": [100, 200, 400]}))
    assert results.scaling()["speedup"].tolist() == pytest.approx([1, 2, 4])
    assert results.steps.empty
    assert results.predict(workers=[3])["samples_per_s"].tolist() == pytest.approx([300], rel=0.05)
    view = results._repr_html_()
    assert "use 4 workers" in view
    assert "<svg" in view
    with pytest.raises(orchestrator.InputError, match="They have: speedup, throughput"):
        results.chart("ranks")
