from dataclasses import replace

import pandas as pd
import pytest

from orchestrator.analysis.compare import compare
from orchestrator.analysis.compare.differences import Difference
from orchestrator.errors import InputError
from orchestrator.importing import read_timings
from orchestrator.spec.note import Note
from tests.simulate import Step, point, simulate


def run(seed, pace=1.0, workers=(1, 2, 4), batch=32, rounds=3, **settings):
    points = [point(count, batch, **settings) for count in workers]
    return simulate(points, lambda p: Step(0.05 / pace), seed=seed, rounds=rounds, drift=0.02, noise=0.02)


def table(*rows):
    return read_timings(pd.DataFrame(rows, columns=["gpus", "img/s"]))


def test_the_gate_passes_one_job_twice_and_fails_a_planted_slowdown():
    pairs = [(run(seed), run(seed + 100), run(seed + 100, pace=0.85)) for seed in range(30)]
    assert sum(compare(first, again, 0.95).tripped for first, again, _ in pairs) <= 2
    assert all(compare(first, slowed, 0.95).tripped for first, _, slowed in pairs)


def test_the_interval_is_students():
    (match,) = compare(table((1, 100), (1, 110), (1, 90)), table((1, 80), (1, 85), (1, 75))).matches
    # scipy.stats.ttest_ind on the logarithms
    assert (match.ratio.value, match.ratio.low, match.ratio.high) == pytest.approx((0.8016, 0.6632, 0.969), abs=1e-4)
    assert match.verdict == "slower"


def test_unequal_counts_of_repeats_get_welchs_interval():
    steady = table(*[(1, rate) for rate in (100, 101, 99, 100, 101, 99)])
    (match,) = compare(steady, table((1, 80), (1, 90), (1, 70))).matches
    # By hand: a standard error of 0.07268 in the logarithms, and 2.010 degrees of freedom.
    assert match.ratio.low == pytest.approx(0.583, abs=1e-3)
    assert match.ratio.high == pytest.approx(1.086, abs=1e-3)


def test_a_single_timing_borrows_the_other_runs_noise():
    (match,) = compare(table((1, 100), (1, 101), (1, 99)), table((1, 80))).matches
    assert match.ratio.high == pytest.approx(0.841, abs=1e-3)


def test_one_of_many_points_needs_stronger_evidence():
    before, after = [(1, 100), (1, 105), (1, 95)], [(1, 88), (1, 93), (1, 83)]
    steady = [(count, rate) for count in range(2, 12) for rate in (100, 105, 95)]
    assert compare(table(*before), table(*after), 0.95).tripped
    among_many = compare(table(*before, *steady), table(*after, *steady), 0.95)
    assert not among_many.tripped
    assert among_many.warnings[-1].code == "compare.below_within_noise"


def test_a_sure_but_small_fall_passes():
    found = compare(table((1, 100), (1, 100.1)), table((1, 97), (1, 97.1)), 0.95)
    assert found.matches[0].p_slower < 0.001
    assert not found.tripped


def test_single_timings_are_gated_as_they_stand():
    found = compare(table((1, 100), (2, 200)), table((1, 99), (2, 170)), 0.95)
    assert [match.trips for match in found.matches] == [False, True]
    assert found.warnings[-1].code == "compare.single_timings"


def test_a_point_that_stopped_running_trips_the_gate():
    found = compare(table((1, 100), (2, 200), (4, "OOM")), table((1, 100), (2, "OOM"), (4, 300)), 0.95)
    assert [(m.verdict, m.trips) for m in found.matches] == [("same", False), ("broken", True), ("mended", False)]


def test_unmatched_points_are_listed():
    found = compare(run(0, workers=(1, 2)), run(1, workers=(2, 4)))
    assert [[p.workers for p in side] for side in (found.only_before, found.only_after)] == [[1], [4]]


@pytest.mark.parametrize("other", [{"workers": (8,), "model_size": 32}, {"model_size": 64}])
def test_no_match_is_an_error(other):
    with pytest.raises(InputError, match="No timed point is in both"):
        compare(run(0, model_size=32), run(1, **other))


def test_unlike_units_are_refused():
    with pytest.raises(InputError, match="images and the second tokens"):
        compare(table((1, 100)), read_timings(pd.DataFrame({"gpus": [1], "tokens/s": [100]})))


def test_the_change_under_test_and_the_environment_are_differences():
    def on(tables, torch, host):
        node = {"address": host, "hostname": host, "cores": 8, "gpus": ["T4", "T4"], "versions": {"torch": torch}}
        return replace(tables, environment={"nodes": [node]})

    found = compare(on(run(0), "2.1", "a"), on(run(1, params={"delay": 3}), "2.2", "b"))
    assert len(found.matches) == 3
    assert found.differences == (Difference("params.delay", None, 3), Difference("versions.torch", "2.1", "2.2"))


def test_trials_that_newly_fail_are_mentioned():
    before, after = run(0), run(0)
    after.trials.loc[(after.trials["workers"] == 4) & (after.trials["repeat"] > 0), "status"] = "failed"
    assert Note("compare.more_failures", points=1, failed=2, trials=3) in compare(before, after, 0.95).warnings


def test_a_long_steady_run_does_not_vouch_for_a_short_noisy_one():
    (match,) = compare(table(*[(1, 100), (1, 101)] * 10), table((1, 80), (1, 95))).matches
    assert match.verdict == "inconclusive"


def test_runs_that_differ_only_in_batch_are_compared_and_that_is_named():
    found = compare(run(0), run(1, batch=64))
    assert [match.ratio.value > 1.5 for match in found.matches] == [True] * 3
    assert [(each.before, each.after) for each in found.differences] == [(32, 64)]


def test_each_link_of_a_rehearsal_stands_beside_the_real_run_with_its_miss():
    def rehearsed(link, pace):
        return run(1, pace).trials.assign(basis="rehearsed", link=link, point_id=lambda t: t["point_id"] + link)

    real = run(0)
    rehearsal = replace(real, trials=pd.concat([rehearsed("a", 1), rehearsed("b", 1.5)], ignore_index=True))
    for found in (compare(rehearsal, real), compare(real, rehearsal)):
        rates = [(m.after, m.before) if found.rehearsal == "before" else (m.before, m.after) for m in found.matches]
        misses = [found.miss(match) for match in found.matches]
        assert misses == pytest.approx([ran.samples_per_s / played.samples_per_s - 1 for ran, played in rates])
        assert [abs(miss) > 0.25 for miss in misses] == [False] * 3 + [True] * 3
