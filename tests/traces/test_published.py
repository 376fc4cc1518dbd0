"""Other people's traces from real GPUs, against the figures that are stated for them or were counted in them."""

import gzip
import json
from functools import cache
from pathlib import Path

import pytest

from orchestrator.report.wording import word
from orchestrator.traces.compare import compare
from orchestrator.traces.files import trace_files
from orchestrator.traces.verdict import analyze

TRACES = Path(__file__).parents[3] / "shared" / "data" / "traces"
pytestmark = pytest.mark.skipif(not TRACES.is_dir(), reason="the published traces are not in ../shared/data")


@cache
def verdict(name, whole_file=False):
    return analyze(trace_files([TRACES / name]), whole_file)


STATED_MS = {
    "span_s": 56.518,
    "compute_s": 15.112,
    "exposed_communication_s": 38.343,
    "exposed_copy_s": 1.584,
    "idle_s": 1.479,
    "communication_s": 47.200,
}
"""By TraceLens. It states the 4.122 ms of kernels that recompute activations apart, and drops 0.328 ms of fills."""
MI300X = "single/resnet_ddp_mi300x_rank0.json.gz"


def test_the_figures_that_tracelens_states_are_matched_but_for_what_it_leaves_out():
    [rank] = verdict(MI300X).ranks
    for name in ("span_s", "exposed_copy_s", "communication_s"):
        assert 1000 * getattr(rank, name) == pytest.approx(STATED_MS[name], rel=0.01)
    assert 1000 * rank.compute_s == pytest.approx(STATED_MS["compute_s"] + 4.122 + 0.328, rel=0.001)


@pytest.mark.slow
def test_without_what_tracelens_leaves_out_all_its_figures_are_matched(tmp_path):
    trace = json.loads(gzip.decompress((TRACES / MI300X).read_bytes()))
    events = trace["traceEvents"]
    recomputing = [event for event in events if event["name"].endswith(": recompute_fn")]
    recomputed = {
        event["args"]["correlation"]
        for event in events
        if event.get("cat") == "cuda_runtime"
        and any(0 <= event["ts"] - call["ts"] <= call["dur"] for call in recomputing)
    }
    trace["traceEvents"] = [
        event
        for event in events
        if event.get("cat") != "gpu_memset"
        and (event.get("cat") != "kernel" or event["args"]["correlation"] not in recomputed)
    ]
    (tmp_path / "trace.json").write_text(json.dumps(trace))
    [rank] = analyze([tmp_path / "trace.json"]).ranks
    assert {name: 1000 * getattr(rank, name) for name in STATED_MS} == pytest.approx(STATED_MS, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "idle", "exposed"),
    [
        ("nanogpt_8xh100", [6.8, 18.9, 5.5, 2.7, 2.5, 2.7, 2.4, 2.4], [21.6, 8.4, 21.9, 22.6, 22.5, 23.0, 23.3, 23.2]),
        ("nanogpt_hook_pair/before.json.gz", [1.8], [4.6]),
        ("nanogpt_hook_pair/after.json.gz", [1.8], [4.2]),
        ("resnet50_loader_pair/num_workers_0.json.gz", [39.4], [0]),
        ("resnet50_loader_pair/num_workers_4.json.gz", [23.3], [0]),
        ("single/resnet_ddp_mi300x_rank0.json.gz", [3.0], [63.9]),
        ("single/hta_a100_rank0of2.json.gz", [76.2], [5.9]),
        ("single/hta_a100_rank0of16.json.gz", [64.4], [15.0]),
        ("single/hta_v100_many_collectives.json.gz", [42.3], [20.6]),
        ("single/hta_a100_rank3of8.json.gz", [16.4], [18.6]),
        ("single/hta_v100_rank1of2.json.gz", [3.7], [8.8]),
    ],
)
def test_the_counted_shares_are_matched(name, idle, exposed):
    ranks = verdict(name, whole_file=True).ranks
    assert [100 * rank.idle_s / rank.span_s for rank in ranks] == pytest.approx(idle, abs=2)
    assert [100 * rank.exposed_communication_s / rank.span_s for rank in ranks] == pytest.approx(exposed, abs=2)


@pytest.mark.slow
def test_the_loaders_line_is_first_before_the_fix_and_gone_after():
    before, after = (verdict(f"resnet50_loader_pair/num_workers_{workers}.json.gz") for workers in (0, 4))
    assert (before.cause, before.sites[0].place) == ("input", "resnet50_profiler_api.py:42")
    assert before.sites[0].place not in [site.place for site in after.sites]
    changed = compare(before, after)
    assert (changed.verdict, changed.parts[0].name) == ("faster", "input")


@pytest.mark.slow
def test_a_very_small_effect_is_inconclusive():
    sides = [verdict(f"nanogpt_hook_pair/{side}.json.gz") for side in ("before", "after")]
    assert compare(*sides).verdict == "inconclusive"


@pytest.mark.slow
def test_among_eight_h100s_rank_1_is_waited_for():
    answer = verdict("nanogpt_8xh100")
    assert (answer.cause, answer.straggler) == ("straggler", 1)
    waiting = [rank.waiting_s / rank.communication_s for rank in answer.ranks]
    assert waiting.pop(1) < 0.3
    assert min(waiting) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "told"),
    [("hta_a100_rank0of16", "item() is called 945 times"), ("hta_v100_many_collectives", "2,020 all-reduces")],
)
def test_many_small_calls_are_told(name, told):
    assert told in " ".join(map(word, verdict(f"single/{name}.json.gz").findings))


@pytest.mark.slow
def test_gaps_while_work_is_queued_are_inconclusive():
    answer = verdict("single/hta_a100_rank0of16.json.gz")
    assert answer.cause is None
    assert "CUDA graphs" in " ".join(map(word, answer.findings))
