import shlex
from dataclasses import replace

import pytest
import yaml

from orchestrator.backends import BACKENDS
from orchestrator.diagnosis.summarize import summarize, to_try
from orchestrator.remedies.case import Case
from orchestrator.remedies.remedy import changed
from orchestrator.remedies.table import remedies_for
from orchestrator.spec.causes import CAUSES
from orchestrator.sweep.reading import read_sweep
from tests.simulate import WINDOWS, Step, point, simulate


def applicable(at, cause):
    """The point that each remedy makes through sweep keys, by its name among the fixes."""
    changes = {remedy.fix: remedy.change(Case(at), value) for remedy, value in remedies_for(Case(at), [cause])}
    return {name: changed(at, [change]) for name, change in changes.items() if change and change.keys}


def advised(at, **step):
    tables = simulate(
        [at.changed(workers=1), at], lambda p: Step(0.01, **step) if p.workers > 1 else Step(0.01), windows=WINDOWS
    )
    return {fix.name: fix for fix in summarize(tables).curves[0].points[1].fixes}


def slow_link(p):
    sent = 0.5 if p.options.get("compression") == "fp16" else 1
    return Step(0.01 * p.grad_accumulation, communication=0.09 * sent * (p.workers > 1))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scaling", ["weak", "strong"])
def test_flags_and_lines_make_the_sweep_of_the_point_that_is_tried(backend, scaling):
    at = replace(point(2, scaling=scaling, backend=backend), cpus_per_worker=2)
    held = "batch_per_worker" if scaling == "weak" else "global_batch"
    keys = {"workload": "mlp", "backend": backend, "workers": [1, 2], held: 32, "cpus_per_worker": 2}
    every = {name: tried for cause in CAUSES for name, tried in applicable(at, cause).items()}
    fixes = advised(at, communication=0.05, contention=0.05)
    assert len(every.keys() & fixes) >= 4
    for remedy, tried in ((fixes[name], every[name]) for name in every.keys() & fixes):
        assert tried.id != at.id
        assert tried.global_batch == tried.batch_per_worker * tried.workers * tried.grad_accumulation
        assert set(tried.options) <= set(BACKENDS[backend].options)
        assert remedy.changes_optimisation == (tried.global_batch != at.global_batch or remedy.name == "compression")
        by_flags = read_sweep(keys, shlex.split(remedy.flags)[1::2])
        by_lines = read_sweep(keys | yaml.safe_load("\n".join(remedy.sweep_lines)))
        for sweep in (by_flags, by_lines):
            assert getattr(sweep, held) == (getattr(tried, held),)
            assert sweep.grad_accumulation == (tried.grad_accumulation,)
            for group in ("params", "options", "env"):
                assert {name: values[0] for name, values in getattr(sweep, group).items()} == getattr(tried, group)


def test_under_auto_accumulation_the_batch_of_a_worker_stays():
    at = replace(point(2, 8, auto_accumulation=True, grad_accumulation=2), scaling="strong")
    tried = applicable(at, "communication")["accumulation"]
    assert (tried.batch_per_worker, tried.grad_accumulation, tried.global_batch) == (8, 8, 128)


def test_only_what_reaches_a_script_is_applied():
    assert not applicable(point(2, workload="train.py --lr 0.1"), "communication")
    assert not applicable(point(2, workload="train.py"), "communication")
    at = point(2, workload="train.py -b {batch_per_worker} -j {loader_workers}", params={"loader_workers": 2})
    assert set(applicable(at, "communication")) == {"larger_batch"}
    assert applicable(at, "input")["loader_workers"].params == {"loader_workers": 4}
    assert advised(at, communication=0.05)["compression"].code_lines[1].startswith("model.register_comm_hook(")


def test_what_is_in_place_or_out_of_reach_is_not_offered():
    at = point(2, workload="job.py:build", options={"compression": "fp16"}, env={"OMP_NUM_THREADS": "1"})
    assert set(applicable(at, "communication")) == {"accumulation", "larger_batch", "bucket_size"}
    assert set(applicable(at, "contention")) == set(applicable(at, "input")) == {"more_cpus"}
    assert remedies_for(Case(at), ["none"]) == []


def test_the_first_poor_count_and_the_largest_are_tried():
    points = [point(n, model_size=size) for size in (1, 2) for n in (1, 2, 4, 8, 16)]
    tables = simulate(
        points, lambda p: Step(0.1, communication=0.02 * (p.workers - 1) * (p.model_size == 2)), windows=WINDOWS
    )
    ids = {p.id: (p.model_size, p.workers) for p in points}
    assert [(ids[p.point_id], causes) for p, causes in to_try(tables)] == [
        ((2, n), ("communication",)) for n in (4, 16)
    ]


def test_only_a_measured_remedy_has_a_gain():
    at = point(2)
    offered = applicable(at, "communication")
    tried = {"unchanged": at} | {name: offered[name] for name in ("accumulation", "compression", "larger_batch")}
    fixes = simulate(list(tried.values()), slow_link, drift=0, noise=0.01).trials
    fixes = fixes.assign(fix=fixes.point_id.map({p.id: name for name, p in tried.items()}), fix_of=at.id)
    fixes["samples_per_s"] *= 1.5**fixes.repeat
    fixes["status"] = fixes.status.mask(fixes.fix == "larger_batch", "oom")
    tables = replace(simulate([point(1), at], slow_link, windows=WINDOWS), fixes=fixes)

    (curve,) = summarize(tables).curves
    first, second, failed, untried = curve.points[1].fixes
    assert (first.name, first.verdict, first.changes_optimisation) == ("accumulation", "faster", True)
    assert 2.9 < first.gain_low < 4 * 0.1 / 0.13 < first.gain_high < 3.3
    assert second.gain == pytest.approx(0.1 / 0.055, rel=0.03)
    assert (failed.name, failed.gain, failed.error) == ("larger_batch", None, "oom")
    assert (untried.name, untried.gain, untried.error) == ("bucket_size", None, None)

    without = summarize(replace(tables, fixes=fixes[fixes.fix != "unchanged"])).curves[0].points[1]
    assert all(fix.gain is None for fix in without.fixes)


def test_a_worker_with_one_thread_is_not_told_to_limit_its_threads():
    assert "thread_limits" not in applicable(point(2), "contention")


def test_a_script_that_keeps_its_own_batch_is_given_no_figure_for_it():
    larger = advised(point(2, workload="train.py --fast"), communication=0.05)["larger_batch"]
    assert larger.flags is None
    assert larger.advice["value"] == "64"
    [(_, value)] = remedies_for(Case(point(2, batch=0, workload="train.py")), ["small_batch"])
    assert value == "twice its size"


@pytest.mark.parametrize(
    ("waits", "verdict"), [({0: 0.08, 2: 0.04, 8: 0.01}, "faster"), ({0: 0.08, 2: 0.08, 8: 0.08}, "same")]
)
def test_values_that_the_user_swept_are_compared(waits, verdict):
    points = [point(1, workload="job.py:build", params={"loader_workers": n}) for n in waits]
    tables = simulate(
        points, lambda p: Step(0.01, input=waits[p.params["loader_workers"]]), windows=WINDOWS, drift=0, noise=0.005
    )
    fix = next(fix for fix in summarize(tables).curves[0].points[0].fixes if fix.name == "loader_workers")
    assert (fix.verdict, fix.gain) == (verdict, pytest.approx(0.09 / (0.01 + waits[8]), rel=0.03))
    assert verdict == "same" or fix.flags == "--set params.loader_workers=8"


def test_advice_that_a_trial_has_refuted_is_not_given_at_another_count():
    points = [point(n) for n in (1, 2, 4)]
    tried = {"unchanged": points[1], "bucket_size": applicable(points[1], "communication")["bucket_size"]}
    fixes = simulate(list(tried.values()), slow_link, drift=0, noise=0.005).trials
    fixes = fixes.assign(fix=fixes.point_id.map({p.id: name for name, p in tried.items()}), fix_of=points[1].id)
    _, two, four = summarize(replace(simulate(points, slow_link, windows=WINDOWS), fixes=fixes)).curves[0].points
    assert [fix.verdict for fix in two.fixes if fix.name == "bucket_size"] == ["same"]
    assert [fix.name for fix in four.fixes] == ["accumulation", "larger_batch", "compression"]
