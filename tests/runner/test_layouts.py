"""What the loop and the answers make of layouts, against a fake executor."""

import json
import sys
from dataclasses import replace

import pytest

import orchestrator
from orchestrator.analysis.advice import Goal
from orchestrator.errors import InputError
from orchestrator.memory.task import SizedJob
from orchestrator.report.charts import figures
from orchestrator.report.layouts import layouts
from orchestrator.report.wording import word
from orchestrator.spec.footprint import PARTS, Footprint, NoFootprint
from orchestrator.spec.note import Note
from orchestrator.spec.placement import ClusterNode
from orchestrator.spec.result import TimeResult, WindowRow
from orchestrator.sweep.placement import DoesNotFit, place
from orchestrator.sweep.points import expand
from orchestrator.sweep.reading import read_sweep
from tests.fake_executor import HARDWARE, FakeExecutor, run_on, timed

GB = 10**9
SWEEP = {"workload": "transformer", "backend": "torch-fsdp", "workers": [1, 2, 4], "repeats": 3, "explain": False}


def footprint(configuration):
    """16 GB shared among the workers, and 1 GB for each sample, shared within a tensor group."""
    job, fill_bytes = configuration.job, configuration.fill_bytes
    fixed, each = 16 * GB // configuration.workers, GB // job.tensor_parallel
    batch = max(1, (fill_bytes - fixed) // each) if fill_bytes else job.batch_per_worker
    return Footprint(batch, fixed + batch * each, dict.fromkeys(PARTS, 1), 1e12)


def trains(trial):
    ways = trial.target.tensor_parallel
    step_s = (0.1 + 0.1 * trial.target.batch_per_worker / ways) * (1 + 0.001 * trial.target.seed)
    return timed(
        trial,
        step_s,
        tensor_parallel=ways,
        peak_memory_bytes=footprint(SizedJob(trial.target, trial.resources.workers)).peak_bytes,
    )


@pytest.fixture
def run(tmp_path):
    def run(executor=None, **keys):
        run_on(executor or FakeExecutor(trains, footprint=footprint), SWEEP | keys, tmp_path / "out")
        return orchestrator.load(tmp_path / "out")

    return run


def test_a_hopeless_point_costs_no_trial_and_the_curve_starts_where_the_model_fits(run):
    executor = FakeExecutor(trains, footprint=footprint)
    results = run(executor, batch_per_worker=1, memory_per_worker="10GB")
    assert {trial.resources.workers for trial in executor.ran} == {2, 4}
    [skipped] = results.trials.query("status == 'skipped'").to_dict("records")
    assert "needs about 17 GB, and a worker has 10 GB" in skipped["error"]
    assert skipped["estimated_memory_bytes"] == 17 * GB
    assert results.summary().curves[0].baseline_workers == 2


def test_each_device_gets_its_own_estimate_and_uncounted_flops_lose_nothing_else(tmp_path):
    def by_device(configuration):
        return Footprint(1, 2 * GB if configuration.on_gpu else GB, dict.fromkeys(PARTS, 1), None)

    executor = FakeExecutor(trains, footprint=by_device)
    executor.cluster = [ClusterNode("id", "127.0.0.1", 8, 1, hardware=executor.cluster[0].hardware)]
    run_on(executor, SWEEP | {"device": ["cpu", "gpu"], "workers": [1], "batch_per_worker": 1}, tmp_path / "out")
    trials = orchestrator.load(tmp_path / "out").trials
    assert dict(zip(trials.device, trials.estimated_memory_bytes, strict=True)) == {"cpu": GB, "gpu": 2 * GB}


def test_each_count_has_its_largest_batch_on_one_curve_and_its_best_layout(run):
    results = run(batch_per_worker="max", memory_per_worker="10GB", tensor_parallel=[1, 2])
    batches = {c.key["tensor_parallel"]: [p.batch_per_worker for p in c.measured] for c in results.summary().curves}
    assert batches == {1: [2, 6], 2: [4, 12]}
    assert (results.trials.eval("global_batch == batch_per_worker * workers / tensor_parallel")).all()
    two, four = results.summary().to_json()["best_layouts"]
    assert (four["workers"], four["peak_memory_bytes"]) == (4, 10 * GB)
    assert four["samples_per_s"] == pytest.approx(24 / 0.7, rel=0.01)
    assert [len(each["ties"]) for each in (two, four)] == [1, 1]  # At twice the batch, a group of two does as much.
    assert len(results.best_layouts()) == 4


def test_a_slower_layout_is_no_tie_and_both_are_shown(run):
    results = run(batch_per_worker=2, workers=4, tensor_parallel=[1, 2], memory_per_worker="9GB")
    [best] = results.summary().best_layouts
    assert (best.key["tensor_parallel"], best.key["batch_per_worker"], best.ties) == (1, 2, ())
    assert "tensor parallel 1" in str(layouts(results.summary()).grid)
    drawn = figures(results.tables, results.summary(), Goal())[0]
    assert drawn.name == "layouts" and drawn.chart().to_dict(validate=True) and "2. TP 2" in drawn.panels[0]


def test_a_largest_batch_that_runs_out_shrinks_and_resumes_so(run):
    def executor():
        return FakeExecutor(
            lambda t: TimeResult("oom", "full") if t.target.batch_per_worker > 25 else trains(t), footprint=footprint
        )

    keys = {"batch_per_worker": "max", "memory_per_worker": "40GB", "workers": 2}
    run(first := executor(), **keys | {"repeats": 1})
    assert [trial.target.batch_per_worker for trial in first.ran] == [32, 27, 22]
    trials = run(executor(), **keys).trials
    assert trials[["status", "batch_per_worker", "estimated_memory_bytes"]].values.tolist() == [["ok", 22, 30 * GB]] * 3
    with pytest.raises(InputError, match="another memory_per_worker"):
        run(**keys | {"memory_per_worker": "20GB"})


def test_with_no_estimate_a_given_batch_still_runs(run):
    executor = FakeExecutor(trains, footprint=lambda trial: NoFootprint("it reads a value"))
    trials = run(executor, batch_per_worker=[2, "max"], workers=1, repeats=1).trials
    assert sorted(trials["status"]) == ["ok", "skipped"] and "it reads a value" in trials["error"].dropna().iloc[0]


@pytest.mark.parametrize(("gpu", "peak"), [("NVIDIA L4", 121e12), ("NVIDIA L40S", 362e12), ("NVIDIA L40", None)])
def test_mfu_goes_by_the_gpus_whole_name(run, gpu, peak):
    executor = FakeExecutor(trains, footprint=footprint)
    executor.cluster = [ClusterNode("id", "127.0.0.1", 8, 2, hardware=replace(HARDWARE, gpus=[gpu] * 2))]
    [row] = run(executor, workers=2, batch_per_worker=4, precision="bf16", repeats=1).trials.to_dict("records")
    assert row["flops_per_step"] == 8e12
    assert row["mfu"] == pytest.approx(8e12 / 0.5 / 2 / peak if peak else float("nan"), nan_ok=True)


def test_mfu_of_fp32_that_was_computed_in_tf32_is_of_that_peak(run):
    executor = FakeExecutor(lambda trial: timed(trial, 0.5, notes=(Note("trial.tf32"),)), footprint=footprint)
    executor.cluster = [ClusterNode("id", "127.0.0.1", 8, 2, hardware=replace(HARDWARE, gpus=["NVIDIA L4"] * 2))]
    [row] = run(executor, workers=2, batch_per_worker=4, repeats=1).trials.to_dict("records")
    assert row["mfu"] == pytest.approx(8e12 / 0.5 / 2 / 60e12, rel=0.02)


def test_the_answer_says_which_traffic_the_slower_layout_pays_for(run):
    def answer(trial):
        full = trial.target.options["shard_size"] == 4
        gathers_s, sync_s = (0.6, 0.2) if full else (0.02, 0.2)
        step_s = 0.1 + gathers_s + sync_s
        times = dict.fromkeys(("solo", "apart", "apart_replay"), 0.1) | dict.fromkeys(("train", "replay"), step_s)
        times |= {"without_weight_gathers": step_s - gathers_s, "without_gradient_sync": step_s - sync_s}
        windows = [
            WindowRow(name, rank, "", 5, s, 0, s)
            for name, s in times.items()
            for rank in range(1 if name == "solo" else 4)
        ]
        traffic = {
            "weight_gathers": {"calls": 4, "bytes": 9e6, "bytes_between_nodes": 9e6 * full},
            "gradient_sync": {"calls": 2, "bytes": 4e6, "bytes_between_nodes": 4e6},
        }
        return replace(timed(trial, step_s, traffic=json.dumps(traffic)), diagnostics=windows)

    executor = FakeExecutor(answer, footprint=footprint)
    executor.cluster = [ClusterNode(name, name, 2, hardware=HARDWARE) for name in "ab"]
    summary = run(
        executor, workers=4, batch_per_worker=1, explain=True, options={"shard_size": [2, 4]}, memory_per_worker="9GB"
    ).summary()
    assert summary.curves[1].points[0].communication_s == pytest.approx({"weight_gathers": 0.6, "gradient_sync": 0.2})
    [best] = summary.best_layouts
    assert best.key["options.shard_size"] == 2
    assert "shard size 4" in word(best.why) and "weight gathers 600 ms (9 MB a step, between nodes)" in word(best.why)
    assert "weight gathers 20 ms (9 MB a step, inside a node)" in word(best.why)


def test_the_search_finds_a_best_that_the_rule_misses_from_a_third_and_resumes(run):
    def answer(trial):
        """Splitting in two is best, and a larger batch helps."""
        rate = {1: 80, 2: 100, 4: 70, 8: 40}[trial.target.tensor_parallel] * trial.target.batch_per_worker**0.1
        return timed(
            trial,
            trial.target.batch_per_worker * 8 / trial.target.tensor_parallel / rate,
            tensor_parallel=trial.target.tensor_parallel,
        )

    keys = {"workers": 8, "tensor_parallel": [1, 2, 4, 8], "batch_per_worker": [1, 2, 4, 8], "search": "adaptive"}
    [best] = run(executor := FakeExecutor(answer), **keys).summary().best_layouts
    assert (best.key["tensor_parallel"], best.key["batch_per_worker"]) == (2, 8)
    assert len({(trial.target.tensor_parallel, trial.target.batch_per_worker) for trial in executor.ran}) == 5
    run(again := FakeExecutor(answer), **keys)
    assert (len(executor.ran), again.ran) == (9, [])


def test_tensor_groups_stay_inside_a_node():
    nodes = [ClusterNode(name, name, 6) for name in "ab"]
    points = expand(read_sweep(SWEEP | {"workers": [6, 8], "tensor_parallel": [4, 8]}), nodes)
    by_size = {(point.tensor_parallel, point.workers): point for point in points}
    assert sorted(by_size) == [(4, 6), (4, 8), (8, 8)] and "multiple of 4 workers" in by_size[4, 6].obstacle
    assert [share.workers for share in place(by_size[4, 8], nodes).shares] == [4, 4]
    with pytest.raises(DoesNotFit, match="stays inside a node"):
        place(by_size[8, 8], nodes)


@pytest.mark.parametrize(
    ("keys", "text", "message"),
    [
        ({"workload": "hf:absent.json"}, "", "absent.json cannot be read"),
        ({"workload": "hf:c.json"}, "{,", "c.json is not JSON"),
        ({"workload": "hf:c.json"}, "{}", "no model_type"),
        ({"workload": "hf:c.json", "params": {"sequence_length": 8}}, '{"model_type": "llama"}', "It has seq_len"),
        ({"workload": "mlp", "memory_per_worker": 24}, "", "like 24GB"),
        ({"script": "c.json", "tensor_parallel": 2}, "", "a script splits its own model"),
        ({"script": "c.json", "batch_per_worker": "max"}, "", "For a script, list batches"),
    ],
)
def test_a_mistake_is_named(tmp_path, keys, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_sweep(keys | {"base_dir": tmp_path})


def test_without_transformers_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="pip install transformers"):
        read_sweep({"workload": "hf:some/model"})
