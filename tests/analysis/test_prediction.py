from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks.prediction import PUBLISHED, on_sparse_split
from orchestrator.analysis.prediction import predict
from orchestrator.analysis.prediction.link import added_s
from orchestrator.errors import InputError
from orchestrator.importing import read_timings
from orchestrator.spec.link import Link
from orchestrator.spec.note import Note
from tests.simulate import Step, frame, point, simulate


def truth(p):
    sync = 0.05 * (p.workers / 8) ** 0.25 if p.nodes > 1 else 0.004 * (p.workers - 1) ** 0.5
    return Step(p.grad_accumulation * (0.01 + 0.001 * p.batch_per_worker), communication=sync)


def filled(workers, batch=32, **settings):
    return point(workers, batch, nodes=-(-workers // 4), **settings)


def sweep(points, **columns):
    return simulate(points, truth, drift=0, noise=0.01, **columns)


@pytest.fixture(scope="module")
def cluster():
    return sweep([filled(workers, batch) for workers in (1, 2, 4, 8, 16) for batch in (16, 64, 256)])


@pytest.fixture(scope="module")
def one_worker():
    """A step of 42 ms, with 5 MB of gradients."""
    return sweep([point(1)], gradient_bytes=5_000_000)


@pytest.mark.parametrize(
    ("workers", "batch", "basis"),
    [(4, 64, "measured"), (3, 64, "interpolated"), (12, 100, "interpolated"), (32, 64, "extrapolated")],
)
def test_a_known_job_is_recovered(cluster, workers, batch, basis):
    (found,) = predict(cluster, workers=workers, batch_per_worker=batch)
    asked = filled(workers, batch)
    true = asked.global_batch / truth(asked).train
    assert (found.basis, found.nodes, found.key["batch_per_worker"]) == (basis, asked.nodes, batch)
    assert found.samples_per_s == pytest.approx(true, rel=0.04)
    assert found.low < true < found.high


def test_intervals_widen_away_from_the_data(cluster):
    widths = [one.high / one.low for one in predict(cluster, workers=[12, 64, 1024], batch_per_worker=16)]
    assert widths == sorted(widths)
    assert widths[-1] > 1.3


@pytest.mark.parametrize("settings", [{"scaling": "strong"}, {"grad_accumulation": 4}])
def test_a_curve_keeps_its_own_batch_settings(settings):
    (found,) = predict(sweep([point(workers, 256, **settings) for workers in (1, 2, 4)]), workers=8)
    asked = point(8, 256, **settings)
    assert found.batch_per_worker == asked.batch_per_worker
    assert found.samples_per_s == pytest.approx(asked.global_batch / truth(asked).train, rel=0.08)


def test_two_nodes_are_never_predicted_from_one():
    tables = sweep([point(workers) for workers in (1, 2, 4)], gradient_bytes=5_000_000)
    one, two = predict(tables, workers=8, nodes=[1, 2])
    assert (one.basis, two.basis, two.samples_per_s, two.low) == ("extrapolated", "unknown", None, None)
    assert two.reason.code == "prediction.link_unknown"


def test_one_count_or_one_batch_shows_no_trend(one_worker):
    assert predict(one_worker, workers=2)[0].basis == "unknown"
    assert predict(sweep([point(1), point(2)]), workers=2, batch_per_worker=64)[0].basis == "unknown"


def test_a_batch_that_ran_out_of_memory_gets_no_figure():
    tables = sweep([point(workers, batch) for workers in (1, 2) for batch in (16, 32, 64)])
    tables.trials.loc[tables.trials["batch_per_worker"] == 64, "status"] = "oom"
    fits, too_large = predict(tables, workers=2, batch_per_worker=[24, 128])
    assert (fits.basis, too_large.basis) == ("interpolated", "unknown")
    assert too_large.reason.code == "prediction.out_of_memory"
    assert predict(tables, workers=8, batch_per_worker=64)[0].reason.code == "prediction.out_of_memory"


def test_a_link_does_not_stand_in_for_a_second_batch(one_worker):
    (found,) = predict(one_worker, workers=2, batch_per_worker=256, link="1Gbit")
    assert found.basis == "unknown"
    assert found.reason.code == "prediction.one_batch"


@pytest.mark.parametrize(
    ("link", "workers", "sync_s"),
    [("100Mbit", 2, 0.421), ("500 Mbps", 2, 0.0843), ("62.5MB/s", 2, 0.0843), ("1GbE", 4, 0.0635)],
)
def test_a_stated_link_adds_the_all_reduce(one_worker, link, workers, sync_s):
    (found,) = predict(one_worker, workers=workers, link=link)
    assert (found.basis, found.nodes) == ("assumed_link", workers)
    gloo_s = 0.001 * (workers - 1)
    assert found.samples_per_s == pytest.approx(32 * workers / (0.042 + sync_s + gloo_s), rel=0.015)
    assert found.low < found.samples_per_s < found.high


@pytest.mark.parametrize(
    ("settings", "all_reduces"), [({}, 1.5), ({"precision": "bf16"}, 1), ({"grad_accumulation": 4}, 6)]
)
def test_fsdp_gathers_in_its_precision_and_for_every_batch(settings, all_reduces):
    added = added_s(Link("", 1e6, 0), {"backend": "torch-fsdp"} | settings, 1e6, (2, 2), 1)
    assert added[1] == pytest.approx(all_reduces)


def test_a_link_costs_the_same_time_when_tokens_are_counted(one_worker):
    tokens = replace(one_worker, trials=one_worker.trials.eval("samples_per_s = 128 * samples_per_s"))
    by_samples, by_tokens = (predict(one, workers=2, link="1Gbit")[0].samples_per_s for one in (one_worker, tokens))
    assert by_tokens == pytest.approx(128 * by_samples)


def test_only_a_link_measured_between_nodes_counts(one_worker):
    def measured(nodes):
        timed = {"device": "cpu", "workers": 2, "nodes": nodes}
        sizes = pd.DataFrame({"message_bytes": [4, 10**7], "all_reduce_s": [0.002, 0.2], **timed})
        links = frame(sizes.eval("bus_bytes_per_s = message_bytes / all_reduce_s"), "links")
        return predict(replace(one_worker, links=links), workers=2, nodes=2)[0]

    assert measured(1).basis == "unknown"
    assert measured(2).samples_per_s == pytest.approx(64 / (0.042 + 0.002 + 0.1), rel=0.01)


def test_a_link_needs_the_gradients_size(cluster):
    assert predict(cluster, workers=8, link="1Gbit")[0].reason.code == "prediction.gradients_unknown"


def test_rows_are_answered_in_order_on_the_curves_they_select():
    rows = [(model, n, rate * n) for model, rate in (("a", 10), ("b", 500)) for n in (1, 2, 4)]
    tables = read_timings(pd.DataFrame(rows, columns=["model", "gpus", "samples/s"]))
    found = predict(tables, at=pd.DataFrame({"model": ["B", "c", "a"], "workers": [3, 2, 8]}))
    assert [one.samples_per_s for one in found] == [pytest.approx(1500, rel=0.02), None, pytest.approx(80, rel=0.03)]
    assert found[1].reason == Note("prediction.no_such_curve", settings=(("model", "c"),))


@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"workers": []},
        {"workers": 0},
        {"workers": [2.5]},
        {"workers": "8"},
        {"workers": 2, "link": "10"},
        {"workers": 2, "link": "0Gbit"},
        {"workers": 2, "at": pd.DataFrame({"workers": [2]})},
        {"at": pd.DataFrame({"nodes": [2]})},
        {"at": pd.DataFrame({"workers": [2, None]})},
    ],
)
def test_a_bad_question_is_refused(one_worker, asked):
    with pytest.raises(InputError):
        predict(one_worker, **asked)


@pytest.mark.parametrize("tables", [2, pytest.param(12, marks=pytest.mark.slow)])
def test_wild_timings_still_give_finite_figures(tables):
    random = np.random.default_rng(0)
    for _ in range(tables):
        workers = random.integers(1, 2000, 6)
        table = {"workers": workers, "nodes": -(-workers // 8), "batch_per_worker": random.choice([1, 4096], 6)}
        timings = pd.DataFrame(table | {"samples_per_s": 10 ** random.uniform(-4, 8, 6)})
        found = predict(read_timings(timings), workers=[1, 7, 10**6])
        assert all(0 < one.low <= one.samples_per_s <= one.high < np.inf for one in found)


@pytest.mark.slow
@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published measurements are not beside the repository")
def test_it_beats_the_reference_formula_on_the_sparse_split():
    reference, error, coverage = on_sparse_split(pd.read_csv(PUBLISHED / "pollux.csv")).mean(skipna=False)
    assert error <= reference * 11 / 12
    assert 0.7 <= coverage <= 0.9


def test_gradients_beyond_one_bucket_can_hide_behind_the_backward_pass():
    (found,) = predict(sweep([point(1)], gradient_bytes=100_000_000), workers=2, link="10Gbit")
    # An all-reduce of 84.3 ms and gloo's own 1 ms, and half of the 28 ms of backward pass.
    assert found.samples_per_s == pytest.approx(64 / (0.042 + 0.0853 - 0.014), rel=0.015)


def grid(rates):
    rows = [(n, batch, rate) for batch, own in rates.items() for n, rate in zip((1, 2, 4, 8), own, strict=False)]
    return read_timings(pd.DataFrame(rows, columns=["gpus", "batch per gpu", "samples/s"]))


def test_a_measured_fall_pulls_the_figure_down_widens_it_and_is_named():
    rising = {16: (100, 195, 380, 700), 32: (120, 235, 460, 880), 64: (130, 255, 500, 960)}
    falling = rising | {16: (100, 195, 380, 210), 64: (130, 255, 500, 330)}
    up, down = (predict(grid(rates), workers=32, batch_per_worker=32)[0] for rates in (rising, falling))
    assert up.warnings == ()
    assert up.samples_per_s > 2500
    assert up.speedup == pytest.approx(up.samples_per_s / 120)
    assert down.warnings == (Note("prediction.fell", before=4, top=8),)
    assert down.samples_per_s < 880
    assert down.low < 300 and down.high / down.low > 3 * up.high / up.low
    assert predict(grid(falling), workers=3, batch_per_worker=32)[0].warnings == ()


def test_two_single_timings_give_a_wide_interval_far_beyond_them():
    [found] = predict(grid({32: (100, 196)}), workers=8)
    assert found.low < 0.75 * found.samples_per_s


@pytest.mark.parametrize("seed", range(12))
def test_adding_a_network_never_makes_a_job_faster(seed):
    rng = np.random.default_rng(seed)
    sync_s, growth = 10 ** rng.uniform(-4, -1), rng.uniform(0, 1.5)
    counts = [1, 2, 4, 8][: rng.integers(2, 5)]
    tables = simulate(
        [point(workers) for workers in counts],
        lambda p: Step(0.03, communication=sync_s * (p.workers - 1) ** growth),
        drift=0,
        noise=0.02,
        gradient_bytes=int(10 ** rng.uniform(4, 9)),
    )
    workers = [2, 4, 8, 16, 64]
    on_one_node = {found.workers: found.samples_per_s for found in predict(tables, workers=[1, *workers, 32])}
    fast, slow = (predict(tables, workers=workers, nodes=[2, 8], link=link) for link in ("400Gbit", "1Gbit"))
    pairs = [(one, other) for one, other in zip(fast, slow, strict=True) if one.nodes <= one.workers]
    assert len(pairs) == 8
    for found, slower in pairs:
        assert slower.samples_per_s <= found.samples_per_s <= on_one_node[found.workers]
        assert found.samples_per_s <= found.nodes * on_one_node[found.workers // found.nodes]
        assert found.low <= found.samples_per_s <= found.high
