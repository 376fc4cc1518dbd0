import shlex
from dataclasses import replace

import pytest
import yaml

from orchestrator.analysis.answers import CAUSES
from orchestrator.analysis.remedies import remedies, to_try
from orchestrator.analysis.summary import summarize
from orchestrator.backends import BACKENDS
from orchestrator.sweep.reading import read_sweep
from tests.simulate import WINDOWS, Step, point, simulate


def applicable(at, cause):
    return {remedy.name: remedy for remedy in remedies(at, cause) if remedy.applicable}


def slow_link(p):
    sent = 0.5 if p.options.get("compression") == "fp16" else 1
    return Step(0.01 * p.grad_accumulation, communication=0.09 * sent * (p.workers > 1))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scaling", ["weak", "strong"])
def test_flags_and_lines_make_the_sweep_of_the_point_that_is_tried(backend, scaling):
    at = replace(point(2, scaling=scaling, backend=backend), cpus_per_worker=2)
    held = "batch_per_worker" if scaling == "weak" else "global_batch"
    keys = {"workload": "mlp", "backend": backend, "workers": [1, 2], held: 32, "cpus_per_worker": 2}
    every = {name: remedy for cause in CAUSES for name, remedy in applicable(at, cause).items()}
    assert len(every) >= 5
    for remedy in every.values():
        tried = remedy.apply(at)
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
    tried = applicable(at, "communication")["accumulation"].apply(at)
    assert (tried.batch_per_worker, tried.grad_accumulation, tried.global_batch) == (8, 8, 128)


def test_only_what_reaches_a_script_is_applied():
    assert not applicable(point(2, workload="train.py --lr 0.1"), "communication")
    assert not applicable(point(2, workload="train.py"), "communication")
    at = point(2, workload="train.py -b {batch_per_worker} -j {loader_workers}", params={"loader_workers": 2})
    assert set(applicable(at, "communication")) == {"larger_batch"}
    assert applicable(at, "input")["loader_workers"].apply(at).params == {"loader_workers": 4}
    assert next(r for r in remedies(at, "communication") if r.name == "compression").code_lines


def test_what_is_in_place_or_out_of_reach_is_not_offered():
    at = point(2, workload="job.py:build", options={"compression": "fp16"}, env={"OMP_NUM_THREADS": "1"})
    assert set(applicable(at, "communication")) == {"accumulation", "larger_batch", "bucket_size"}
    assert set(applicable(at, "contention")) == set(applicable(at, "input")) == {"more_cpus"}
    assert remedies(at, "none") == []


def test_the_first_poor_count_and_the_largest_are_tried():
    points = [point(n, model_size=size) for size in (1, 2) for n in (1, 2, 4, 8, 16)]
    tables = simulate(
        points, lambda p: Step(0.1, communication=0.02 * (p.workers - 1) * (p.model_size == 2)), windows=WINDOWS
    )
    chosen = to_try(tables, {p.id: p for p in points})
    assert [(p.model_size, p.workers) for p, _ in chosen] == [(2, 4), (2, 16)]
    assert [remedy.name for remedy in chosen[0][1]] == ["accumulation", "larger_batch", "compression", "bucket_size"]


def test_only_a_measured_remedy_has_a_gain():
    at = point(2)
    offered = applicable(at, "communication")
    tried = {"unchanged": at} | {
        name: offered[name].apply(at) for name in ("accumulation", "compression", "larger_batch")
    }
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
    (larger,) = remedies(point(2, batch=0, workload="train.py --fast"), "small_batch")
    assert (larger.advice.startswith("Double each worker's batch, if"), larger.code_lines) == (True, ())
