import contextlib
import io
import sys

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.analysis.scaling import scaling
from orchestrator.errors import InputError
from orchestrator.importing import Ambiguous, limits, read_timings
from orchestrator.importing.wanted import read_wanted
from orchestrator.results import schema
from orchestrator.spec.note import Note
from tests.needs import ROOT
from tests.simulate import Step, point, simulate

PUBLISHED = ROOT.parent / "shared" / "data" / "published"


@pytest.fixture
def read(tmp_path):
    def reader(text, **flags):
        path = tmp_path / "t.csv"
        path.write_text(text.replace(" // ", "\n"))
        return read_timings(path, **flags)

    return reader


def speedups(tables):
    return sorted([p.speedup and round(p.speedup, 2) for p in curve.points] for curve in scaling(tables.trials))


@pytest.mark.parametrize(
    "text",
    [
        "GPUS;IMG/S // 1;1.000,0 // 2;1.500,0",
        "gpus,img/s/GPU // 1,100 // 2,75",
        "gpus,ms per sample // 1,30 // 2,20",
        "nodes,gpus per node,tokens/s // 1,8,~10k // 2,8,15k",
        "model,1 GPU,2 GPUs // a,100 img/s,150 img/s",
        "Images per second // model,1,2 // a,100,150",
        "GPUs,1,2 // img/s,100,150 // speed-up,1,1.5",
        "Setup,Training time // 1x V100,1h30 // 2x V100,60 min",
        "config,value,unit // 1 GPU,100,img/s // 2 GPUs,150,img/s",
        "gpus,speed // ,img/s // 1,100 // 2,150",
        "gpus,epoch time,steps per epoch // 1,90 s,1000 // 2,60 s,500",
        "gpus,step,batch per gpu // 1,300 ms,1 // 2,400 ms,1",
        "gpus,time per epoch (full pass) // 1,90 // 2,60",
        "gpus,seconds,samples // 1,10,1000 // 2,20,3000",
        "gpus,total time,epochs // 1,90 s,1 // 2,120 s,2",
        "gpus,step_ms,data_ms,global_batch // 1,90,10,64 // 2,60,30,64",
        "gpus,num_workers,img/s // 1,4,100 // 2,8,150",
        "gpus,img/s,speedup,efficiency,notes // 1,100,1,100%,base // 2,150,1.5,75%,loader-bound",
        "gpus,img/s,lr,what I saw // 1,100,0.1,fine // 2,150,0.2,noisy",
        "gpus,img/s // 1,100 // 2,150 // Total,250 // Measured on a Tuesday",
        "model,gpus,img/s // ResNet,1,100 // resnet,2,150",
        "gpus,batch per gpu,img/s // 1,64,100 // 2,48,150",
        "gpus,micro batch,global batch,tokens/s // 1,4,64,100 // 2,4,64,150",
    ],
)
def test_many_ways_to_say_one_and_a_half(read, text):
    assert speedups(read(text)) == [[1, 1.5]]


@pytest.mark.parametrize("name", ["tensor_parallel", "pipeline_parallel", "hardware"])
def test_what_a_sweep_observes_is_a_setting_in_other_tables(read, name):
    tables = read(f"{name},gpus,tokens_per_s // 1,2,100 // 1,4,150 // 2,2,50 // 2,4,100")
    assert [str(curve.key[name]) for curve in scaling(tables.trials)] == ["1", "2"]


@pytest.mark.parametrize(
    "text",
    [
        "flavour,gpus,img/s // a,1,100 // a,2,150 // b,1,50 // b,2,100",
        "knob,gpus,img/s // 1,1,100 // 1,2,150 // 2,1,50 // 2,2,100",
        "model,gpus,img/s // a,1,100 // ,2,150 // b,1,50 // ,2,100",
        "gpus,img/s // ResNet, // 1,100 // 2,150 // VGG, // 1,50 // 2,100",
        "gpus,img/s // 1,100 // 2,150 // gpus,img/s // 1,50 // 2,100",
        "gpus,fp32 img/s,fp16 img/s // 1,100,50 // 2,150,100",
        "strategy,gpus,img/s // none,1,100 // DP,2,150 // DDP,2,200",
        "setup,img/s // single GPU,100 // 2 GPUs DP,150 // 2 GPUs DDP,200",
    ],
)
def test_unlike_runs_are_never_averaged(read, text):
    assert speedups(read(text)) == [[1, 1.5], [1, 2]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpus,k tokens/s // 2,1.5", {"samples_per_s": 1500}),
        ("gpus,nodes,img/s/node // 16,2,100", {"samples_per_s": 200}),
        ("nodes,gpus per node,img/s // 2,8,100", {"workers": 16}),
        ("num_workers,gpus,img/s // 8,2,100", {"workers": 2}),
        ("count,img/s // 2,100", {"workers": 2}),
        ("gpus,total time,samples,epochs // 2,10 s,100,3", {"samples_per_s": 30}),
        ("gpus,batch per gpu,accumulation,img/s // 2,8,4,128", {"global_batch": 64, "step_time_s": 0.5}),
        ("gpus,batch,step time // 4,2,1 s", {"global_batch": 8, "samples_per_s": 8}),
        ("Milliseconds per step // gpus,global batch,time // 2,8,500", {"samples_per_s": 16}),
        ("gpus,torch version,img/s // 2,1.10,100", {"torch_version": "1.10"}),
        ('[{"config": {"gpus": 2, "model": "a"}, "metrics": {"img/s": 9}}]', {"workers": 2, "model": "a"}),
        ('{"first": {"gpus": 2, "img/s": 9}}', {"workers": 2, "samples_per_s": 9}),
    ],
)
def test_the_figures_of_one_row(read, text, expected):
    assert read(text).trials[list(expected)].to_dict("records") == [expected]


def test_a_batch_smaller_than_the_workers_is_each_workers(read):
    assert speedups(read("gpus,batch,step time // 1,2,1 s // 4,2,1 s")) == [[1, 4]]


def test_columns_of_runs_are_repeats(read):
    assert speedups(read("gpus,run 1,run 2 // 1,100 img/s,100 img/s // 2,150 img/s,150 img/s")) == [[1, 1.5]]


def test_wanted_points_take_the_timings_names(read):
    wanted = pd.DataFrame({"Nodes": [2], "GPUs per node": [8], "Model": ["a"], "batch": [4]})
    points = read_wanted(wanted, read("model,gpus,img/s // a,1,100"))
    assert points.to_dict("records") == [{"nodes": 2, "workers": 16, "model": "a", "batch_per_worker": 4}]


def test_different_models_are_never_one_curve(read):
    tables = read("model,gpus,img/s // a,1,100 // b,2,150")
    assert speedups(tables) == [[1], [1]]
    assert tables.warnings[0].code == "timings.no_curve"


def test_what_is_left_out_is_said_and_can_be_overruled(read):
    text = "gpus,img/s,tag,accuracy // 1,100,a,76 // 2,150,b,75"
    assert read(text).warnings == (
        Note("timings.not_a_setting", column="tag"),
        Note("timings.columns_ignored", columns=("accuracy",)),
    )
    assert speedups(read(text, columns={"TAG": "setting"})) == [[1], [1]]


def test_repeats_are_unpaired_and_give_an_interval(read):
    tables = read("gpus,run,img/s // 1,1,100 // 1,2,102 // 2,1,150 // 2,2,153")
    two = scaling(tables.trials)[0].points[1]
    assert two.speedup_low < 1.5 < two.speedup_high
    assert tables.trials["repeat"].isna().all()
    assert list(tables.trials.columns) == [column.name for column in schema.TRIALS]


def test_repeats_that_are_far_apart_are_doubted(read):
    tables = read("gpus,img/s // 1,100 // 1,300 // 2,150")
    assert tables.warnings[-1] == Note("timings.unlike_repeats", workers=1, spread=3)


def test_a_point_that_may_part_thousands_is_doubted(read):
    tables = read("gpus\timg/s // 1\t950 // 2\t1.480")
    assert tables.warnings[-1] == Note("timings.point_as_decimal", cell="1.480")


def test_times_headed_epoch_have_two_readings(read):
    with pytest.raises(Ambiguous, match="--epoch-is dataset or --epoch-is steps"):
        read("gpus,epoch // 1,25 min // 2,40 min")


def test_cells_with_no_figure_become_statuses(read):
    trials = read("gpus,img/s // 1,OOM // 2,100 // 4,- // 8,crashed").trials
    assert trials["status"].tolist() == ["oom", "ok", "skipped", "failed"]


def test_columns_can_be_named(read):
    tables = read(
        "Karten,Dauer,Stapel // 1,500,8 // 2,800,8",
        columns={"Karten": "workers", "Dauer": "ms/step", "Stapel": "batch-per-worker"},
    )
    assert tables.trials["samples_per_s"].tolist() == [16, 20]


def test_a_plain_batch_beside_step_times_has_two_readings(read):
    with pytest.raises(Ambiguous, match="--batch-is per-worker or --batch-is global") as raised:
        read("gpus,batch,it/s // 1,32,5 // 2,32,4")
    found = {flag: speedups(tables) for flag, tables in raised.value.readings.items()}
    assert found == {"--batch-is per-worker": [[1, 1.6]], "--batch-is global": [[1, 0.8]]}


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("a,img/s // 1,2", {}, "--column NAME=workers"),
        ("gpus,Dauer // 1,2", {}, "--column 'Dauer=ROLE'"),
        ("model,1 GPU,2 GPUs // a,1,2", {}, "time or a rate"),
        ("gpus,img/s // 1,100 // 2,fast", {}, "line 3, column 'img/s': 'fast'"),
        ("gpus,img/s // 1,100 // 2,-5", {}, "line 3"),
        ("gpus,img/s // 1.5,100", {}, "whole number"),
        ("gpus;img/s // 1;950 // 2;1,480", {}, "1.48 or 1480"),
        ("gpus,speed // 1,100 img/s // 2,3 it/s", {}, "one kind of unit"),
        ("gpus,total time // 1,2 h // 2,70", {}, "no unit"),
        ("gpus,img/s // 1,OOM", {}, "no row has"),
        ("gpus,nodes,img/s // 1,1,5 // 1,2,9", {}, "workers-per-node"),
        ("num_workers,img/s // 0,5 // 2,9", {}, "data loader"),
        ("gpus,img/s // 1,5", {"columns": {"cards": "workers"}}, "no such column"),
        ("gpus,img/s // 1,5", {"columns": {"gpus": "banana"}}, "unknown role"),
        ("gpus,img/s // 1,5", {"batch_is": "big"}, "per-worker or global"),
        ('[{"gpus": 1,}]', {}, "line 1: not valid JSON"),
        ('{"gpus": 1} //  // {"gpus": 2,}', {}, "line 3: not valid JSON"),
        ("trial_id,scaling,workers,status,samples_per_s,format_version // a,weak,1,ok,5,2", {}, "newer version"),
    ],
)
def test_messages_name_the_cause(read, text, flags, message):
    with pytest.raises(InputError, match=message):
        read(text, **flags)


WRITERS = {
    "t.xlsx": lambda frame, path: frame.to_excel(path),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.csv": lambda frame, path: frame.to_csv(path),
    "t.tsv": lambda frame, path: frame.to_csv(path, sep="\t", decimal=",", index=False, encoding="utf-16"),
    "columns.json": lambda frame, path: frame.to_json(path),
    "records.json": lambda frame, path: frame.to_json(path, orient="records"),
    "split.json": lambda frame, path: frame.to_json(path, orient="split"),
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(tmp_path, name):
    WRITERS[name](pd.DataFrame({"gpus": [1, 2], "img/s": [100.5, 150.75]}), tmp_path / name)
    assert speedups(read_timings(tmp_path / name)) == [[1, 1.5]]


def test_standard_input_and_dataframes(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"gpus,img/s\n1,100\n2,150\n")))
    assert speedups(read_timings("-")) == [[1, 1.5]]
    frame = pd.DataFrame({"gpus": [1, 2], "total time": pd.to_timedelta(["90min", "1h"])})
    assert speedups(read_timings(frame.set_index("gpus"))) == [[1, 1.5]]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.xlsx", "records.json", None])
def test_own_trials_keep_their_rounds_and_settings(tmp_path, name):
    points = [point(workers, params={"depth": depth}) for workers in (1, 2) for depth in (2, 4)]
    trials = simulate(points, lambda p: Step(0.01 * p.params["depth"], communication=0.002 * p.workers)).trials
    if name:
        WRITERS[name](trials, tmp_path / name)
    tables = read_timings(tmp_path / name if name else trials)

    def answers(frame):
        return [(curve.key, round(curve.points[1].speedup_low, 6)) for curve in scaling(frame)]

    assert answers(tables.trials) == answers(trials)
    assert not tables.warnings


def test_a_label_on_joined_sweeps_parts_them_and_a_derived_column_does_not():
    trials = simulate([point(1), point(2)], lambda p: Step(0.01)).trials
    joined = pd.concat([trials.assign(site="a"), trials.assign(site="b")])
    tables = read_timings(joined.assign(each=joined["samples_per_s"] / joined["workers"]))
    assert [(curve.key["site"], len(curve.points)) for curve in scaling(tables.trials)] == [("a", 2), ("b", 2)]
    assert tables.warnings[0] == Note("timings.not_of_trials", columns=("each",))


def test_the_size_limit(tmp_path, read, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    with pytest.raises(InputError, match="100 MB"):
        read_timings(tmp_path / "huge.csv")
    monkeypatch.setattr(limits, "MAX_ROWS", 1000)
    with pytest.raises(InputError, match="1,000 rows"):
        read("gpus,img/s\n" + "1,2\n" * (limits.MAX_ROWS + 1))


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published measurements are not in ../shared/data")
def test_published_files_are_read_as_they_stand():
    paths = sorted(PUBLISHED.glob("*.csv"))
    assert paths
    for path in paths:
        tables, plain = read_timings(path), pd.read_csv(path)
        curves = scaling(tables.trials)
        found = {(p.workers, round(p.samples_per_s, 3)) for curve in curves for p in curve.points}
        assert found == {(n, round(rate, 3)) for n, rate in zip(plain["workers"], plain["samples_per_s"], strict=True)}
        doubted_efficiencies = [round(warning["doubt"]["efficiency"], 2) for warning in tables.warnings]
        assert doubted_efficiencies == ([1.22] if path.stem == "mosaic_mpt" else [])
    curves = scaling(read_timings(PUBLISHED / "mxnet_k80.csv").trials)
    at_256 = {curve.key["model"]: round(curve.points[-1].speedup, 1) for curve in curves}
    assert at_256 == {"alexnet": 135.5, "inception-v3": 219.1, "resnet-152": 230.6}


NAMES = "gpus,nodes,gpus per node,batch,global batch,batch/gpu,accumulation,model,strategy,x,,img/s,it/s,time,epoch time,img/s/node,speedup,steps,epochs,samples,status,unit,scaling,1 GPU,2 GPUs,4"  # fmt: skip  # noqa: E501
CELLS = [
    "1",
    "2",
    "4",
    "1",
    "2",
    "8",
    "0",
    "",
    "-",
    "OOM",
    "0.5",
    "1e99",
    "7m",
    "3 it/s",
    "a",
    "weak",
    "2x V100",
    "Total",
]


@settings(derandomize=True, deadline=None, max_examples=75, database=None)
@given(st.data())
def test_any_table_gives_trials_or_a_message(data):
    header = ["gpus", "time"][: data.draw(st.integers(0, 2))]
    header += data.draw(st.lists(st.sampled_from(NAMES.split(",")), min_size=1, max_size=3))
    row = st.lists(st.sampled_from(CELLS[:6]) | st.sampled_from(CELLS), min_size=len(header), max_size=len(header))
    frame = pd.DataFrame(data.draw(st.lists(row, min_size=1, max_size=4)), columns=header)
    with contextlib.suppress(InputError):
        trials = read_timings(frame, batch_is="global", epoch_is=data.draw(st.sampled_from([None, "steps"]))).trials
        assert (trials["samples_per_s"][trials["status"] == "ok"] > 0).all()
        assert scaling(trials)


@pytest.mark.parametrize(
    ("said", "status"),
    [("not completed", "failed"), ("finished with errors", "failed"), ("done (OOM)", "oom"), ("done: no errors", "ok")],
)
def test_a_word_of_success_does_not_hide_a_failure(read, said, status):
    assert read(f"gpus,img/s,status // 1,100,ok // 2,150,{said}").trials["status"].tolist() == ["ok", status]


def test_a_list_of_devices_is_no_decimal_comma(read):
    tables = read('gpus,gpu ids,img/s // 1,0,1.250 // 2,"0,1",1.125')
    assert tables.trials["samples_per_s"].tolist() == [1.25, 1.125]
