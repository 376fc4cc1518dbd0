"""However a model is split, it trains as on one worker."""

import json
from statistics import fmean

import numpy as np
import pytest

from orchestrator.node.combine import combine
from orchestrator.node.ranks import lay_out
from tests.large import FAMILIES, LAYOUTS, config, layout

QUICK = {
    ("llama", "fsdp-tp2", True),
    ("qwen3", "ddp-tp2", False),
    ("built-in", "tp4", False),
    ("llama", "hybrid", False),
}
_ALONE = {}


def model(name, folder):
    if name == "built-in":
        return {"workload": "transformer", "model_size": 256, "params": {"sequence_length": 16, "vocabulary": 256}}
    return {"workload": config(folder, name), "params": {"seq_len": 16}}


def trained(bench, steps=5, **settings):
    """The last step's loss over the global batch, and a sample of the weights."""
    trial = bench.trial(steps=steps, large=True, timeout_s=600, **settings)
    endings = bench.node.run_alone(trial)
    outcome = combine(trial, endings)
    assert outcome.status == "ok", f"{outcome.error}\n{outcome.log}"
    tokens = 16 * trial.target.batch_per_worker * trial.resources.workers // trial.target.tensor_parallel
    assert outcome.measured.tokens_per_s * outcome.measured.step_time_s == pytest.approx(tokens)
    return fmean(each.report.trained.loss for each in endings), np.array(endings[0].report.trained.weights[0])


def trains_as_one(bench, folder, name, split):
    job = model(name, folder)
    if name not in _ALONE:
        _ALONE[name] = trained(bench, batch_per_worker=8, **job), trained(bench, batch_per_worker=2, **job)
    (loss, weights), (other_loss, other_weights) = _ALONE[name]
    found_loss, found_weights = trained(bench, **job, **split)
    assert found_loss == pytest.approx(loss, rel=1e-5) != other_loss
    # Adam turns the rounding of a gradient that is next to zero into a whole step.
    assert (abs(found_weights - weights) < 1e-5).mean() > 0.95 > (abs(other_weights - weights) < 1e-5).mean()


@pytest.mark.parametrize(
    ("name", "split", "checkpointing"),
    [
        pytest.param(*case, marks=[] if case in QUICK else pytest.mark.slow)
        for name in (*FAMILIES, "built-in")
        for split in LAYOUTS
        for case in ((name, split, False), (name, split, True))
        if name != "gpt_neox" or case[1:] == ("fsdp-tp2", True)
    ],
)
def test_every_layout_of_four_workers_has_the_losses_of_one(bench, tmp_path, name, split, checkpointing):
    trains_as_one(bench, tmp_path, name, layout(split, activation_checkpointing=checkpointing))


@pytest.mark.slow
def test_all_of_it_together_with_compile(bench, tmp_path):
    trains_as_one(bench, tmp_path, "llama", layout("fsdp-tp2", activation_checkpointing=True, compile=True))


def test_a_users_job_is_split_by_its_own_plan(bench):
    job = {"workload": "large_jobs.py:split", "grad_accumulation": 2}
    alone = bench.weights(batch_per_worker=8, **job)
    np.testing.assert_allclose(bench.weights(**layout("fsdp-tp2"), **job), alone, atol=1e-5)
    assert not np.allclose(bench.weights(batch_per_worker=4, **job), alone, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "keys", "reason"),
    [
        ("llama", {"num_key_value_heads": 1}, "k_proj has 1 head, which cannot be split 2 ways"),
        ("gpt2", {"n_embd": 64, "n_head": 4, "n_layer": 2}, "no tensor plan"),
    ],
)
def test_a_layout_that_cannot_be_is_skipped_with_its_reason(bench, tmp_path, name, keys, reason):
    outcome = bench.run(workload=config(tmp_path, name, **keys), params={"seq_len": 8}, workers=2, tensor_parallel=2)
    assert (outcome.status, reason in outcome.error) == ("skipped", True), outcome.error


def test_traffic_is_counted_by_kind_and_by_whether_it_leaves_the_node(bench):
    def traffic(name):
        trial = bench.trial(workload="large_jobs.py:split", steps=1, **layout(name))
        sites = lay_out(trial, [bench.node.allocate(trial, 2, (), alone=True) for _ in range(2)])
        measured = combine(trial, bench.node.run([process for site in sites for process in site])).measured
        return measured.gradient_bytes, json.loads(measured.traffic)

    size, hybrid = traffic("hybrid")
    # Half the weights come from the neighbour, in both passes. Gradients are scattered here, then all-reduced across.
    assert hybrid["weight_gathers"] == {"calls": 4, "bytes": size, "bytes_between_nodes": 0}
    assert hybrid["gradient_sync"] == {"calls": 4, "bytes": size, "bytes_between_nodes": size // 2}
    assert traffic("fsdp")[1]["weight_gathers"]["bytes_between_nodes"] == size * 3 // 2
    # An all-reduce of 4 x 16 floats in each block's forward pass, and in the backward pass of all but the first.
    assert traffic("ddp-tp2")[1]["tensor_parallel"] == {"calls": 3, "bytes": 3 * 256, "bytes_between_nodes": 0}


@pytest.mark.parametrize("kind", ["tensor_parallel", "weight_gathers", "gradient_sync"])
def test_leaving_out_one_kind_of_traffic_takes_away_its_delay_alone(bench, kind):
    job = {"workload": "large_jobs.py:split", "params": {"slow": kind}, "explain": True, "seconds": 0.1}
    outcome = bench.run(**layout("fsdp-tp2"), **job)
    times = {row.window: row.step_time_s for row in outcome.diagnostics}
    quick = {name for name, seconds in times.items() if seconds < 0.3}
    assert quick == {f"without_{kind}", "apart", "apart_replay", "solo"} and len(times) == 8, (times, outcome.log)
