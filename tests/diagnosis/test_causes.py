from dataclasses import replace

import numpy as np
import pytest

from orchestrator.api.results import Results
from orchestrator.diagnosis.summarize import summarize
from orchestrator.report.wording import word, worded
from tests.simulate import WINDOWS, Step, frame, point, simulate

HEALTHY = Step(0.06, input=0.003)
PLANTED = {
    "input": ({"input": 0.024}, "input"),
    "communication": ({"communication": 0.021}, "communication"),
    "contention": ({"contention": 0.021}, "contention"),
    "straggler": ({"straggler": 0.021}, "straggler"),
    "late batches": ({"late_batches": 0.021}, "straggler"),
}


def curves(many, one=HEALTHY, *, cases=1, workers=(1, 2), scaling="weak", windows=WINDOWS, settings=None, **how):
    points = [point(n, scaling=scaling, model_size=case, **settings or {}) for case in range(cases) for n in workers]
    links = how.pop("links", [])
    tables = simulate(
        points, lambda p: one if p.workers == workers[0] else many, windows=windows, **{"noise": 0, "drift": 0} | how
    )
    return summarize(replace(tables, links=frame(links, "links"))).curves


def last(*args, **how):
    return curves(*args, **how)[0].points[-1]


def said(found):
    return " ".join(map(word, found.evidence))


def codes(found):
    return [note.code.removeprefix("evidence.") for note in found.evidence]


def evidence(found, name):
    return found.evidence[codes(found).index(name)]


def lost_s(found):
    return {cause: cost.seconds for cause, cost in found.step_costs.items()}


NOISY = {"drift": 0.15, "noise": 0.02, "window_noise": 0.03}


@pytest.mark.parametrize("name", PLANTED)
def test_a_quarter_of_the_step_is_found_and_sized_with_three_repeats(name):
    changes, cause = PLANTED[name]
    found = [c.points[1] for c in curves(replace(HEALTHY, **changes), cases=60, **NOISY)]
    assert np.mean([p.cause == cause for p in found]) >= 0.95
    assert np.mean([abs(lost_s(p)[cause] / p.step_time_s / 0.25 - 1) < 0.2 for p in found]) >= 0.8
    assert np.mean([p.step_costs[cause].low <= p.step_time_s / 4 <= p.step_costs[cause].high for p in found]) >= 0.85


def test_a_fixed_cost_under_strong_scaling_is_small_batch():
    found = [c.points[1] for c in curves(Step(0.064), Step(0.096), scaling="strong", cases=60, **NOISY)]
    assert np.mean([p.cause == "small_batch" for p in found]) >= 0.95


@pytest.mark.parametrize("scaling", ["weak", "strong"])
def test_healthy_jobs_are_not_blamed(scaling):
    share = 1 if scaling == "weak" else 0.5
    many = Step(0.06 * share, input=0.003 * share, communication=0.0005)
    found = [c.points[1].cause for c in curves(many, scaling=scaling, cases=200, **NOISY)]
    assert found.count("none") >= 199


def test_the_parts_are_exact_without_noise():
    many = Step(0.03, input=0.02, communication=0.04, contention=0.01, straggler=0.002)
    found = last(many, Step(0.08, input=0.02), scaling="strong", workers=(1, 4))
    lost = {"small_batch": 0.01, "input": 0.015, "communication": 0.04, "contention": 0.01, "straggler": 0.002}
    assert lost_s(found) == pytest.approx(lost)
    assert found.ideal_step_time_s == pytest.approx(0.025)
    assert found.causes[:2] == ("communication", "input")
    assert "straggler" not in found.causes
    assert found.step_breakdown_s == pytest.approx({name: getattr(many, name) for name in found.step_breakdown_s})
    assert sum(found.step_breakdown_s.values()) == pytest.approx(found.step_time_s)


def test_a_baseline_of_several_workers_keeps_its_own_costs():
    found = last(Step(0.05, communication=0.05), Step(0.05, communication=0.02), workers=(2, 4))
    assert (found.cause, lost_s(found)["communication"]) == ("communication", pytest.approx(0.03))


def test_the_straggler_and_its_node_are_named():
    found = last(replace(HEALTHY, late_batches=0.04), workers=(1, 2), settings={"nodes": 2})
    assert found.causes == ("straggler",)
    straggler = evidence(found, "straggler_rank")
    assert straggler["rank"] == 1
    assert straggler["node"] == "10.0.0.2"
    assert straggler["late_batches"]


def test_a_lock_that_makes_one_rank_wait_longest_is_still_input():
    tables = simulate([point(1), point(2)], lambda p: Step(0.02, input=0.03 * p.workers), windows=WINDOWS)
    rows = tables.diagnostics
    rows.loc[(rows.window == "train") & (rows["rank"] == 0), "data_wait_s"] /= 2
    rows.loc[(rows.window == "apart") & (rows["rank"] == 1), ["step_time_s", "data_wait_s"]] += 0.01
    assert summarize(tables).curves[0].points[1].causes == ("input",)


def test_a_loader_behind_gradient_sync_is_told():
    hiding = last(replace(HEALTHY, communication=0.05, hidden_input=0.04))
    assert evidence(hiding, "hidden_input")["hidden_s"] == pytest.approx(0.04)
    assert "hidden_input" not in codes(last(replace(HEALTHY, communication=0.05)))


def test_gradient_sync_is_set_against_the_link():
    link = {"device": "cpu", "workers": 2, "nodes": 2}
    links = [link | {"message_bytes": n, "all_reduce_s": n / 12.5e6} for n in (4, 1_000_000)]
    links += [link | {"nodes": 1, "message_bytes": 5_000_000, "all_reduce_s": 0.001}]
    many = replace(HEALTHY, communication=0.41)
    found = last(many, settings={"nodes": 2}, links=links, gradient_bytes=5_000_000, transport="gloo")
    assert worded(found.evidence) == (
        "All-reducing 5 MB of gradients adds 410 ms to a 63 ms step.",
        "A bare all-reduce of 5 MB takes about 400 ms on the link measured between nodes (100 Mbit/s).",
        "The transport is gloo.",
    )


@pytest.mark.parametrize(
    ("windows", "name"),
    [(("train", "replay"), "input"), (("train", "replay"), "communication")]
    + [(windows, name) for name in PLANTED for windows in (("apart",), WINDOWS[:4])]
    + [(("replay", "apart_replay"), "contention"), (("apart", "apart_replay"), "late batches")],
)
def test_whatever_windows_there_are_get_used(windows, name):
    changes, cause = PLANTED[name]
    found = last(replace(HEALTHY, **changes), windows=windows)
    assert (found.causes, lost_s(found)[cause]) == ((cause,), pytest.approx(0.021))
    assert sum(found.step_breakdown_s.values()) == pytest.approx(0.084)


def test_what_could_not_be_separated_is_said():
    found = last(replace(HEALTHY, contention=0.03), windows=("train", "replay"))
    assert "sync_not_separated" in codes(found)
    found = last(Step(0.06), scaling="strong", windows=("train", "replay"))
    assert found.cause == "unexplained"
    assert "small_batch_not_separated" in codes(found)
    found = last(replace(HEALTHY, input=0.04), windows=("apart",), data_wait_s=None)
    assert found.cause == "unexplained"
    assert "input_not_separated" in codes(found)


def test_one_process_cannot_tell_ranks_apart():
    tables = simulate(
        [point(1), point(2)], lambda p: Step(0.06, contention=0.03 * (p.workers - 1)), windows=WINDOWS[:4]
    )
    found = summarize(replace(tables, diagnostics=tables.diagnostics.query("rank == 0"))).curves[0].points[1]
    assert (found.cause, "straggler" in lost_s(found)) == ("contention", False)
    assert "straggler_not_separated" in codes(found)


def test_a_trial_that_lost_its_windows_is_left_out():
    tables = simulate([point(1), point(2)], lambda p: Step(0.06, communication=0.03 * (p.workers - 1)), windows=WINDOWS)
    rows = tables.diagnostics
    rows = rows[(rows.trial_id != f"{point(2).id}-0") | (rows.window == "train")]
    found = summarize(replace(tables, diagnostics=rows)).curves[0].points[1]
    assert found.cause == "communication"
    assert found.ideal_step_time_s + sum(lost_s(found).values()) == pytest.approx(found.step_time_s)


def test_one_repeat_names_no_cause():
    found = last(replace(HEALTHY, communication=0.05), rounds=1)
    assert (found.cause, found.step_costs["communication"].low, lost_s(found)["communication"]) == (
        None,
        None,
        pytest.approx(0.05),
    )
    assert evidence(found, "unsure")["one_repeat"]


def test_without_windows_the_wait_gives_the_bottleneck_and_no_cause():
    one, two = curves(Step(0.01, input=0.05, communication=0.02), Step(0.01, input=0.05), windows=())[0].points
    assert one.step_breakdown_s == pytest.approx({"input": 0.05, "compute": 0.01})
    assert two.step_breakdown_s == pytest.approx({"input": 0.05, "compute": 0.01, "unexplained": 0.02})
    assert (two.bottleneck, two.cause, two.costs) == ("input", None, ())


def test_a_job_that_scales_well_is_told_first_that_it_waits_for_data():
    starved = Step(0.01, input=0.04)
    (curve,) = curves(starved, starved, same_samples=True)
    assert [(p.bottleneck, p.cause) for p in curve.points] == [("input", "none")] * 2
    assert [finding.kind for finding in curve.findings] == ["waits_for_data", "same_samples"]
    assert "up to 5x" in word(curve.findings[0].text)
    assert curves(HEALTHY)[0].findings == ()


def test_on_gpus_the_copy_and_an_idle_device_are_told():
    many = Step(0.01, input=0.05)
    found = last(many, many, settings={"device": "gpu"}, data_wait_s=0.01, gpu_utilization="[0.3, 0.0]")
    assert "40 ms of data loading is not spent waiting: it is most likely copying" in said(found)
    assert evidence(found, "gpu_use")["idle"] == (1,)


def test_start_up_is_set_against_the_gain():
    tables = simulate([point(1), point(2)], lambda p: Step(0.1), noise=0, drift=0)
    tables.trials["setup_s"] = np.where(tables.trials.workers == 1, 2, 22)
    (finding,) = summarize(tables).curves[0].findings
    assert finding.kind == "start_up"
    assert finding.text["payback_s"] == pytest.approx(40)


def test_separate_experiments_are_advised_only_where_copies_would_gain():
    (finding,) = curves(replace(HEALTHY, communication=0.063))[0].findings
    assert finding.kind == "separate_experiments"
    assert finding.text["gain"] == pytest.approx(2)
    assert finding.text["measured"]
    assert curves(replace(HEALTHY, contention=0.063))[0].findings == ()
    (finding,) = curves(replace(HEALTHY, communication=0.063), scaling="strong")[0].findings
    assert not finding.text["measured"]
    assert curves(replace(HEALTHY, contention=0.063), scaling="strong")[0].findings == ()


def test_a_sure_loss_whose_parts_are_unsure_is_unexplained():
    tables = simulate([point(1), point(2)], lambda p: Step(0.06, communication=0.03 * (p.workers - 1)), windows=WINDOWS)
    rows = tables.diagnostics
    scatter = rows.trial_id.map({f"{point(2).id}-{repeat}": factor for repeat, factor in enumerate((0.6, 1, 1.6))})
    rows["step_time_s"] *= scatter.where(rows.window == "replay").fillna(1)
    found = summarize(tables).curves[0].points[1]
    assert (found.cause, list(lost_s(found))) == ("unexplained", ["unexplained"])
    assert found.ideal_step_time_s + lost_s(found)["unexplained"] == pytest.approx(found.step_time_s)
    assert evidence(found, "likeliest")["cause"] == "communication"


def test_a_cost_that_a_gain_elsewhere_makes_up_for_is_not_blamed():
    found = last(Step(0.042, input=0.003, communication=0.02))
    assert (found.cause, lost_s(found)["communication"]) == ("none", pytest.approx(0.02))


def test_a_backend_with_no_all_reduce_is_not_said_to_have_one():
    found = last(replace(HEALTHY, communication=0.05), settings={"backend": "tf-parameter-server"})
    assert not evidence(found, "gradient_sync")["all_reduces"]


def test_ranks_are_told_apart_in_whatever_order_their_rows_come():
    tables = simulate([point(1), point(4)], lambda p: Step(0.06, straggler=0.01 * (p.workers - 1)), windows=WINDOWS)
    shuffled = replace(tables, diagnostics=tables.diagnostics.sample(frac=1, random_state=0))
    ordered, found = (summarize(one).curves[0].points[1] for one in (tables, shuffled))
    assert evidence(found, "straggler_rank")["rank"] == 3
    assert said(found) == said(ordered)


def test_the_frame_marks_one_main_cause_among_the_significant():
    steps = {1: HEALTHY, 2: replace(HEALTHY, communication=0.05, contention=0.02)}
    found = Results(simulate([point(1), point(2)], lambda p: steps[p.workers], windows=WINDOWS)).causes()
    assert set(found.query("significant").cause) == {"communication", "contention"}
    assert found.query("main").cause.tolist() == ["communication"]


@pytest.mark.parametrize(("cores_used", "cause"), [(1.9, "fewer_threads"), (0.5, "unexplained")])
def test_workers_that_share_the_baselines_busy_threads_are_slower_for_that(cores_used, cause):
    tables = simulate([point(1), point(2)], lambda p: Step(0.03 * p.workers), windows=WINDOWS, noise=0, drift=0)
    alone = tables.trials["workers"] == 1
    trials = tables.trials.assign(threads_per_worker=np.where(alone, 2, 1), cpu_cores_used=cores_used)
    assert summarize(replace(tables, trials=trials)).curves[0].points[-1].cause == cause
