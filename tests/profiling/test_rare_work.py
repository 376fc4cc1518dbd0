"""Rare work is found by reading the loop, and priced at its true period. The loops run on a fake clock."""

import random
from dataclasses import replace

import pytest

from benchmarks.rare_work import judge, sweep_of
from orchestrator.analysis.advice import Goal
from orchestrator.profiling.task import ProfileResult, ProfileTask
from orchestrator.report.document import document
from orchestrator.report.glance import glance
from orchestrator.report.wording import word
from orchestrator.spec.call_tree import Frame, Stack
from orchestrator.spec.profile import Schedule, SiteRow
from orchestrator.spec.recurring import unseen_from
from tests.fake_executor import FakeExecutor, quiet
from tests.fake_loops import Loop, executor_of, run_trial
from tests.trials import make_trial

BY_STEP = "for step in range(1, 10**6):\n  job.step()\n  {}"
BY_EPOCH = "for epoch in range(999):\n  for i, _ in enumerate(job.batches()):\n    job.step()\n    {}\n  {}"
HELPER = "def maybe(step, every):\n  if step % every:\n    return\n  job.save(10)\n"

PRICES = {
    "a remainder": (BY_STEP.format("if step % 1000 == 0: job.validate(40)"), 40 / 1000),
    "its truth": (BY_STEP.format("if step and not step % 500: job.save(5)"), 5 / 500),
    "another remainder": (BY_STEP.format("if 799 == step % 800: job.sleep(8)"), 8 / 800),
    "a flag": (BY_STEP.format("due = step % 400 == 0\n  if due: job.save(4)"), 4 / 400),
    "a helper with two periods": (HELPER + BY_STEP.format("maybe(step, 500); maybe(step, 2000)"), 10 / 500 + 10 / 2000),
    "an argument": (
        "def finish(save):\n  if save: job.save(6)\n" + BY_STEP.format("finish(save=step % 600 == 0)"),
        6 / 600,
    ),
    "a helper with two remainders": (
        "def at(step, offset):\n  if step % 500 == offset: job.save(5)\n"
        + BY_STEP.format("at(step, 0); at(step, 250)"),
        10 / 500,
    ),
    "short work": (BY_STEP.format("if step % 2000 == 0: job.sleep(0.2)"), 0.2 / 2000),
    "a branch in a branch": (
        BY_STEP.format("if step % 400 == 0:\n    job.validate(4)\n    if step % 2000 == 0: job.save(30)"),
        4 / 400 + 30 / 2000,
    ),
    "a branch that needs an earlier one": (
        BY_STEP.format("if step % 400 == 0: loss = job.validate(4)\n  if step % 2000 == 0: job.save(loss or 30)"),
        4 / 400 + 30 / 2000,
    ),
    "an alternative": (BY_STEP.format("if step % 500 == 0: job.save(5)\n  elif step % 500 == 0: job.save(9)"), 5 / 500),
    "a counter of samples": (BY_STEP.format("if (step * 64) % 32000 == 0: job.save(5)"), 5 / 500),
    "a counter of micro-batches": (
        "for it in range(1, 10**6):\n  if it % 4 == 0: job.step()\n  if it % 2000 == 0: job.save(5)",
        5 / 500,
    ),
    "a run that ends before it is due": (
        "for step in range(1, 900):\n  job.step()\n  if step % 1000 == 0: job.save(40)",
        0,
    ),
    "every third epoch": (BY_EPOCH.format("pass", "if epoch % 3 == 0: job.validate(30)"), 30 / 3000),
    "every tenth, beside work in each": (
        BY_EPOCH.format("pass", "job.validate(5)\n  if (epoch + 1) % 10 == 0: job.validate(70)"),
        5 / 1000 + 70 / 10_000,
    ),
    "the first batch of some epochs": (BY_EPOCH.format("if epoch % 5 == 4 and i == 0: job.sleep(9)", "pass"), 9 / 5000),
    "twice in an epoch": (BY_EPOCH.format("if (i + 1) % 400 == 0: job.save(5)", "pass"), 2 * 5 / 1000),
    "only as an epoch starts": (BY_EPOCH.format("if i % 5000 == 0: job.save(5)", "pass"), 5 / 1000),
    "a share of the loader": (
        "loader = job.batches()\nevery = len(loader) // 4\n"
        + BY_EPOCH.format("if (i + 1) % every == 0: job.save(5)", "pass"),
        4 * 5 / 1000,
    ),
    "epochs with no loader": (
        "for epoch in range(999):\n  for _ in range(30): job.step()\n  job.save(1)\n  if epoch % 20 == 19: job.save(8)",
        1 / 30 + 8 / 600,
    ),
    "an inner loop's index": (
        BY_EPOCH.format("pass", "for idx in range(9):\n    if idx % 5 == 4: job.validate(2)"),
        2 / 1000,
    ),
}


def profiled(source, **task):
    trial = make_trial(ProfileTask(Schedule(5, 40), **task), words=("train.py",))
    return run_trial(Loop(source), trial, random.Random(0))


def costs_s(row):
    return row.validation_s + row.checkpoint_s + row.other_s


@pytest.mark.parametrize("case", PRICES)
def test_work_is_priced_at_its_true_period(case):
    source, truth_s = PRICES[case]
    row = profiled(source).whole_run
    assert costs_s(row) == pytest.approx(truth_s, rel=0.02, abs=1e-9)
    assert row.step_time_s + row.recurring_s == pytest.approx(0.05 + costs_s(row))
    assert row.watched_steps < 250
    assert not unseen_from(row.unseen)


@pytest.mark.parametrize(
    ("source", "tests"),
    [
        ("best = 0\n" + BY_STEP.format("loss = 1\n  if loss < best: job.save(1); best = loss"), ["loss < best"]),
        ("last = 0\n" + BY_STEP.format("if job.now() - last > 600: job.save(1); last = 9"), ["job.now() - last > 600"]),
        (BY_STEP.format("if step > 5000 and step % 99 == 0: job.validate(1)"), ["step > 5000"]),
        ("for e in range(9):\n  for _ in range(9999): job.step()\n  job.validate(1)", ["for _ in range(9999)"]),
        ("due = 5000\n" + BY_STEP.format("if step == due: job.save(1); due += 5000"), ["step == due"]),
        ("should_save = lambda: False\n" + BY_STEP.format("if should_save(): job.save(1)"), ["should_save()"]),
        ("every = 0\n" + BY_STEP.format("if every > 0 and step % every == 0: job.save(1)"), []),
        (BY_STEP.format("if step > 5000: print('late')"), []),
        (BY_STEP.format("if step >= 5000:\n    job.save(1)\n    break"), []),
        (BY_STEP.format("if step % 5000 == 0:\n    job.save(1)\n    raise SystemExit"), []),
    ],
)
def test_what_holds_work_and_never_ran_is_unseen(source, tests):
    row = profiled(source).whole_run
    assert [branch.test for branch in unseen_from(row.unseen)] == tests
    assert costs_s(row) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("trouble", ["1 / 0", "if step: break"])
def test_a_branch_that_ends_the_watch_is_spared_and_the_others_are_still_priced(tmp_path, trouble):
    branches = f"if step % 9000 == 0:\n    {trouble}\n  if step % 1000 == 0: job.validate(50)"
    executor = executor_of(Loop(BY_STEP.format(branches)))
    two = document(sweep_of(executor, tmp_path, "repeats=2"))["curves"][0]["points"][1]["whole_run"]
    assert two["speedup"] == pytest.approx(100 / 75)
    assert [text[:39] for text in two["unseen"]] == ["train.py:3 runs when `step % 9000 == 0`"]
    assert len(executor.watched) == 3


def test_the_verdict_says_when_unseen_work_could_change_it(tmp_path):
    source = "best = 0\n" + BY_STEP.format("loss = 1\n  if loss < best: job.save(1); best = loss")
    scales = sweep_of(executor_of(Loop(source)), tmp_path / "scales", "repeats=2")
    assert "use 2 workers, unless work that could not be priced" in glance(scales, Goal()).sentence
    [warning] = [text for text in document(scales)["warnings"] if "could change" in text]
    assert "over 43% of the run: train.py:5 runs when `loss < best`, which did not happen in " in warning

    hopeless = sweep_of(executor_of(Loop(source, sync_s=0.2)), tmp_path / "hopeless", "repeats=2")
    assert glance(hopeless, Goal()).sentence.endswith("use 1 worker.")
    assert hopeless.curves[0].points[1].whole_run.unseen


@pytest.mark.parametrize("workers", [1, 2])
def test_a_stall_in_the_watch_widens_the_interval_and_leaves_the_figure(tmp_path, workers):
    loop = Loop(BY_STEP.format("pass"), sync_s=0.0265, stalls={workers: (100, 10)})
    points = sweep_of(executor_of(loop), tmp_path, "repeats=2").curves[0].points
    two = points[1]
    assert two.speedup == pytest.approx(0.05 / 0.0515)
    assert two.speedup_high > 1.5 if workers == 1 else two.speedup_low < 0.65
    assert "unseen.once" in [note.code for note in points[workers - 1].whole_run.unseen]


def test_a_watch_of_uneven_steps_does_not_overrule_the_trials(tmp_path):
    executor = FakeExecutor(watch=lambda trial: quiet(trial, uneven=True, step_time_s=0.1 * trial.resources.workers))
    two = sweep_of(executor, tmp_path, "repeats=2").curves[0].points[1]
    assert two.speedup == pytest.approx(2, rel=0.1)
    assert (two.speedup_low, two.speedup_high) == pytest.approx((1, 2))


@pytest.mark.parametrize(("stalls_s", "moves"), [(0.15, False), (0.01, True)])
def test_many_long_steps_in_a_watch_move_the_trials_mean_and_a_stall_does_not(tmp_path, stalls_s, moves):
    def watch(trial):
        if trial.resources.workers == 1:
            return quiet(trial, step_time_s=0.1)
        return quiet(trial, uneven=True, step_time_s=0.2, stalls_s=stalls_s)

    two = sweep_of(FakeExecutor(watch=watch), tmp_path, "repeats=2").curves[0].points[1]
    assert (two.speedup < 1.5) == moves


def test_work_that_one_point_met_is_looked_for_at_the_others(tmp_path):
    loop = Loop(BY_STEP.format("if job.in_library(110): job.validate(22, shared=True)"), step_s=0.2)
    two = sweep_of(executor_of(loop), tmp_path, "repeats=2").curves[0].points[1]
    assert two.speedup == pytest.approx(2)
    assert two.whole_run.share["validation"] == pytest.approx(0.5)


def test_work_that_one_point_cannot_reach_is_priced_at_none(tmp_path):
    loop = Loop(BY_STEP.format("if job.in_library(110): job.validate(5)"), step_s=2)

    def trial_of(trial):
        faster = replace(loop, step_s=0.2) if trial.resources.workers == 2 else loop
        return run_trial(faster, trial, random.Random(0))

    one, two = sweep_of(FakeExecutor(trial_of, watch=trial_of), tmp_path, "repeats=2").curves[0].points
    assert two.speedup == pytest.approx(two.steady.speedup)
    assert two.speedup_low < (2 + 5 / 110) / (0.1 + 5 / 110) < two.speedup_high
    assert [note.code for note in one.whole_run.unseen + two.whole_run.unseen] == ["unseen.at_one_point"] * 2


def test_the_verdict_says_when_a_point_lacks_the_work_that_the_others_pay_for(tmp_path):
    def watch(trial):
        if trial.resources.workers == 2:
            return ProfileResult("failed", "KeyError: 'val'")
        return quiet(trial, validation_s=0.1, recurring_s=0.1)

    said = glance(sweep_of(FakeExecutor(watch=watch), tmp_path, "repeats=2"), Goal())
    assert "unless work that could not be priced" in said.sentence
    assert "2 workers could not be watched, and other points spend up to 50%" in said.why[-1].text


def test_a_lines_cost_is_that_of_the_table_though_it_trains_too_and_the_watch_was_slow(tmp_path):
    def watch(trial):
        sites = [SiteRow("train.py", 7, "fit()", kind, 0.3) for kind in ("input", "validation")]
        found = quiet(trial, step_time_s=0.3, validation_s=0.3, recurring_s=0.3, work="[]")
        return replace(found, sites=sites, stacks=[Stack((Frame("fit", "train.py", 7, False),), "forward", 0.3)])

    one = sweep_of(FakeExecutor(watch=watch), tmp_path, "repeats=2").curves[0].points[0]
    assert one.whole_run.share["validation"] * one.whole_run.step_s == pytest.approx(0.3)
    assert word(one.sites[0].what) == "validates, which comes to 300 ms a step"
    assert one.sites[0].saves_s == pytest.approx(0.3)


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_intervals_hold_the_truth_on_generated_loops(tmp_path, count):
    loops = [judge(seed, tmp_path) for seed in range(count)]
    assert sum(loop.holds for loop in loops) >= 0.9 * count
    assert not [loop.seed for loop in loops if loop.wrong_side]


def watched_steps(folder, line="pass", **settings):
    loop = Loop(BY_STEP.format(line), strong=False, **{"step_s": 0.05} | settings)
    return [
        point.whole_run.profiled_steps for point in sweep_of(executor_of(loop), folder, "repeats=2").curves[0].points
    ]


def test_a_calm_job_is_watched_briefly_and_one_of_its_points_past_a_hundred_steps(tmp_path):
    first, second = watched_steps(tmp_path, step_s=0.1)
    assert 128 <= first < 140
    assert 50 <= second < 65


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("if job.in_library(30): job.sleep(1)", {}),
        ("if step > 10**5 + step // 2: job.save(1)", {}),
        ("pass", {"step_noise": 0.6}),
    ],
    ids=["a pause that no branch explains", "a branch that never ran", "uneven steps"],
)
def test_a_job_that_may_have_more_to_show_is_watched_for_longer(tmp_path, line, settings):
    assert min(watched_steps(tmp_path, line, **settings)) >= 170
