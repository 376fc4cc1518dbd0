from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from orchestrator.analysis import ratios
from orchestrator.analysis.curves import split
from orchestrator.analysis.scaling import SINGLE_TIMINGS, scaling
from orchestrator.errors import InputError
from tests.simulate import Step, frame, point, simulate


def pasted(rates, **columns):
    return frame([{"workers": workers, "samples_per_s": rate, **columns} for workers, rate in rates])


def test_curves_are_those_of_curve_id():
    points = [
        point(workers, batch, kind, nodes=nodes, params=params)
        for workers, nodes in ((1, 1), (2, 1), (2, 2))
        for batch in (32, 64)
        for kind in ("weak", "strong")
        for params in ({}, {"depth": 2})
    ]
    points += [
        replace(point(n, 8, auto_accumulation=True, grad_accumulation=4 // n), scaling="strong") for n in (1, 2, 4)
    ]
    trials = pd.DataFrame([p.columns() for p in points])
    found = [{points[row].curve_id for row in curve.rows} for curve in split(trials)]
    assert all(len(ids) == 1 for ids in found)
    assert len(found) == len({p.curve_id for p in points}) == 9


def test_a_key_has_plain_values_and_no_nulls():
    trials = pd.DataFrame([point(params=params).columns() for params in ({}, {"depth": 2})])
    without, with_depth = (curve.key for curve in split(trials))
    assert with_depth == without | {"params.depth": 2}
    assert type(with_depth["params.depth"]) is int
    assert without.keys().isdisjoint({"workers", "nodes", "global_batch", "model_size", "point_id"})


def test_without_a_stated_scaling_the_batch_that_stays_is_held():
    trials = pasted([(1, 10), (2, 18)], global_batch=64).assign(batch_per_worker=[64, 32])
    assert [curve.key for curve in scaling(trials)] == [{"global_batch": 64}]


def test_hardware_and_unknown_columns_tell_pasted_curves_apart():
    trials = pd.concat([pasted([(1, 10), (2, 18)], hardware=gpu, os=os) for gpu in ("K80", "T4") for os in "ab"])
    assert [curve.label for curve in scaling(trials)][:2] == ["hardware=K80, os=a", "hardware=K80, os=b"]
    assert len(scaling(trials)) == 4


def test_single_timings_get_verdicts_and_no_intervals():
    (curve,) = scaling(pasted([(1, 100), (2, 104), (4, 300), (8, 400), (16, 90)]))
    assert [p.verdict for p in curve.points] == ["baseline", "same", "faster", "faster", "slower"]
    assert [p.efficiency for p in curve.points] == pytest.approx([1, 0.52, 0.75, 0.5, 0.9 / 16])
    assert curve.points[-1].marginal_speedup == pytest.approx(90 / 400)
    assert (curve.recommended_workers, curve.fastest_workers) == (4, 8)
    assert all(p.speedup_low is None for p in curve.points)
    assert curve.notes == (SINGLE_TIMINGS,)


def test_min_efficiency_decides_and_a_tie_goes_to_the_smaller():
    trials = pasted([(1, 100), (2, 120), (4, 120)])
    assert [scaling(trials, least)[0].recommended_workers for least in (0.7, 0.6, 0)] == [1, 2, 2]
    with pytest.raises(InputError, match="minimum efficiency"):
        scaling(trials, float("nan"))


def test_placements_are_never_averaged():
    (curve,) = scaling(pasted([(3, 21.6), (3, 50.3)]).assign(nodes=[3, 1]))
    assert [(p.nodes, p.samples_per_s, p.verdict) for p in curve.points] == [(1, 50.3, "baseline"), (3, 21.6, "slower")]


def test_a_failed_baseline_gives_way_and_is_reported():
    trials = pasted([(1, None), (2, 100), (4, 180)]).assign(status=["oom", "ok", "ok"], error=["no room", None, None])
    (curve,) = scaling(trials)
    assert (curve.points[0].status, curve.points[0].error, curve.points[0].verdict) == ("oom", "no room", None)
    assert (curve.baseline_workers, curve.points[2].efficiency) == (2, pytest.approx(0.9))
    assert curve.notes[0].code == "scaling.other_baseline"
    assert curve.notes[0]["used"].workers == 2


def test_drift_widens_only_unpaired_repeats():
    trials = simulate([point(1), point(2)], lambda p: Step(0.1), drift=0.4, noise=0.005, rounds=4).trials
    paired, unpaired = (scaling(table)[0].points[1] for table in (trials, trials.assign(repeat=None)))
    assert 1.9 < paired.speedup_low < paired.speedup_high < 2.1
    assert unpaired.speedup_high / unpaired.speedup_low > 1.5


def test_the_interval_is_the_paired_t_interval_at_alpha_over_looks():
    trials = pasted([(1, 100), (1, 50), (1, 80), (2, 190), (2, 90), (2, 160)]).assign(repeat=[0, 1, 2] * 2)
    logs = np.log([1.9, 1.8, 2.0])
    for looks, t in ((1, 4.3027), (3, 7.6488)):
        found = scaling(trials.assign(looks=looks))[0].points[1]
        assert np.log(found.speedup_high) == pytest.approx(logs.mean() + t * logs.std(ddof=1) / 3**0.5, rel=1e-4)


@pytest.mark.parametrize(("points", "rounds"), [(3, 7), (7, 3)])
def test_missing_cells_give_ordinary_least_squares(points, rounds):
    random = np.random.default_rng(1)
    at, round_ = (np.delete(grid.ravel(), [1, 9, 20]) for grid in np.indices((points, rounds)))
    logs = at * 0.3 + round_ * 0.2 + random.normal(0, 0.05, len(at))
    design = np.hstack([np.eye(points)[at][:, 1:], np.eye(rounds)[round_]])
    effects, (squares,), *_ = np.linalg.lstsq(design, logs)
    freedom = len(logs) - design.shape[1]
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squares / freedom)
    found = ratios.fit(np.exp(logs), at, round_.astype(float)).ratios[1:]
    assert np.log([r.high for r in found]) == pytest.approx(
        (effects + ratios.t_quantile(freedom) * errors)[: points - 1]
    )


def test_points_that_share_no_round_are_compared_unpaired():
    trials = pasted([(1, 100), (1, 110), (2, 200), (2, 220)]).assign(repeat=[0, 1, 2, 3])
    assert scaling(trials)[0].points == scaling(trials.assign(repeat=None))[0].points


@pytest.mark.parametrize("dropped", [pytest.param(0, marks=pytest.mark.slow), 0.1])
def test_intervals_hold_the_true_speedup_in_1000_cases(dropped):
    points = [point(workers, model_size=case) for case in range(1000) for workers in (1, 2, 4)]
    steps = {1: Step(0.1), 2: Step(0.1, communication=0.025), 4: Step(0.1, communication=0.06)}
    trials = simulate(points, lambda p: steps[p.workers], drift=0.2, noise=0.1).trials
    curves = scaling(trials.sample(frac=1 - dropped, random_state=0))
    for workers, truth in ((2, 1.6), (4, 2.5)):
        found = [p for c in curves if c.baseline_workers == 1 and (p := c.point(workers, 1)) and p.speedup_low]
        assert len(found) > 980
        assert 0.92 < np.mean([p.speedup_low <= truth <= p.speedup_high for p in found]) < 0.98


def test_a_scripts_failed_trials_stay_on_the_curve_of_its_observed_precision():
    trials = simulate([point(workers, precision="bf16") for workers in (1, 2, 4)], lambda p: Step(0.01)).trials
    trials.loc[trials["workers"] == 4, ["status", "precision"]] = ["oom", None]
    (curve,) = scaling(trials)
    assert (curve.key["precision"], [each.status for each in curve.points]) == ("bf16", ["ok", "ok", "oom"])


def test_a_failed_trials_times_enter_no_mean():
    trials = pasted([(1, 100), (1, None)]).assign(status=["ok", "timeout"], step_time_s=[0.1, 9])
    (found,) = scaling(trials)[0].points
    assert (found.repeats, found.step_time_s) == (1, 0.1)
